"""A full pass over the cluster. Each request in turn starts, or preempts, or reserves, or is told why it waits.

It remembers nothing of earlier passes: reservations and preemptions under way are read back from the statuses.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from itertools import count
from typing import NamedTuple

from yarn_operator.api.allocation import DeviceAllocation, Phase
from yarn_operator.api.application import YarnApplication
from yarn_operator.api.cluster import ClusterSpec
from yarn_operator.api.queue import YarnQueue
from yarn_operator.scheduling import gangs
from yarn_operator.scheduling.decisions import Decision, Evict, Wait
from yarn_operator.scheduling.explain import Explainer, some
from yarn_operator.scheduling.hosts import Host
from yarn_operator.scheduling.jobs import Intake, Job, Request
from yarn_operator.scheduling.order import RANK, Line, in_turn
from yarn_operator.scheduling.preemption import Preemption, find_preemption
from yarn_operator.scheduling.queues import Queue, QueueTree
from yarn_operator.scheduling.reservations import NO_RESERVATIONS, Honoured, Kept, Reservations
from yarn_operator.scheduling.room import Placed
from yarn_operator.scheduling.shapes import PodTerms
from yarn_operator.scheduling.soonest import Soonest
from yarn_operator.scheduling.starts import respects, start
from yarn_operator.scheduling.victims import Piles, Victims, may_preempt
from yarn_operator.scheduling.work import Work


class Refusal(NamedTuple):
    limit: Wait | None
    would_preempt: Sequence[Placed]


class Scheduler:
    def __init__(
        self,
        allocations: Iterable[DeviceAllocation],
        hosts: Sequence[Host],
        queues: Iterable[YarnQueue],
        applications: Iterable[YarnApplication],
        default_queues: Mapping[str, str],
        settings: ClusterSpec,
        now: datetime,
        pods: Mapping[str, PodTerms],
    ) -> None:
        self.work = Work(hosts, settings.lending_partitions, now)
        self.tree = QueueTree(queues, settings, self.work.totals)
        self.intake = Intake(self.tree, applications, default_queues, pods)
        self.jobs = [self.intake.job(allocation, arrival) for arrival, allocation in enumerate(allocations)]
        self.reserved = Reservations()
        self.decisions: dict[Job, Decision] = {}
        self.turns: list[Request] = []  # in the order in which they were tried
        self.refused: dict[Request, Refusal] = {}
        self._refused_alike: dict[object, Refusal] = {}
        self._waiting_users: dict[tuple[Queue, str], set[str]] = defaultdict(set)
        self._soonest, self._searches = Soonest(self.work), count()
        for job in self.jobs:
            if (placed := self.work.take_in(job)) and job.status.eviction and not (job.pod and job.pod.protected):
                self.work.evict(placed, job.status.eviction.preemptor)

    def run(self, taken_back: Collection[str] = ()) -> dict[Job, Decision]:
        """`taken_back` are the UIDs that the caller is evicting or requeuing in this same pass."""
        work, (requests, half_bound) = self.work, self._requests(taken_back)
        for request in (*requests, *half_bound):
            self._waiting_users[request.queue, request.partition].add(request.user)
        for request in requests:
            if request.reservation:
                self._resume_preemption(request, request.reservation.since)
        for request, members in half_bound.items():
            if binds := start(request, None, self.reserved, work, first_in_line=True):
                self.decisions |= binds
            else:
                self.decisions |= dict.fromkeys(members, gangs.undone(members[0].spec.application or ""))
        rest = [each for each in requests if each not in work.preempting]
        for request in sorted(work.preempting, key=lambda each: work.preempting[each].seniority):
            self._decide(request)
        waiting: dict[str, dict[Queue, list[Request]]] = defaultdict(lambda: defaultdict(list))
        for request in rest:
            waiting[request.partition][request.queue].append(request)
            if request.reservation and (kept := self._soonest.reserve(request)):
                self.reserved.add(kept)
        # A partition's own work goes before the default partition's, which may borrow from it.
        for partition in sorted(waiting, reverse=True):
            lines = (
                Line(work.now.share(queue, partition), sorted(own, key=RANK))
                for queue, own in waiting[partition].items()
            )
            for request in in_turn(lines):
                self._decide(request)
        self._explain()
        return self.decisions

    def _requests(self, taken_back: Collection[str]) -> tuple[list[Request], dict[Request, list[Job]]]:
        """Those that wait their turn, and those that would complete a half-bound gang, with its bound members."""
        requests, half_bound, pending = [], {}, Phase.PENDING
        groups: dict[str, list[Job]] = defaultdict(list)
        for job in self.jobs:
            if job.group:
                groups[job.group].append(job)
            if job.status.phase is pending:
                if refusal := job.refusal():
                    self.decisions[job] = refusal
                elif not job.group:
                    requests.append(Request([job]))
        for members in groups.values():
            waiting = [job for job in members if job.status.phase is pending and job not in self.decisions]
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

    def _resume_preemption(self, request: Request, since: datetime) -> None:
        placements = [
            Placed(job, self.work.hosts[held.node], held.pools)
            for job in request.jobs
            if (held := job.status.reservation) and held.preempting and held.node in self.work.hosts
        ]
        if placements:
            self.work.hold(Kept(request, placements, since))

    def _decide(self, request: Request) -> None:
        self.turns.append(request)
        own, own_room = self.reserved.pop(request), self.work.let_go(request)
        if own or own_room:
            self._refused_alike.clear()
        if not (refusal := self._refused_alike.get(request.likeness)):
            if binds := start(request, own, self.reserved, self.work, first_in_line=bool(own_room)):
                self.decisions |= binds
                return
            respected = NO_RESERVATIONS if own_room else Honoured(self.reserved, respects(request, own, self.work))
            plan = self._plan_preemption(request, respected)
            if plan and not request.queue.only_observes:
                self._preempt(request, plan)
                return
            refusal = Refusal(
                self.work.now.share_of(request).over_limit(request, respected), plan.stopped if plan else ()
            )
            self._refused_alike[request.likeness] = refusal
            self._reserve(request, own)
        self.refused[request] = refusal

    @cached_property
    def _piles(self) -> Piles:
        return Piles(self.work)

    def _plan_preemption(self, request: Request, respected: Honoured) -> Preemption | None:
        work = self.work
        if request.reservation and request.reservation.preempting and (enough := work.soon.find(request, respected)):
            return Preemption([], enough)
        if not (may_preempt(work, request) and self._piles.of and work.empty.find(request)):
            return None
        victims = Victims(work, self._piles, request, self._waiting_users[request.queue, request.partition])
        return find_preemption(work.soon, request, victims, respected, next(self._searches))

    def _preempt(self, request: Request, plan: Preemption) -> None:
        work, name = self.work, request.first.name
        for member in plan.stopped:
            work.evict(member, name)
            message = f"preempted for {name}, of queue {request.queue.name}"
            self.decisions[member.job] = Evict("Preempted", message, request.first.allocation)
        if plan.victims:
            self._piles.remove(plan.victims)
        self._refused_alike.clear()
        kept = Kept(request, plan.placements, request.reservation.since if request.reservation else work.time)
        work.hold(kept)
        hosts = {each.host for each in plan.placements}
        awaited = work.leaving_for.get(name) or [each for each in work.leaving if each.host in hosts]
        names = some(each.job.name for each in awaited) or "other work"
        for each in plan.placements:
            message = f"waiting for {names} to stop, to run on {each.host.name}"
            self.decisions[each.job] = Wait("Preempting", message, kept.as_status(each, preempting=True))

    def _reserve(self, request: Request, own: Kept | None) -> None:
        share = self.work.now.share_of(request)
        if self.reserved.has_one_ahead_of(request, share.user_would_overflow(request)):
            return
        limit = share.over_limit(request, NO_RESERVATIONS)
        if (limit and limit.reason not in ("QueueMaximum", "UserLimit")) or not self.work.empty.find(request):
            return
        # One that waits only because of another's reservation needs none of its own yet.
        if (own or not self.work.now.find(request)) and (kept := self._soonest.reserve(request)):
            self.reserved.add(kept)

    def _explain(self) -> None:
        work = self.work
        explainer = Explainer(work, [*self.reserved, *work.preempting.values()])
        open_partitions = {host.partition for host in work.hosts.values() if not host.closed}
        with work.now.what_if() as without:  # so that such a node is said to be reserved, not full
            without(each for kept in work.preempting.values() for each in kept.placements if self.refused)
            for request, (limit, would_preempt) in self.refused.items():
                wait = explainer.no_room(request)
                if limit and request.partition in open_partitions and wait.reason == "Unschedulable":
                    wait = limit
                if would_preempt:
                    names = some(member.job.name for member in would_preempt)
                    wait = Wait(
                        "WouldPreempt", f"would preempt {names}, but preemption is observe-only; {wait.message}"
                    )
                for job in request.jobs:
                    self.decisions[job] = wait
                if kept := self.reserved.of.get(request):
                    for each in kept.placements:
                        self.decisions[each.job] = replace(wait, reservation=kept.as_status(each, preempting=False))
