"""What goes into one pass, and what comes out."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from yarn_operator.api.allocation import AllocationStatus, DeviceAllocation
from yarn_operator.api.application import YarnApplication
from yarn_operator.api.base import Json, Model, Namespace, Resource
from yarn_operator.api.cluster import Identity, YarnCluster
from yarn_operator.api.ended_attempt import EndedAttempt
from yarn_operator.api.node import OperatorReport, YarnNode
from yarn_operator.api.node_attribute import NodeAttribute
from yarn_operator.api.pods import DeviceClass, Node, Pod, PodDisruptionBudget, ResourceClaim
from yarn_operator.api.queue import YarnQueue
from yarn_operator.api.ticket import YarnTicket
from yarn_operator.api.usage import YarnUsage
from yarn_operator.scheduling.follower import Follower

Move = tuple[DeviceAllocation, AllocationStatus]


@dataclass
class Picture:
    allocations: Sequence[DeviceAllocation] = ()
    nodes: Sequence[YarnNode] = ()
    attributes: Sequence[NodeAttribute] = ()
    queues: Sequence[YarnQueue] = ()
    applications: Sequence[YarnApplication] = ()
    namespaces: Sequence[Namespace] = ()
    cluster: YarnCluster | None = None
    usage: Sequence[YarnUsage] = ()
    tickets: Sequence[YarnTicket] = ()
    identity: Identity = field(default_factory=Identity)
    deleted_members: Sequence[EndedAttempt] = ()  # that their applications have yet to count
    leading_since: datetime | None = None
    too_large: Collection[str] = ()  # the UIDs of waiting allocations whose status etcd has refused
    sees_pods: bool = False
    pods: Sequence[Pod] = ()
    claims: Sequence[ResourceClaim] = ()
    classes: Sequence[DeviceClass] = ()
    kube_nodes: Sequence[Node] = ()
    budgets: Sequence[PodDisruptionBudget] = ()
    unevictable: Collection[str] = ()  # the UIDs of Pods whose eviction was refused a short while ago
    bind_seconds: int = 60


@dataclass
class Plan:
    now: datetime
    moves: list[Move] = field(default_factory=list)
    # Each with its preemptor. They are written after the moves, which hold the room that they free.
    preemptions: list[tuple[DeviceAllocation, AllocationStatus, DeviceAllocation]] = field(default_factory=list)
    explanations: list[Move] = field(default_factory=list)
    created: list[tuple[type[Resource], Json]] = field(default_factory=list)
    expired: list[Resource] = field(default_factory=list)
    nodes: list[tuple[YarnNode, OperatorReport]] = field(default_factory=list)
    reports: list[tuple[Resource, Model]] = field(default_factory=list)
    claim_patches: list[tuple[ResourceClaim, Json]] = field(default_factory=list)
    evictions: list[tuple[Pod, int | None, str]] = field(default_factory=list)  # with the grace period, and why
    notices: list[tuple[Pod, str, str, bool]] = field(default_factory=list)  # a reason, a message, and if it is trouble
    next_due: datetime | None = None
    follower: Follower | None = None  # good only once every move has been written

    def has_passed(self, start: datetime, seconds: int) -> bool:
        """If the time is still to come, the loop will wake for it."""
        due = start + timedelta(seconds=seconds)
        if due > self.now:
            self.next_due = min(due, self.next_due or due)
        return due <= self.now
