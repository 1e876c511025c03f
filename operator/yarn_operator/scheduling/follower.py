"""Quick passes: keeps the state of a full pass up with allocations that come and go, and starts what then fits.

It only binds, in the same order and under the same limits and reservations. All else waits for the next full pass.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from itertools import count

from yarn_operator.api.allocation import DeviceAllocation, Phase
from yarn_operator.scheduling.decisions import Bind
from yarn_operator.scheduling.jobs import Job, Request
from yarn_operator.scheduling.order import RANK, Line, in_turn
from yarn_operator.scheduling.queues import Queue
from yarn_operator.scheduling.reservations import Honoured, Kept
from yarn_operator.scheduling.room import Placed, Room
from yarn_operator.scheduling.scheduler import Scheduler
from yarn_operator.scheduling.shapes import Shape
from yarn_operator.scheduling.starts import respects, start

Cause = Shape | None  # what a request waits for: room for this shape or, if None, room under a limit


def _needs_full_pass(job: Job) -> bool:
    status = job.status
    if status.phase is Phase.PENDING:
        return job.gang_size > 1 or bool(job.spec.pod or (status.reservation and status.reservation.preempting))
    return status.phase.active and bool(status.eviction or status.awaiting_gang or job.spec.suspend)


class Follower:
    def __init__(self, done: Scheduler, held_back: Collection[str] = ()) -> None:
        """Every decision of that pass must have been written, but for explanations.

        Only a full pass may bind a job whose NAMESPACE/NAME is in `held_back`.
        """
        self._held_back = set(held_back)
        self._work, self._reserved, self._intake = done.work, done.reserved, done.intake
        self._jobs = {job.allocation.uid: job for job in done.jobs}
        self._arrivals = count(len(done.jobs))
        self._requests: dict[Job, Request] = {}
        self._causes: dict[Request, Cause] = {}
        self._waiting: dict[str, dict[Cause, dict[Queue, set[Request]]]] = defaultdict(dict)  # by partition
        self._by_rank: dict[tuple[Queue, str], list[Request]] = defaultdict(list)
        self._fresh: set[Request] = set()
        self._yet_to_reserve: set[Request] = set()  # as only a full pass makes reservations
        self._freed: list[Placed] = []
        for request, refusal in done.refused.items():
            self._file(request, is_limited=bool(refusal.limit))

    @property
    def has_waiting(self) -> bool:
        return bool(self._causes)

    def _file(self, request: Request, is_limited: bool) -> None:
        self._causes[request] = cause = None if is_limited else request.first.shape
        self._waiting[request.partition].setdefault(cause, {}).setdefault(request.queue, set()).add(request)
        self._requests[request.first] = request
        insort(self._by_rank[request.queue, request.partition], request, key=RANK)

    def _unfile(self, request: Request) -> None:
        by_queue = self._waiting[request.partition][self._causes.pop(request)]
        by_queue[request.queue].remove(request)
        if not by_queue[request.queue]:
            del by_queue[request.queue]
        self._fresh.discard(request)
        self._yet_to_reserve.discard(request)
        del self._requests[request.first]
        line = self._by_rank[request.queue, request.partition]
        del line[bisect_left(line, request.rank, key=RANK)]

    def follow(self, uid: str, allocation: DeviceAllocation | None) -> bool:
        """Takes in an allocation as it is now. False means that only a full pass can, and this Follower is spent."""
        old, work = self._jobs.pop(uid, None), self._work
        placed = work.running.get(old) if old else None
        if old and allocation and (not placed or old.status.awaiting_gang) and _only_words_differ(old, allocation):
            old.allocation, old.status, self._jobs[uid] = allocation, allocation.status, old
            return True
        new = self._intake.job(allocation, old.arrival if old else next(self._arrivals)) if allocation else None
        if any(_needs_full_pass(job) for job in (old, new) if job) or placed in work.leaving:
            return False
        if new and (new.user not in self._intake.default_queues or new.name in self._held_back):
            return False

        if placed:
            work.end(placed)
            if not new and placed.job.spec.container:  # it was deleted, and the next full pass sees if it still runs
                work.now.rooms[placed.host.name].hold_cpu_and_memory(placed.job.amounts)
                self._held_back.add(placed.job.name)
            if not (new and new.status.phase.active):
                self._freed.append(placed)
        elif old and (request := self._requests.get(old)):
            if request in self._reserved.of:
                return False  # its line's next request takes the reservation over
            self._unfile(request)
        if new:
            self._jobs[uid] = new
            work.take_in(new)
            if new.status.phase is Phase.PENDING and not new.refusal():
                self._file(request := Request([new]), is_limited=False)
                self._fresh.add(request)
        return True

    def start_what_fits(self, now: datetime) -> dict[Job, Bind]:
        self._work.time = now
        freed = {self._work.now.rooms[each.host.name] for each in self._freed}
        named = self._fresh.union(self._relieved(), self._claimants(freed))
        self._fresh, self._freed = set(), []
        binds: dict[Job, Bind] = {}
        for partition in sorted(self._waiting, reverse=True):
            usable = [partition] if partition else ["", *self._work.lending]
            rooms = [room for room in freed if room.host.partition in usable]
            here = {each for each in named if each.partition == partition}
            for request in self._turns(partition, here, rooms):
                binds |= self._try(request)
        return binds

    def _claimants(self, freed: set[Room]) -> Iterator[Request]:
        """Those that may have a right to this room though it is reserved, or borrow it though they are at a limit."""
        for room in freed:
            reservations = self._reserved.on.get(room.host.name, ())
            if reservations or room.host.partition in self._work.lending:
                yield from (each for each in self._reserved.of if _fits(each.first.shape, room))
            for kept, _ in reservations:
                rivals = (each for each in self._yet_to_reserve if _fits(each.first.shape, room))
                yield from (each for each in rivals if not respects(each, None, self._work)(kept))

    def _relieved(self) -> Iterator[Request]:
        """Those that wait under a limit under which something has ended."""
        shares = {self._work.now.share(each.job.queue, each.host.partition) for each in self._freed}
        limits = {each.queue for share in shares for each in share.lineage if each.has_limits}
        for waiting in self._waiting.values() if limits else ():
            for queue, requests in waiting.get(None, {}).items():
                yield from () if limits.isdisjoint(queue.lineage) else requests

    def _close(self, openings: dict[Shape, list[Room]]) -> None:
        """Leaves the shapes for which one of their rooms has space that is not reserved."""
        everyone = Honoured(self._reserved)
        for shape, rooms in list(openings.items()):
            while rooms and not _fits(shape, rooms[-1], everyone.on(rooms[-1].host.name)):
                rooms.pop()
            if not rooms:
                del openings[shape]

    def _openings(self, partition: str, rooms: list[Room]) -> dict[Shape, list[Room]]:
        waiting = self._waiting[partition] if rooms else {}
        found = {shape: list(rooms) for shape, some in waiting.items() if shape and some}
        self._close(found)
        return found

    def _turns(self, partition: str, named: set[Request], rooms: list[Room]) -> Iterator[Request]:
        """The `named`, and those of the shapes that fit these rooms, but none that is like one that has failed."""
        waiting, failed, openings = self._waiting[partition], set[object](), self._openings(partition, rooms)

        def hopeful(queue: Queue) -> Iterator[Request]:
            if not openings:
                yield from sorted([each for each in named if each.queue is queue], key=RANK)
            for each in self._by_rank[queue, partition].copy() if openings else ():
                if each in named or self._causes[each] in openings:
                    yield each

        while named or openings:
            queues = {each.queue for each in named}.union(*(waiting[shape] for shape in openings))
            lines = (Line(self._work.now.share(queue, partition), hopeful(queue)) for queue in queues)
            for request in in_turn(lines):
                if request not in named and request.first.shape not in openings:
                    break  # the lines are out of date, and making new ones is faster than going through them
                named.discard(request)
                if not (own := self._reserved.of.get(request)) and request.likeness in failed:
                    continue
                yield request
                if request in self._causes:
                    failed.update(() if own else [request.likeness])
                elif own and own.keeps_nodes and (left := self._rooms_left_by(own)):
                    openings, failed = self._openings(partition, rooms := rooms + left), set()
                    break
                else:
                    self._close(openings)
                if not (named or openings):
                    return
            else:
                return

    def _rooms_left_by(self, started: Kept) -> list[Room]:
        """It has started elsewhere, and others may have what it had reserved."""
        host = self._work.running[started.request.first].host
        return [self._work.now.rooms[each.host.name] for each in started.placements if each.host is not host]

    def _try(self, request: Request) -> dict[Job, Bind]:
        self._unfile(request)
        own, work = self._reserved.pop(request), self._work
        if binds := start(request, own, self._reserved, work):
            return binds
        respected = Honoured(self._reserved, respects(request, own, work))
        self._file(request, is_limited=bool(work.now.share_of(request).over_limit(request, respected)))
        if own:
            self._reserved.add(own)
        elif not self._reserved.has_one_ahead_of(request, user_is_full=False):
            self._yet_to_reserve.add(request)
        return {}


def _fits(shape: Shape, room: Room, beside: Sequence[Placed] = ()) -> bool:
    """It is first tried alone, which is cheaper."""
    fits_alone = room.free_devices >= shape.device_count and room.fit(shape) is not None
    return fits_alone and (not beside or room.fit(shape, beside) is not None)


def _only_words_differ(old: Job, new: DeviceAllocation) -> bool:
    """As when we hear of our own explanation or reservation, or of the progress of a gang member's pull."""
    before, after = old.status, new.status
    if before.awaiting_gang:
        reworded = before.but(reason=after.reason, message=after.message, conditions=after.conditions)
        return reworded == after and old.spec == new.spec
    return before.phase is after.phase is Phase.PENDING and before.attempt == after.attempt and old.spec == new.spec
