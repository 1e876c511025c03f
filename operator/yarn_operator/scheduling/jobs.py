"""An allocation as the scheduler sees it, once its application and its queue have had their say."""

from collections import ChainMap, Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property

from yarn_operator.api.allocation import DeviceAllocation, Grant
from yarn_operator.api.application import YarnApplication
from yarn_operator.api.quantity import Amounts, is_device, to_amount, to_amounts, to_quantities, to_quantity
from yarn_operator.scheduling.decisions import Wait
from yarn_operator.scheduling.queues import Queue


@dataclass(frozen=True)
class PodTerms:
    """What Kubernetes has to say about a Pod's allocation."""

    requests: Amounts = field(default_factory=dict)
    unfit: Mapping[str, str] = field(default_factory=dict)  # by node, what is wrong there; it follows "has"
    refusal: Wait | None = None
    protected: bool = False  # it could not be evicted now


@dataclass(eq=False)
class Job:
    allocation: DeviceAllocation
    application: YarnApplication | None
    queue: Queue
    arrival: int  # creation times are whole seconds, so equals keep the order in which we heard of them
    pod: PodTerms | None = None

    def __post_init__(self) -> None:
        self.spec, self.status = self.allocation.spec, self.allocation.status
        self.user = self.allocation.metadata.namespace
        self.name = f"{self.user}/{self.allocation.name}"
        self.group = f"{self.user}/{self.spec.application}" if self.spec.application else None
        self.age = self.allocation.metadata.creation_timestamp, self.arrival
        self.ports = self.spec.host_ports
        self.amounts = self.allocation.amounts
        if not self.status.phase.active:
            least = to_amounts(ChainMap(*(each.spec.minimum_allocation or {} for each in reversed(self.queue.lineage))))
            raised = (each for each in least if each in self.amounts or not is_device(each))
            self.amounts |= {each: max(least[each], self.amounts.get(each, 0)) for each in raised}

    @cached_property
    def priority(self) -> int:
        asked = self.spec.priority or (self.application.spec.priority if self.application else 0)
        limit = self.queue.inherited(lambda spec: spec.max_priority)
        return asked if limit is None else min(asked, limit)

    @cached_property
    def grant(self) -> Grant:
        """The terms on which it runs, or would be bound now."""
        if self.status.phase.active:
            return self.status.grant or Grant()
        return Grant(
            resources=to_quantities(self.amounts) if self.amounts != self.spec.amounts else None,
            default_deadline_seconds=self.queue.inherited(lambda spec: spec.default_deadline_seconds),
            max_deadline_seconds=self.queue.inherited(lambda spec: spec.max_deadline_seconds),
        )

    @property
    def deadline(self) -> int | None:
        return self.grant.deadline(self.spec.active_deadline_seconds)

    @property
    def device_count(self) -> int:
        return sum(amount for resource, amount in self.amounts.items() if is_device(resource))

    @property
    def gang_size(self) -> int:
        return self.application.spec.min_members if self.application else 1

    @property
    def is_hold(self) -> bool:
        return self.spec.is_hold

    @property
    def protected(self) -> bool:
        return self.is_hold or self.queue.protected or bool(self.pod and self.pod.protected)

    @cached_property
    def shape(self) -> str:
        """Jobs of one shape fit the same nodes."""
        spec, ports = self.spec, sorted(self.ports)
        spread = self.group if self.application and self.application.spec.max_per_node else None
        return repr((self.amounts, spec.runtime, spec.node_attributes, spec.device_attributes, ports, spread, self.pod))

    def refusal(self) -> Wait | None:
        """Why it cannot be considered at all."""
        if self.spec.suspend:
            return SUSPENDED
        if self.pod and self.pod.refusal:
            return self.pod.refusal
        if self.spec.application and not self.application:
            return Wait("UnknownApplication", f"no YarnApplication in {self.user} is named {self.spec.application}")
        if self.queue.fault:
            return Wait(*self.queue.fault)
        if self.queue.children:
            children = ", ".join(each.name for each in self.queue.children)
            return Wait("ParentQueue", f"queue {self.queue.name} has children, so submit to one of them: {children}")
        for queue in self.queue.lineage:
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


SUSPENDED = Wait("Suspended", "spec.suspend is set; clear it to run")


def total(jobs: Iterable[Job]) -> Amounts:
    amounts: Counter[str] = Counter()
    for job in jobs:
        amounts.update(job.amounts)
    return dict(amounts)


class Request:
    """What starts all at once or not at all: one job, or the members that a gang lacks."""

    def __init__(self, jobs: Sequence[Job], is_gang: bool = False) -> None:
        self.jobs = jobs
        self.is_gang = is_gang
        self.amounts = total(jobs)
        self.queue, self.user, self.partition = jobs[0].queue, jobs[0].user, jobs[0].spec.partition
        self.name = jobs[0].name
        self.priority = max(job.priority for job in jobs)
        self.age: tuple[datetime, int] = min(job.age for job in jobs)
        # As the last pass left it.
        self.reservation = next((job.status.reservation for job in jobs if job.status.reservation), None)
        self.reserved_nodes = {job.status.reservation.node for job in jobs if job.status.reservation}

    @property
    def deadline(self) -> int | None:
        """A hold is not ours to stop, so it has none that counts."""
        deadlines = [0 if job.is_hold else job.deadline or 0 for job in self.jobs]
        return max(deadlines) if all(deadlines) else None
