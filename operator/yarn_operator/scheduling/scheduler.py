"""One pass over the cluster. Each request in turn starts, or preempts, or reserves, or is told why it waits.

A pass remembers nothing: reservations and preemptions under way are read back from the allocations' statuses.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from itertools import product

from yarn_operator.api.allocation import DeviceAllocation, Phase
from yarn_operator.api.application import YarnApplication
from yarn_operator.api.cluster import ClusterSpec
from yarn_operator.api.queue import DEFAULT_QUEUE, YarnQueue
from yarn_operator.scheduling import gangs
from yarn_operator.scheduling.cluster import Cluster, Placed, over_limit, place
from yarn_operator.scheduling.decisions import Bind, Decision, Evict, Wait
from yarn_operator.scheduling.explain import no_room, some
from yarn_operator.scheduling.jobs import Job, PodTerms, Request
from yarn_operator.scheduling.order import in_turn
from yarn_operator.scheduling.preemption import Preemption, find_preemption
from yarn_operator.scheduling.queues import Queue, QueueTree
from yarn_operator.scheduling.reservations import Kept, keeping, lets_backfill, line_of, outranks, reserve
from yarn_operator.scheduling.room import Room
from yarn_operator.scheduling.victims import Victims


class Scheduler:
    def __init__(
        self,
        allocations: Sequence[DeviceAllocation],
        rooms: Sequence[Room],
        queues: Iterable[YarnQueue],
        applications: Iterable[YarnApplication],
        default_queues: Mapping[str, str],
        settings: ClusterSpec,
        now: datetime,
        pods: Mapping[str, PodTerms],
    ) -> None:
        """`rooms` are empty so far. `default_queues` are by namespace, and `pods` by the allocation's UID."""
        self.cluster = Cluster(rooms, settings.lending_partitions, now)
        self.tree = QueueTree(queues, settings, self.cluster.totals)
        self.jobs: list[Job] = []
        self.decisions: dict[Job, Decision] = {}
        self.reserved: dict[Request, Kept] = {}
        self.preempting: dict[Request, Kept] = {}  # these count as placed already
        self.turns: list[Request] = []  # in the order in which they were tried
        self._waiting_users: dict[tuple[Queue, str], set[str]] = defaultdict(set)
        self._refused: dict[object, Wait] = {}
        self._rooms = {room.name: room for room in rooms}

        by_name = {(each.metadata.namespace, each.name): each for each in applications}
        for arrival, allocation in enumerate(allocations):
            spec, status, user = allocation.spec, allocation.status, allocation.metadata.namespace
            application = by_name.get((user, spec.application or ""))
            # Bound work stays in the queue that admitted it.
            names = status.phase.active and status.queue, spec.queue, application and application.spec.queue
            queue = next(filter(None, (*names, default_queues.get(user))), DEFAULT_QUEUE)
            job = Job(allocation, application, self.tree.named(str(queue)), arrival, pods.get(allocation.uid))
            self.jobs.append(job)
            if status.phase.active and (room := self._rooms.get(status.node_name or "")):
                self.cluster.running.append(placed := Placed(job, room, status.pools or {}))
                if status.eviction and not (job.pod and job.pod.protected):
                    self.cluster.leaving[placed] = status.eviction.preemptor
        self.cluster.add(self.cluster.running)

    def run(self, taken_back: Collection[str] = ()) -> dict[Job, Decision]:
        """`taken_back` are the UIDs that the caller is evicting or requeuing in this same pass."""
        requests, half_bound = self._requests(taken_back)
        for request in (*requests, *half_bound):
            self._waiting_users[request.queue, request.partition].add(request.user)
        for request in requests:
            self._resume_preemption(request)
        for request, members in half_bound.items():
            if not self._start(request, []):
                self.decisions |= dict.fromkeys(members, gangs.undone(members[0].spec.application or ""))
        rest = [each for each in requests if each not in self.preempting]
        for request in sorted(self.preempting, key=lambda each: self.preempting[each].seniority):
            self._decide(request)
        for request in rest:
            if request.reservation and (kept := reserve(self.cluster, request)):
                self.reserved[request] = kept
        # A partition's own work goes before the default partition's, which may borrow from it.
        for partition in sorted({each.partition for each in rest}, reverse=True):
            for request in in_turn((each for each in rest if each.partition == partition), partition):
                self._decide(request)
        return self.decisions

    def _requests(self, taken_back: Collection[str]) -> tuple[list[Request], dict[Request, list[Job]]]:
        """Those that wait their turn, and those that would complete a half-bound gang, with its bound members."""
        requests, half_bound = [], {}
        groups: dict[object, list[Job]] = defaultdict(list)
        for job in self.jobs:
            groups[job.group or job].append(job)
            if job.status.phase is Phase.PENDING and (refusal := job.refusal()):
                self.decisions[job] = refusal
        for members in groups.values():
            waiting = [job for job in members if job.status.phase is Phase.PENDING and job not in self.decisions]
            if members[0].gang_size > 1 or any(job.status.awaiting_gang for job in members):
                review = gangs.review(members[0].spec.application or "", members, waiting, taken_back)
                self.decisions |= review.decisions
                waiting = review.others
                if review.request and review.half_bound:
                    half_bound[review.request] = review.half_bound
                elif review.request:
                    requests.append(review.request)
            requests += [Request([job]) for job in waiting]
        return requests, half_bound

    def _resume_preemption(self, request: Request) -> None:
        placements = [
            Placed(job, self._rooms[held.node], held.pools)
            for job in request.jobs
            if (held := job.status.reservation) and held.preempting and held.node in self._rooms
        ]
        if placements and request.reservation:
            self.preempting[request] = Kept(request, placements, request.reservation.since)
            self.cluster.add(placements)

    def _decide(self, request: Request) -> None:
        self.turns.append(request)
        own = self.reserved.pop(request, None)
        if own_room := self.preempting.pop(request, None):
            self.cluster.add(own_room.placements, -1)
        if own or own_room:
            self._refused.clear()
        # Between changes, requests that are alike get the same answer.
        alike = (
            request.queue,
            request.user,
            request.partition,
            request.priority,
            request.deadline,
            request.jobs[0].group,
        )
        likeness = (*alike, *((job.shape, job.spec.master, job.is_hold) for job in request.jobs))
        if likeness not in self._refused:
            respected = [] if own_room else self._respected(request, own)
            if self._start(request, respected):
                return
            plan = self._plan_preemption(request, respected)
            if plan and not any(queue.spec.preemption.observe_only for queue in request.queue.lineage):
                self._preempt(request, plan)
                return
            self._refused[likeness] = self._explain(request, respected, plan)
            self._reserve(request, own)
        wait = self._refused[likeness]
        self.decisions |= dict.fromkeys(request.jobs, wait)
        if reserved := self.reserved.get(request):
            for each in reserved.placements:
                self.decisions[each.job] = replace(wait, reservation=reserved.as_status(each, preempting=False))

    def _is_owed(self, request: Request) -> bool:
        return request.queue.is_owed(request.partition, request.amounts)

    def _respected(self, request: Request, own: Kept | None) -> list[Kept]:
        """Of two reservations the older comes first, so that two requests never wait for each other."""
        is_owed = self._is_owed(request)
        return [
            kept
            for other, kept in self.reserved.items()
            if not outranks(request, kept, is_owed)
            and (own is None or kept.seniority < own.seniority or outranks(other, own, self._is_owed(other)))
        ]

    def partitions(self, request: Request) -> list[str]:
        can_give_back = not any(job.protected for job in request.jobs)
        return [request.partition, *(self.cluster.lending if request.partition == "" and can_give_back else ())]

    def _start(self, request: Request, respected: list[Kept]) -> bool:
        unless_backfill = tuple(kept for kept in respected if not lets_backfill(kept, request, self.cluster.now))
        # Reserved room is used only where no other will do, even by those who may use it.
        ways = dict.fromkeys([tuple(self.reserved.values()), tuple(respected), unless_backfill])
        for partition, honoured in product(self.partitions(request), ways):
            with keeping(honoured):
                placements = self.cluster.find(request, partition)
            if placements:
                passed = (kept.start_by for kept in respected if kept.start_by and kept not in honoured)
                self._bind(request, placements, backfill_until=min(passed, default=None))
                return True
        return False

    def _bind(self, request: Request, placements: list[Placed], backfill_until: datetime | None) -> None:
        self.cluster.add(placements)
        self.cluster.running += placements
        for each in placements:
            grant = each.job.grant
            if backfill_until:
                grant = grant.but(backfill_until=backfill_until, max_deadline_seconds=each.job.deadline)
            self.decisions[each.job] = Bind(each.room.name, each.pools, grant, awaiting_gang=request.is_gang)

    def _plan_preemption(self, request: Request, respected: list[Kept]) -> Preemption | None:
        with self.cluster.without(self.cluster.leaving), self.cluster.once_released():
            victims = Victims(self.cluster, request, self._waiting_users[request.queue, request.partition])
            with keeping(respected):
                return find_preemption(self.cluster, request, victims)

    def _preempt(self, request: Request, plan: Preemption) -> None:
        for member in plan.stopped:
            self.cluster.leaving[member] = request.name
            message = f"preempted for {request.name}, of queue {request.queue.name}"
            self.decisions[member.job] = Evict("Preempted", message, request.jobs[0].allocation)
        self._refused.clear()
        since = request.reservation.since if request.reservation else self.cluster.now
        kept = self.preempting[request] = Kept(request, plan.placements, since)
        self.cluster.add(plan.placements)
        rooms = {each.room for each in plan.placements}
        leaving = self.cluster.leaving.items()
        awaited = [each.job.name for each, preemptor in leaving if preemptor == request.name]
        awaited = awaited or [each.job.name for each, _ in leaving if each.room in rooms]
        for each in plan.placements:
            message = f"waiting for {some(awaited) or 'other work'} to stop, to run on {each.room.name}"
            self.decisions[each.job] = Wait("Preempting", message, kept.as_status(each, preempting=True))

    def _reserve(self, request: Request, own: Kept | None) -> None:
        line = line_of(request, request.queue.user_would_overflow(request.partition, request.user, request.amounts))
        if any(kept.line == line and other.priority >= request.priority for other, kept in self.reserved.items()):
            return
        limit = over_limit(request, request.partition)
        empty = [room.emptied for room in self.cluster.rooms_in(request.partition)]
        if (limit and limit.reason not in ("QueueMaximum", "UserLimit")) or not place(request.jobs, empty):
            return
        # One that waits only because of another's reservation needs none of its own yet.
        if (own or not self.cluster.find(request, request.partition)) and (kept := reserve(self.cluster, request)):
            self.reserved[request] = kept

    def _explain(self, request: Request, respected: list[Kept], plan: Preemption | None) -> Wait:
        with keeping(respected):
            limit = over_limit(request, request.partition)
        with self.cluster.without(each for kept in self.preempting.values() for each in kept.placements):
            wait = no_room(self.cluster, request, self.partitions(request), [*respected, *self.preempting.values()])
        is_open = any(not room.closed for room in self.cluster.rooms_in(request.partition))
        if limit and is_open and wait.reason == "Unschedulable":
            wait = limit
        if plan and plan.victims:
            names = some(member.job.name for member in plan.stopped)
            return Wait("WouldPreempt", f"would preempt {names}, but preemption is observe-only; {wait.message}")
        return wait
