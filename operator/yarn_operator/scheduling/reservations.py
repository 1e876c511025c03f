"""Room that is kept for a request that cannot start yet, and who may use it meanwhile."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

from yarn_operator.api.allocation import Reservation
from yarn_operator.api.quantity import Amounts
from yarn_operator.scheduling.jobs import Request
from yarn_operator.scheduling.queues import Queue
from yarn_operator.scheduling.room import Placed


@dataclass(eq=False)
class Kept:
    request: Request
    placements: list[Placed]
    since: datetime
    start_by: datetime | None = None  # None: it may be able to start at any moment
    # Where a limit is in the way, only room under it is kept, as a node would stand idle for nothing.
    full_queues: Sequence[Queue] = ()
    user_is_full: bool = False
    needs_other_queues: bool = False  # its own queue's work ending would not be enough

    def __post_init__(self) -> None:
        self.keeps_nodes = not (self.full_queues or self.user_is_full)

    @property
    def seniority(self) -> tuple[datetime, int]:
        return self.since, self.request.age

    def as_status(self, placed: Placed, preempting: bool) -> Reservation:
        return Reservation(
            node=placed.host.name, pools=placed.pools, since=self.since, start_by=self.start_by, preempting=preempting
        )

    def gives_way_to(self, request: Request, is_owed: bool) -> bool:
        if request.queue is not self.request.queue:
            return is_owed
        # A wait for other queues' work may be long, and must not keep its own queue from its guarantee.
        return request.priority > self.request.priority or (is_owed and self.needs_other_queues)

    def backfill_until(self, request: Request, now: datetime) -> datetime | None:
        """None unless the request would be over by the time that the room is needed."""
        in_time = self.start_by and request.deadline and now + timedelta(seconds=request.deadline) <= self.start_by
        return self.start_by if in_time else None


class Reservations:
    def __init__(self) -> None:
        self.of: dict[Request, Kept] = {}
        self.on: dict[str, list[tuple[Kept, Placed]]] = defaultdict(list)  # by node
        self.below: dict[tuple[Queue, str], list[Kept]] = defaultdict(list)  # by each queue of a lineage, and partition

    def __iter__(self) -> Iterator[Kept]:
        return iter(self.of.values())

    def add(self, kept: Kept) -> None:
        self.of[kept.request] = kept
        for queue in kept.request.queue.lineage[1:]:
            self.below[queue, kept.request.partition].append(kept)
        for each in kept.placements if kept.keeps_nodes else ():
            self.on[each.host.name].append((kept, each))

    def pop(self, request: Request) -> Kept | None:
        if kept := self.of.pop(request, None):
            for queue in request.queue.lineage[1:]:
                self.below[queue, request.partition].remove(kept)
            for each in kept.placements if kept.keeps_nodes else ():
                self.on[each.host.name].remove((kept, each))
        return kept

    def has_one_ahead_of(self, request: Request, user_is_full: bool) -> bool:
        """Each line has one reservation at a time, unless a higher priority comes."""
        for kept in self.below[request.queue, request.partition]:
            other = kept.request
            # A wait for VEs must not stand in the way of one for GPUs, nor one user's limit in that of the others.
            same_user = (kept.user_is_full and other.user) == (user_is_full and request.user)
            if same_user and other.priority >= request.priority and other.device_kinds == request.device_kinds:
                return True
        return False


class Honoured(NamedTuple):
    """Those reservations whose room a request leaves alone."""

    among: Reservations
    includes: Callable[[Kept], bool] | None = None  # None: all

    def on(self, node: str) -> list[Placed]:
        here, includes = self.among.on.get(node), self.includes
        return [placed for kept, placed in here if not includes or includes(kept)] if here else []

    def under(self, queue: Queue, partition: str, user: str | None = None) -> list[Amounts]:
        """What counts against the queue's maximum or, with a user, against that user's."""
        below, includes = self.among.below.get((queue, partition)), self.includes
        if not below:
            return []
        return [
            kept.request.amounts
            for kept in below
            if (kept.request.user == user if user else kept.keeps_nodes or queue in kept.full_queues)
            and (not includes or includes(kept))
        ]


NO_RESERVATIONS = Honoured(Reservations())
