"""The room on one node. As in YARN, we count devices here, and the node picks which."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from yarn_operator.api.allocation import AllocationSpec
from yarn_operator.api.node import NodeDevice, YarnNode
from yarn_operator.api.quantity import CPU, MEMORY, Amounts, is_device, to_amounts, to_quantity
from yarn_operator.api.requirement import DeviceRequirement
from yarn_operator.scheduling.jobs import Job, PodTerms
from yarn_operator.scheduling.requirements import describe, device_passes, for_resource, node_passes


@dataclass(frozen=True)
class Misfit:
    """Why a node does not fit, worded to follow a count: "1 has ...", "4 have ..."."""

    one: str
    many: str
    rest: str

    def counted(self, nodes: int) -> str:
        return f"{nodes} {self.one if nodes == 1 else self.many} {self.rest}"


@dataclass
class Pool:
    devices: list[NodeDevice] = field(default_factory=list)
    usable: list[NodeDevice] = field(default_factory=list)
    taken: Counter[str] = field(default_factory=Counter)  # by id
    promised: int = 0  # bound or reserved, but not picked yet: they may be any of the idle ones

    def free(self, requirements: Sequence[DeviceRequirement] = ()) -> int:
        idle = [device for device in self.usable if not self.taken.get(device.id)]
        if requirements:
            idle = [device for device in idle if device_passes(requirements, device.attributes)]
        return len(idle) - self.promised


class Room:
    def __init__(
        self,
        node: YarnNode,
        attributes: dict[str, str],
        closed: str | None,
        has_work: bool,
        for_pods: Amounts | None = None,
    ) -> None:
        """An empty room. `closed` says why it takes no new work, in words that follow "is", such as "unschedulable".

        `for_pods` is what Kubernetes has left there for our Pods, if it has such a node.
        """
        self.name = node.name
        self.partition = node.spec.partition
        self.closed = closed
        self.counts = has_work or not closed  # towards its partition's total
        self.attributes = attributes
        self.capability = to_amounts(node.status.capability)
        self.used: Counter[str] = Counter()
        self._node = node
        self._for_pods = for_pods
        self._pods_use: Counter[str] = Counter()
        self._ports: Counter[str] = Counter()
        self._members: Counter[str | None] = Counter()
        self._pools: dict[str, dict[str, Pool]] = {}
        for device in node.status.devices:
            pool = self._pools.setdefault(device.resource, {}).setdefault(device.pool, Pool())
            pool.devices.append(device)
            if device.is_usable(node.spec):
                pool.usable.append(device)
        self.resources = {*node.status.capability, *self._pools}
        self._releasing = [device for device in node.status.devices if device.releasing]
        self.add_releasing(1)

    def add_releasing(self, sign: int) -> None:
        """Devices whose allocation is gone while its container is still stopping."""
        for device in self._releasing:
            self._pools[device.resource][device.pool].taken[device.id] += sign

    @cached_property
    def emptied(self) -> "Room":
        room = Room(self._node, self.attributes, self.closed, has_work=False, for_pods=self._for_pods)
        room.add_releasing(-1)
        return room

    def add(self, job: Job, pools: dict[str, str], sign: int) -> None:
        """With the sign -1, take it away again."""
        self._members[job.group] += sign
        for resource, amount in job.pod.requests.items() if job.pod else ():
            self._pods_use[resource] += sign * amount
        for port in job.ports:
            self._ports[port] += sign
        for resource, amount in job.amounts.items():
            self.used[resource] += sign * amount
            if not job.status.devices and (pool := self._pools.get(resource, {}).get(pools.get(resource, ""))):
                pool.promised += sign * amount
        for device in job.status.devices or ():
            for pool in self._pools.get(device.resource, {}).values():
                pool.taken[device.id] += sign

    def free(self, resource: str) -> int:
        if resource in self._pools:
            return sum(max(0, pool.free()) for pool in self._pools[resource].values())
        return self.capability.get(resource, 0) - self.used[resource]

    def largest(self, resource: str) -> int:
        """The most that one allocation could get here, were all its devices well."""
        pools = self._pools.get(resource, {}).values()
        return max((len(pool.devices) for pool in pools), default=self.capability.get(resource, 0))

    def shortfall(self, job: Job) -> float:
        """The largest part of any of the job's amounts that is not free."""
        return max((1 - self.free(resource) / amount for resource, amount in job.amounts.items()), default=0)

    def rank(self, job: Job) -> tuple[int, bool, int, int, str]:
        """Lower is better. The fewest free devices keeps whole nodes for large requests, and cpu work off idle GPUs."""
        devices = sum(self.free(resource) for resource in self.resources if is_device(resource))
        spent = any(0 < self.free(each) <= job.amounts.get(each, 0) for each in (CPU, MEMORY))
        strands_devices = spent and devices > job.device_count
        tried = job.status.tried_nodes or [job.status.previous_node or ""]
        return tried.index(self.name) if self.name in tried else -1, strands_devices, devices, self.free(CPU), self.name

    def fit(self, job: Job) -> dict[str, str] | Misfit:
        """The pool to use for each kind of device, or the first thing that stands in the way."""
        spec, amounts = job.spec, job.amounts
        if misfit := self._unsuitable(spec) or (job.pod and self._unsuitable_for_pod(job.pod)):
            return misfit
        pools = {}
        for resource in sorted(amounts, key=lambda name: (not is_device(name), name)):
            found = self._fit_resource(resource, amounts[resource], for_resource(spec.device_attributes, resource))
            if isinstance(found, Misfit):
                return found
            if found is not None:
                pools[resource] = found
        if clashes := [port for port in job.ports if self._ports[port]]:
            return Misfit("has", "have", f"host port {min(clashes)} in use")
        if job.application and (most := job.application.spec.max_per_node) and self._members[job.group] >= most:
            return Misfit("has", "have", f"its application's maxPerNode, {most}")
        return pools

    def _unsuitable(self, spec: AllocationSpec) -> Misfit | None:
        if self.closed:
            return Misfit("is", "are", self.closed)
        if spec.runtime not in self._node.status.runtimes:
            return Misfit("lacks", "lack", f"the {spec.runtime} runtime")
        for requirement in spec.node_attributes:
            if not node_passes(requirement, self.attributes):
                if requirement.operator == "DoesNotExist":
                    return Misfit("has", "have", requirement.key)
                return Misfit("lacks", "lack", describe(requirement))
        return None

    def _unsuitable_for_pod(self, pod: PodTerms) -> Misfit | None:
        if self._for_pods is None:
            return Misfit("has", "have", "no Kubernetes Node of the same name")
        if self.name in pod.unfit:
            return Misfit("has", "have", pod.unfit[self.name])
        for resource, amount in pod.requests.items():
            if self._pods_use[resource] + amount > self._for_pods.get(resource, 0):
                return Misfit("has", "have", f"too little {resource} left by other Pods")
        return None

    def _fit_resource(self, resource: str, amount: int, requirements: list[DeviceRequirement]) -> str | Misfit | None:
        if resource not in self.resources:
            return Misfit("has", "have", f"no {resource}")
        requirements = requirements if is_device(resource) else []
        demands = f" with {' and '.join(map(describe, requirements))}" if requirements else ""
        too_few = "no" if amount == 1 else f"under {to_quantity(resource, amount)}"
        pools = self._pools.get(resource)
        if pools is None:  # a plain count, with no devices listed
            if amount <= self.free(resource) and device_passes(requirements, {}):
                return None
            return Misfit("has", "have", f"{too_few} free {resource}{demands}")

        free = {name: pool.free(requirements) for name, pool in pools.items()}
        if fitting := [name for name in free if free[name] >= amount]:
            return min(fitting, key=lambda name: (free[name], name))
        if not any(device_passes(requirements, each.attributes) for pool in pools.values() for each in pool.devices):
            return Misfit("has", "have", f"no {resource}{demands}")
        one_kind = " of one kind" if sum(free.values()) >= amount else ""
        return Misfit("has", "have", f"{too_few} free {resource}{demands}{one_kind}")
