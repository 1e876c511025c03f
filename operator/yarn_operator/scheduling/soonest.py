"""Where and when a request could start soonest, which is the room that it reserves."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from itertools import islice
from math import inf
from operator import itemgetter

from yarn_operator.api.base import find_condition
from yarn_operator.scheduling.hosts import Host
from yarn_operator.scheduling.jobs import Request
from yarn_operator.scheduling.reservations import NO_RESERVATIONS, Kept
from yarn_operator.scheduling.room import Placed, Room
from yarn_operator.scheduling.work import Work

LIKELY_NODES = 16  # and four more for each job; the rest are looked at only if these will not do
Outlook = tuple[float, float]  # when a room will have an amount free, and the part of it that it lacks now


class Soonest:
    """For one pass."""

    def __init__(self, work: Work) -> None:
        self._work = work
        self._ends: dict[Placed, float | None] = {}
        self._leaving_order: dict[tuple[Room, int], list[tuple[float, Placed]]] = {}
        self._outlooks: dict[tuple[str, tuple[str, int]], list[Outlook]] = {}  # of each room in a partition
        self._likely: dict[tuple[str, frozenset[tuple[str, int]]], list[Host]] = {}

    def _end(self, placed: Placed) -> float | None:
        """None for what may stay for as long as its owner likes, as no room is kept idle behind that."""
        job, deadline = placed.job, placed.job.deadline
        if job.pod and job.pod.protected:
            return None
        if deadline is None:
            return None if job.is_hold else inf
        bound = find_condition(job.status.conditions, "Scheduled") if job.status.phase.active else None
        start = job.status.start_time or (bound and bound.last_transition_time) or self._work.time
        return start.timestamp() + deadline

    def _by_end(self, work: Iterable[Placed]) -> list[tuple[float, Placed]]:
        ends = self._ends
        found = ((ends[each] if each in ends else ends.setdefault(each, self._end(each)), each) for each in work)
        return sorted([(end, each) for end, each in found if end is not None], key=itemgetter(0))

    def _enough_by(self, room: Room, resource: str, amount: int) -> Outlook:
        lacking = left = amount - room.free.get(resource, 0)
        if lacking <= 0:
            return -inf, 0
        staying = self._work.staying_on[room.host.name]
        if (key := (room, len(staying))) not in self._leaving_order:
            self._leaving_order[key] = self._by_end(staying)
        for end, each in self._leaving_order[key]:
            if (left := left - each.job.amounts.get(resource, 0)) <= 0:
                return end, lacking / amount
        return inf, lacking / amount

    def _rank(self, partition: str, amounts: frozenset[tuple[str, int]]) -> list[Host]:
        rooms = self._work.soon.floors[partition].rooms[::-1]
        for ask in amounts:
            if (partition, ask) not in self._outlooks:
                self._outlooks[partition, ask] = [self._enough_by(room, *ask) for room in rooms]
        worst = list(
            map(max, zip([(-inf, 0.0)] * len(rooms), *(self._outlooks[partition, ask] for ask in amounts), strict=True))
        )
        return [rooms[index].host for index in sorted(range(len(rooms)), key=worst.__getitem__)]

    def _likely_rooms(self, request: Request) -> Iterator[Room]:
        """That could hold it, by when they will have enough of each resource. The order is not kept up to date."""
        work, shape = self._work, request.first.shape
        if (key := (request.partition, frozenset(shape.amounts.items()))) not in self._likely:
            self._likely[key] = self._rank(*key)
        for host in self._likely[key]:
            if not host.unsuitable(shape) and work.empty.rooms[host.name].fit(shape) is not None:
                yield work.soon.rooms[host.name]

    def _scopes(self, request: Request) -> Iterator[Iterable[Room]]:
        soon = self._work.soon
        if not request.is_even or soon.share_of(request).over_limit(request, NO_RESERVATIONS):
            yield soon.floors[request.partition].rooms
            return
        few = islice(self._likely_rooms(request), LIKELY_NODES + 4 * len(request.jobs))
        yield {*few, *(soon.rooms[name] for name in request.reserved_nodes if name in soon.rooms)}
        yield self._likely_rooms(request)

    def reserve(self, request: Request) -> Kept | None:
        """Lets the running work end in our mind, the soonest and the nearest to fitting first, until it fits."""
        work, shape, reserved = self._work, request.first.shape, request.reserved_nodes
        for rooms in self._scopes(request):
            nearest = sorted((it.shortfall(shape), it.host.name not in reserved, it.host.name) for it in rooms)
            order = self._by_end(each for *_, node in nearest for each in work.staying_on[node])
            if found := self._fewest(request, [each for _, each in order]):
                (count, placements), share = found, work.now.share_of(request)
                start = order[count - 1][0] if count else inf
                return Kept(
                    request,
                    placements,
                    since=request.reservation.since if request.reservation else work.time,
                    start_by=None if start == inf else datetime.fromtimestamp(start, UTC),
                    full_queues=[each.queue for each in share.lineage if each.would_overflow(request.amounts)],
                    user_is_full=share.user_would_overflow(request),
                    needs_other_queues=self._needs_other_queues(request),
                )
        return None

    def _needs_other_queues(self, request: Request) -> bool:
        own = [each for each in self._work.staying_in[request.queue] if each.host.partition == request.partition]
        return self._fewest(request, [each for _, each in self._by_end(own)]) is None

    def _fewest(self, request: Request, order: Sequence[Placed]) -> tuple[int, list[Placed]] | None:
        """How much of this work must end for the request to fit, and where it then does."""
        soon = self._work.soon
        with soon.what_if() as without:

            def room_after(count: int) -> list[Placed]:
                without(order[:count])
                return soon.find(request) or []

            enough = 0
            while not room_after(enough):
                if enough >= len(order):
                    return None
                enough = 2 * enough + 1
            count = bisect_left(range(enough), True, lo=enough // 2, key=lambda count: bool(room_after(count)))
            return count, room_after(count)
