"""Room that is kept for a request that cannot start yet, and who may use it meanwhile."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from yarn_operator.api.allocation import Reservation
from yarn_operator.api.base import find_condition
from yarn_operator.api.quantity import is_device
from yarn_operator.scheduling.cluster import Cluster, Placed
from yarn_operator.scheduling.jobs import Request
from yarn_operator.scheduling.queues import Queue

NEVER = datetime.max.replace(tzinfo=UTC)


def line_of(request: Request, user_is_full: bool) -> object:
    """Each line has one reservation at a time, so a wait for VEs does not stand in the way of one for GPUs."""
    return (
        request.queue,
        request.partition,
        frozenset(filter(is_device, request.amounts)),
        user_is_full and request.user,
    )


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

    @property
    def keeps_nodes(self) -> bool:
        return not (self.full_queues or self.user_is_full)

    @property
    def line(self) -> object:
        return line_of(self.request, self.user_is_full)

    @property
    def seniority(self) -> tuple[datetime, tuple[datetime, int]]:
        return self.since, self.request.age

    def as_status(self, placed: Placed, preempting: bool) -> Reservation:
        return Reservation(
            node=placed.room.name, pools=placed.pools, since=self.since, start_by=self.start_by, preempting=preempting
        )


def outranks(request: Request, kept: Kept, is_owed: bool) -> bool:
    if request.queue is not kept.request.queue:
        return is_owed
    # A wait for other queues' work may be long, and must not keep its own queue from its guarantee.
    return request.priority > kept.request.priority or (is_owed and kept.needs_other_queues)


def lets_backfill(kept: Kept, request: Request, now: datetime) -> bool:
    return bool(kept.start_by and request.deadline and now + timedelta(seconds=request.deadline) <= kept.start_by)


@contextmanager
def keeping(reservations: Iterable[Kept]) -> Iterator[None]:
    reservations = list(reservations)

    def add(sign: int) -> None:
        for kept in reservations:
            request = kept.request
            amounts = {resource: sign * amount for resource, amount in request.amounts.items()}
            for queue in request.queue.lineage if kept.keeps_nodes else kept.full_queues:
                queue.use[request.partition].reserved.update(amounts)
            request.queue.use[request.partition].reserved_by_user[request.user].update(amounts)
            for each in kept.placements if kept.keeps_nodes else ():
                each.room.add(each.job, each.pools, sign)

    add(1)
    try:
        yield
    finally:
        add(-1)


def _end(cluster: Cluster, placed: Placed) -> datetime:
    job = placed.job
    if placed in cluster.leaving:
        return cluster.now
    if job.deadline is None:
        return NEVER
    bound = find_condition(job.status.conditions, "Scheduled") if job.status.phase.active else None
    start = job.status.start_time or (bound and bound.last_transition_time) or cluster.now
    return start + timedelta(seconds=job.deadline)


def reserve(cluster: Cluster, request: Request) -> Kept | None:
    """Let the running work end in our mind, the soonest and the nearest to fitting first, until the request fits."""
    partition, first = request.partition, request.jobs[0]
    nearness = {
        room: (room.shortfall(first), room.name not in request.reserved_nodes, room.name)
        for room in cluster.rooms_in(partition)
    }
    ends = {each: _end(cluster, each) for each in cluster.running if each.room in nearness}
    # A hold with no deadline is its owner's for as long as they like, so no room is kept idle behind one.
    # So is a Pod that a budget protects.
    ending = (
        each
        for each in ends
        if not (each.job.is_hold and ends[each] == NEVER) and not (each.job.pod and each.job.pod.protected)
    )
    order = sorted(ending, key=lambda each: (ends[each], nearness[each.room]))

    def placed_without(gone: Iterable[Placed]) -> list[Placed] | None:
        with cluster.without(gone), cluster.once_released():
            return cluster.find(request, partition)

    if placed_without(order) is None:
        return None
    count = bisect_left(range(len(order)), True, key=lambda count: placed_without(order[:count]) is not None)
    start = ends[order[count - 1]] if count else NEVER
    return Kept(
        request,
        placed_without(order[:count]) or [],
        since=request.reservation.since if request.reservation else cluster.now,
        start_by=None if start == NEVER or order[count - 1] in cluster.leaving else start,
        full_queues=[each for each in request.queue.lineage if each.would_overflow(partition, request.amounts)],
        user_is_full=request.queue.user_would_overflow(partition, request.user, request.amounts),
        needs_other_queues=placed_without(each for each in order if each.job.queue is request.queue) is None,
    )
