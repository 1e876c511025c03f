"""Runs the operator's own plan again and again over made-up time, with the agents' part played here."""

from datetime import timedelta

from tests.unit.builders import GPU, NOW, allocation, node, plan
from yarn_operator.api.allocation import DeviceAllocation, Phase
from yarn_operator.api.application import YarnApplication
from yarn_operator.api.base import Namespace
from yarn_operator.api.cluster import YarnCluster
from yarn_operator.api.queue import YarnQueue
from yarn_operator.api.usage import YarnUsage
from yarn_operator.controller.plan import make_quick_plan

CONTAINER = {"image": "i"}


def gpu_nodes(*sizes):
    return [node(f"n{i}", size) for i, size in enumerate(sizes)]


class World:
    def __init__(self, nodes, **cluster):
        self.nodes, self.now = nodes, NOW
        self.allocations, self.queues, self.applications = {}, {}, {}
        self.cluster = YarnCluster(metadata={"name": "cluster"}, spec=cluster)
        self.liveness = None
        self.others, self.usage = {}, {}
        self.pulling = set()  # the gang members whose images have not arrived
        self.preempted = []  # every (victim, preemptor), by name

    def queue(self, name, guaranteed=None, maximum=None, **spec):
        """A bare amount is of GPUs."""
        amounts = {"guaranteed": guaranteed, "maximum": maximum}
        capacity = {key: each if isinstance(each, dict) else {GPU: each} for key, each in amounts.items() if each}
        self.queues[name] = YarnQueue(metadata={"name": name}, spec={"capacity": [capacity], **spec})

    def application(self, name, user="ns", age=0, **spec):
        metadata = {
            "name": name,
            "namespace": user,
            "uid": name,
            "creationTimestamp": self.now - timedelta(seconds=age),
        }
        self.applications[name] = YarnApplication(metadata=metadata, spec=spec)

    def submit(self, name, gpus=1, count=None, **spec):
        """With a count, that many, named NAME0, NAME1 and so on."""
        resources = gpus if isinstance(gpus, dict) else {GPU: gpus}
        age = (NOW - self.now).total_seconds()
        for each in [name] if count is None else (f"{name}{i}" for i in range(count)):
            self.allocations[each] = allocation(each, resources, age, **{"container": CONTAINER, **spec})

    def __getitem__(self, name):
        return self.allocations[name].status

    def set_status(self, name, status):
        self.allocations[name] = self.allocations[name].but(status=status)

    @property
    def users(self):
        return sorted({each.metadata.namespace for each in (*self.allocations.values(), *self.applications.values())})

    def plan(self):
        others = {"queues": list(self.queues.values()), "applications": list(self.applications.values())}
        others["namespaces"] = [Namespace(metadata={"name": user}) for user in self.users]
        others |= {"usage": list(self.usage.values()), **self.others}
        return plan(
            list(self.allocations.values()), self.nodes, self.liveness, now=self.now, cluster=self.cluster, **others
        )

    def decide(self, crash_after=None):
        """One pass of the operator. Returns whether it wrote anything to an allocation."""
        made = self.last_plan = self.plan()
        self._followed = dict(self.allocations)
        writes = [*made.moves, *made.preemptions, *made.explanations][:crash_after]
        for target, status, *preemptor in writes:
            self.set_status(target.name, status)
            self.preempted += [(target.name, each.name) for each in preemptor]
        records = {YarnQueue: self.queues, YarnApplication: self.applications, YarnUsage: self.usage}
        for target, status in made.reports:
            if isinstance(target, YarnCluster):
                self.cluster = target.but(status=status)
            elif type(target) in records:
                records[type(target)][target.name] = target.but(status=status)
        days = {body["metadata"]["name"]: YarnUsage(**body) for kind, body in made.created if kind is YarnUsage}
        self.usage |= days
        members = [body for kind, body in made.created if kind is DeviceAllocation]
        for body in members:
            metadata = body["metadata"] | {"uid": body["metadata"]["name"], "creationTimestamp": self.now}
            self.allocations[metadata["name"]] = DeviceAllocation.model_validate(body | {"metadata": metadata})
        for each in made.expired:
            del self.allocations[each.name]
        counted = any(isinstance(each, YarnApplication) and each.spec.template for each, _ in made.reports)
        counted |= any(isinstance(each, YarnUsage) for each, _ in made.reports)
        return bool(writes or members or made.expired or counted or days)

    def decide_quickly(self):
        """A quick pass. Returns the names that it bound, or None if it takes a full pass."""
        names, before = {**self._followed, **self.allocations}, self._followed
        changed = {name: self.allocations.get(name) for name in names if self.allocations.get(name) != before.get(name)}
        self._followed = dict(self.allocations)
        if not (made := make_quick_plan(self.last_plan.follower, changed, self.now)):
            return None
        for target, status in made.moves:
            self.set_status(target.name, status)
        return [target.name for target, _ in made.moves]

    def agents_act(self, only=None):
        acted = False
        for name in only or list(self.allocations):
            status = self[name]
            if status.eviction:
                self.set_status(name, status.requeued(status.eviction.reason, status.eviction.message))
            elif status.phase is Phase.SCHEDULED and status.awaiting_gang:
                if not status.image_ready and name not in self.pulling:
                    self.set_status(name, status.but(image_ready=True))
            elif status.phase is Phase.SCHEDULED:
                self.set_status(name, status.moved(Phase.RUNNING, "Started", "", start_time=self.now))
            acted |= self[name] is not status
        return acted

    def settle(self, after_each=lambda: None):
        for _ in range(60):
            wrote = self.decide()
            after_each()
            if not (self.agents_act() or wrote):
                self.tick()
                return self
        raise AssertionError(f"it does not settle: {self.preempted[-10:]}")

    def tick(self, seconds=1):
        self.now += timedelta(seconds=seconds)

    def finish(self, *names):
        for name in names:
            self.set_status(name, self[name].moved(Phase.SUCCEEDED, "Completed", "", completion_time=self.now))

    def running(self, prefix=""):
        return [name for name in self.allocations if name.startswith(prefix) and self[name].phase is Phase.RUNNING]

    def victims(self):
        return sorted(victim for victim, _ in self.preempted)
