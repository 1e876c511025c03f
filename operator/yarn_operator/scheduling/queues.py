"""The queue tree: each queue's rules, and its guarantee and maximum in each partition."""

from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import TypeVar

from yarn_operator.api.allocation import Grant
from yarn_operator.api.cluster import ClusterSpec
from yarn_operator.api.names import did_you_mean
from yarn_operator.api.quantity import Amounts, to_amount, to_amounts
from yarn_operator.api.queue import DEFAULT_QUEUE, Capacity, QueuePreemption, QueueSpec, YarnQueue

MAX_DEPTH = 32
T = TypeVar("T")
_NO_CAPACITY = Capacity()
Limits = dict[str, float]  # half of three GPUs is one and a half


def resolve(shares: Mapping[str, int | str], whole: Mapping[str, float]) -> Limits:
    """Rounded, so that 29% of 100 is not a hair under 29."""
    return {
        resource: round(float(share[:-1]) * whole.get(resource, 0) / 100, 6)
        if isinstance(share, str) and share.endswith("%")
        else to_amount(resource, share)
        for resource, share in shares.items()
    }


class Queue:
    def __init__(self, name: str, spec: QueueSpec, totals: Mapping[str, Amounts]) -> None:
        self.name = name
        self.spec = spec
        self.parent: Queue | None = None
        self.children: list[Queue] = []
        self.fault: tuple[str, str] | None = None  # a reason and a message; such a queue starts and loses nothing
        self._totals = totals
        self._guarantees: dict[str, Limits] = {}
        self._maximums: dict[str, Limits] = {}

    @cached_property
    def lineage(self) -> list["Queue"]:
        """From the root down to this queue."""
        return [*self.parent.lineage, self] if self.parent else [self]

    @cached_property
    def protected(self) -> bool:
        return any(each.spec.preemption.protected or each.fault for each in self.lineage)

    @cached_property
    def only_observes(self) -> bool:
        return any(each.spec.preemption.observe_only for each in self.lineage)

    @cached_property
    def gates(self) -> list["Queue"]:
        """Those of its lineage that may refuse a job outright."""
        return [it for it in self.lineage if it.spec.namespaces or it.spec.stopped or it.spec.maximum_allocation]

    @cached_property
    def minimum(self) -> Amounts:
        return to_amounts(ChainMap(*(each.spec.minimum_allocation or {} for each in reversed(self.lineage))))

    @cached_property
    def max_priority(self) -> int:
        limit = self._inherited(lambda spec: spec.max_priority)
        return 2**31 if limit is None else limit

    @cached_property
    def requeues_when_node_lost(self) -> bool:
        return bool(self._inherited(lambda spec: spec.requeue_when_node_lost))

    @cached_property
    def grant(self) -> Grant:
        return Grant(
            default_deadline_seconds=self._inherited(lambda spec: spec.default_deadline_seconds),
            max_deadline_seconds=self._inherited(lambda spec: spec.max_deadline_seconds),
        )

    def _inherited(self, setting: Callable[[QueueSpec], T | None]) -> T | None:
        return next((value for each in reversed(self.lineage) if (value := setting(each.spec)) is not None), None)

    def capacity(self, partition: str) -> Capacity:
        return next((each for each in self.spec.capacity if each.partition == partition), _NO_CAPACITY)

    def stated_guarantee(self, partition: str) -> Limits:
        """What its children's percentages are of: its own guarantee or, where it names none, its parent's."""
        if self.parent is None:
            return dict(self._totals.get(partition, {}))
        above = self.parent.stated_guarantee(partition)
        return above | resolve(self.capacity(partition).guaranteed, above)

    def guarantee(self, partition: str) -> Limits:
        """Only the resources that are guaranteed. A parent that names none has the sum of its children's."""
        if partition not in self._guarantees:
            stated = self.stated_guarantee(partition)
            own = {resource: stated[resource] for resource in self.capacity(partition).guaranteed}
            found = self.promised_below(partition) | own
            self._guarantees[partition] = {resource: amount for resource, amount in found.items() if amount}
        return self._guarantees[partition]

    def promised_below(self, partition: str) -> Limits:
        found: Limits = defaultdict(float)
        for child in self.children:
            for resource, amount in child.guarantee(partition).items():
                found[resource] += amount
        return dict(found)

    def maximum(self, partition: str) -> Limits:
        """Only its own limits; its ancestors' hold too."""
        if partition not in self._maximums:
            above = self.parent.ceiling(partition) if self.parent else {}
            self._maximums[partition] = resolve(self.capacity(partition).maximum, above)
        return self._maximums[partition]

    def ceiling(self, partition: str) -> Limits:
        """The most that it could ever have."""
        above = self.parent.ceiling(partition) if self.parent else dict(self._totals.get(partition, {}))
        return {name: min(amount, self.maximum(partition).get(name, amount)) for name, amount in above.items()}

    def user_maximum(self, partition: str) -> Limits:
        shares = self.spec.user_limit.maximum
        return resolve(shares, self.ceiling(partition)) if shares else {}


class QueueTree:
    def __init__(self, queues: Iterable[YarnQueue], cluster: ClusterSpec, totals: Mapping[str, Amounts]) -> None:
        root_spec = QueueSpec(
            minimum_allocation=cluster.minimum_allocation,
            maximum_allocation=cluster.maximum_allocation,
            preemption=QueuePreemption(observe_only=cluster.observe_only),
        )
        self.root = Queue("", root_spec, totals)
        self._totals = totals
        specs = {DEFAULT_QUEUE: QueueSpec()} | {each.name: each.spec for each in queues}
        self._queues = {name: Queue(name, spec, totals) for name, spec in sorted(specs.items())}
        self._names = list(self._queues)
        for queue in self._queues.values():
            queue.fault = self._misplaced(queue)
            queue.parent = self.root if queue.fault or not queue.spec.parent else self._queues[queue.spec.parent]
            if not queue.fault:
                queue.parent.children.append(queue)

    def _misplaced(self, queue: Queue) -> tuple[str, str] | None:
        path = [queue.name]
        while parent := self._queues[path[-1]].spec.parent:
            if parent not in self._queues:
                return (
                    "Orphaned",
                    f"the parent of queue {path[-1]}, {parent}, does not exist: create it, or name another",
                )
            if parent in path:
                return "Cycle", f"queues are their own ancestors ({' -> '.join([*path, parent])}): change a parent"
            if len(path) >= MAX_DEPTH:
                return "TooDeep", f"queue {queue.name} is more than {MAX_DEPTH} levels down: flatten the tree"
            path.append(parent)
        return None

    def named(self, name: str) -> Queue:
        """One that does not exist still gets a stand-in, as it may have been deleted with work in it."""
        if name not in self._queues:
            queue = self._queues[name] = Queue(name, QueueSpec(), self._totals)
            queue.parent = self.root
            queue.fault = "UnknownQueue", f"no YarnQueue is named {name}; {did_you_mean(name, self._names)}"
        return self._queues[name]
