"""An allocation as the scheduler sees it, once its application and its queue have had their say."""

from collections.abc import Iterable, Mapping, Sequence

from yarn_operator.api.allocation import DeviceAllocation, Grant
from yarn_operator.api.application import YarnApplication
from yarn_operator.api.quantity import Amounts, is_device, to_amount, to_quantities, to_quantity
from yarn_operator.api.queue import DEFAULT_QUEUE
from yarn_operator.scheduling.decisions import Wait
from yarn_operator.scheduling.queues import Queue, QueueTree
from yarn_operator.scheduling.shapes import PodTerms, Shapes

SUSPENDED = Wait("Suspended", "spec.suspend is set; clear it to run")
_NO_TERMS = Grant()


class Job:
    def __init__(
        self,
        allocation: DeviceAllocation,
        application: YarnApplication | None,
        queue: Queue,
        arrival: int,
        pod: PodTerms | None,
        shapes: Shapes,
    ) -> None:
        metadata, spec, status = allocation.metadata, allocation.spec, allocation.status
        self.allocation, self.spec, self.status = allocation, spec, status
        self.application, self.queue, self.pod = application, queue, pod
        self.user = metadata.namespace
        self.group = f"{self.user}/{spec.application}" if spec.application else None
        # Creation times are whole seconds, so equals keep the order in which we heard of them.
        self.arrival = arrival
        self.age = int(metadata.creation_timestamp.timestamp()) * 2**32 + arrival
        self.gang_size = application.spec.min_members if application else 1
        self.priority = min(spec.priority or (application.spec.priority if application else 0), queue.max_priority)

        amounts = allocation.amounts
        # The terms on which it runs, or would be bound now.
        self.grant = (status.grant or _NO_TERMS) if status.phase.active else queue.grant
        if queue.minimum and not status.phase.active:
            raised = (each for each in queue.minimum if each in amounts or not is_device(each))
            amounts |= {each: max(queue.minimum[each], amounts.get(each, 0)) for each in raised}
            if amounts != spec.amounts:
                self.grant = self.grant.but(resources=to_quantities(amounts))
        most = application and application.spec.max_per_node
        self.shape = shapes.of(spec, amounts, (self.group, most) if self.group and most else None, pod)
        self.amounts = self.shape.amounts
        self.is_hold, self.is_master = spec.is_hold, spec.master
        self.deadline = self.grant.deadline(spec.active_deadline_seconds)

    @property
    def name(self) -> str:
        return f"{self.user}/{self.allocation.name}"

    @property
    def protected(self) -> bool:
        return self.is_hold or self.queue.protected or bool(self.pod and self.pod.protected)

    def refusal(self) -> Wait | None:
        """Why it cannot be considered at all."""
        if self.spec.suspend:
            return SUSPENDED
        if self.pod and self.pod.refusal:
            return self.pod.refusal
        if self.group and not self.application:
            return Wait("UnknownApplication", f"no YarnApplication in {self.user} is named {self.spec.application}")
        if self.queue.fault:
            return Wait(*self.queue.fault)
        if self.queue.children:
            children = ", ".join(each.name for each in self.queue.children)
            return Wait("ParentQueue", f"queue {self.queue.name} has children, so submit to one of them: {children}")
        for queue in self.queue.gates:
            if queue.spec.namespaces and self.user not in queue.spec.namespaces:
                return Wait("NotAllowed", f"queue {queue.name} does not list {self.user} among its namespaces")
            if queue.spec.stopped:
                return Wait("QueueStopped", f"queue {queue.name} is stopped")
            for resource, most in (queue.spec.maximum_allocation or {}).items():
                if self.amounts.get(resource, 0) > to_amount(resource, most):
                    asked = f"{to_quantity(resource, self.amounts[resource])} {resource}"
                    whose = f"queue {queue.name}" if queue.parent else "the YarnCluster"
                    return Wait("TooLarge", f"{asked} is over the maximumAllocation of {whose}, {most}")
        return None


class Intake:
    """Makes jobs of allocations. `default_queues` are by namespace, and `pods` by the allocation's UID."""

    def __init__(
        self,
        tree: QueueTree,
        applications: Iterable[YarnApplication],
        default_queues: Mapping[str, str],
        pods: Mapping[str, PodTerms],
    ) -> None:
        self.default_queues = default_queues
        self._tree, self._pods, self._shapes = tree, pods, Shapes()
        self._applications = {(each.metadata.namespace, each.name): each for each in applications}

    def job(self, allocation: DeviceAllocation, arrival: int) -> Job:
        spec, status, metadata = allocation.spec, allocation.status, allocation.metadata
        application = self._applications.get((metadata.namespace, spec.application)) if spec.application else None
        queue = (
            (status.queue if status.phase.active else None)  # bound work stays in the queue that admitted it
            or spec.queue
            or (application.spec.queue if application else None)
            or self.default_queues.get(metadata.namespace)
            or DEFAULT_QUEUE
        )
        return Job(
            allocation, application, self._tree.named(queue), arrival, self._pods.get(metadata.uid), self._shapes
        )


def total(parts: Iterable[Amounts]) -> Amounts:
    amounts: Amounts = {}
    for part in parts:
        for resource, amount in part.items():
            amounts[resource] = amounts.get(resource, 0) + amount
    return amounts


class Request:
    """What starts all at once or not at all: one job, or the members that a gang lacks."""

    def __init__(self, jobs: Sequence[Job], is_gang: bool = False) -> None:
        self.jobs, self.is_gang = jobs, is_gang
        self.first = first = jobs[0]
        self.queue, self.user, self.partition = first.queue, first.user, first.spec.partition
        self.amounts, self.priority, self.age = first.amounts, first.priority, first.age
        self.device_kinds = first.shape.device_kinds
        self.reservation = first.status.reservation  # as the last pass left it
        self.deadline = None if first.is_hold else first.deadline  # a hold is not ours to stop
        members: object = first.shape, first.is_master, first.is_hold
        if len(jobs) > 1:
            deadlines = [0 if job.is_hold else job.deadline or 0 for job in jobs]
            self.deadline = max(deadlines) if all(deadlines) else None
            members = tuple((job.shape, job.is_master, job.is_hold) for job in jobs)
            self.amounts = total(job.amounts for job in jobs)
            self.priority, self.age = max(job.priority for job in jobs), min(job.age for job in jobs)
            self.device_kinds = frozenset(filter(is_device, self.amounts))
            self.reservation = next(filter(None, (job.status.reservation for job in jobs)), None)
        self.rank = -self.priority, self.age
        # Between changes, requests that are alike get the same answer.
        self.likeness = self.queue, self.user, self.partition, self.priority, self.deadline, first.group, members

    @property
    def reserved_nodes(self) -> set[str]:
        return {job.status.reservation.node for job in self.jobs if job.status.reservation}

    @property
    def is_even(self) -> bool:
        return len({job.shape for job in self.jobs}) == 1
