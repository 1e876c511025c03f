"""Who may lose for one request, and who goes first.

YARN works out every queue's and application's ideal share, and takes the excess. We take one request at a time, from
whoever is furthest over their share, and stop at that share. Both tend to the same end; ours can ask whether it helps.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from heapq import merge
from itertools import takewhile
from operator import attrgetter
from typing import NamedTuple

from yarn_operator.api.quantity import Amounts
from yarn_operator.scheduling.jobs import Request, total
from yarn_operator.scheduling.queues import Queue
from yarn_operator.scheduling.room import Placed
from yarn_operator.scheduling.shares import Share, dominant_share
from yarn_operator.scheduling.work import Work

_RANK = attrgetter("rank")


class Pile(NamedTuple):
    """Victims of one queue whose order among themselves is the same for every request."""

    is_borrowed: bool
    is_master: bool
    resources: frozenset[str]


class Victim:
    """One job or, as they are requeued together, a whole gang."""

    def __init__(self, members: list[Placed], work: Work) -> None:
        self.members, job = members, members[0].job
        self.first = job
        self.amounts = total(each.job.amounts for each in members) if len(members) > 1 else job.amounts
        self.priority = max([each.job.priority for each in members])
        self.is_master = any(each.job.is_master for each in members)
        self.home = job.queue, members[0].host.partition
        self.pile = Pile(work.is_borrowed(members[0]), self.is_master, frozenset(self.amounts))
        created, started = (job.application or job.allocation).metadata.creation_timestamp, job.status.start_time
        self.rank = self.priority, -created.timestamp(), -(started or work.time).timestamp(), -job.arrival


def _together(staying: Iterable[Placed]) -> Iterator[list[Placed]]:
    """What can be stopped as one. A gang goes whole, but a member beyond its minMembers can also go alone."""
    gangs: dict[str | None, list[Placed]] = defaultdict(list)
    for each in staying:
        if each.job.gang_size > 1:
            gangs[each.job.group].append(each)
        else:
            yield [each]
    for members in gangs.values():
        members.sort(key=lambda each: (not each.job.is_master, each.job.age))
        yield from ([each] for each in members[members[0].job.gang_size :])
        if len({(each.job.queue, each.host.partition) for each in members}) == 1:
            yield members


class Piles:
    """All that anyone could preempt in this pass. Work that it has just bound has no status yet to evict."""

    def __init__(self, work: Work) -> None:
        self.of: dict[tuple[Queue, str], dict[Pile, list[Victim]]] = defaultdict(lambda: defaultdict(list))
        self._work = work
        self._gangs: dict[str | None, list[Victim]] = defaultdict(list)
        self._members: dict[str | None, list[Placed]] = defaultdict(list)
        active = [each for each in work.running.values() if each.job.status.phase.active]
        for each in active:
            if each.job.gang_size > 1:
                self._members[each.job.group].append(each)
        self._add(active)

    def _add(self, bound: Iterable[Placed]) -> None:
        for members in _together(each for each in bound if each not in self._work.leaving):
            if not any(each.job.protected for each in members):
                victim = Victim(members, self._work)
                insort(self.of[victim.home][victim.pile], victim, key=_RANK)
                if victim.first.gang_size > 1:
                    self._gangs[victim.first.group].append(victim)

    def remove(self, evicted: Sequence[Victim]) -> None:
        gangs = {each.first.group for each in evicted if each.first.gang_size > 1}
        for victim in {*evicted, *(each for gang in gangs for each in self._gangs.pop(gang))}:
            pile = self.of[victim.home][victim.pile]
            del pile[pile.index(victim, bisect_left(pile, victim.rank, key=_RANK))]
        self._add(each for gang in gangs for each in self._members[gang])


def may_preempt(work: Work, request: Request) -> bool:
    return (
        request.queue.spec.preemption.within_queue != "Never"
        or request.partition in work.lending
        or work.soon.share_of(request).is_owed(request.amounts)
    )


class Victims:
    """Shares are judged as they will be once the work that is already leaving has gone."""

    def __init__(self, work: Work, piles: Piles, request: Request, waiting_users: Collection[str]) -> None:
        self._work, self._piles, self._request = work, piles, request
        self._share = share = work.soon.share_of(request)
        # Our side must be under its guarantees from where two lineages part: at this depth, or lower.
        self._owed_from = len(share.lineage)
        while self._owed_from and share.lineage[self._owed_from - 1].is_owed(request.amounts):
            self._owed_from -= 1
        self._policy = "Never" if self._has_enough_under_way() else request.queue.spec.preemption.within_queue
        self._fair = fair = share.user_share(waiting_users)
        used, shared = share.by_user[request.user], request.amounts.keys() & fair.keys()
        self._user_is_owed = bool(shared) and all(used[r] + request.amounts[r] <= fair[r] for r in shared)

    def _has_enough_under_way(self) -> bool:
        queue, partition = self._request.queue, self._request.partition
        percent = queue.spec.preemption.within_queue_percent
        if percent is None:
            return False
        leaving = total(
            each.job.amounts
            for each, preemptor in self._work.leaving.items()
            if preemptor and each.job.queue is queue and each.host.partition == partition
        )
        return round(100 * dominant_share(leaving, self._share.guarantee), 6) >= percent

    def _parting(self, theirs: Share) -> int:
        """The depth at which its lineage parts from ours."""
        depth = 0
        for ours, other in zip(self._share.lineage, theirs.lineage, strict=False):
            if ours is not other:
                break
            depth += 1
        return depth

    def in_order(self, anywhere: bool) -> Iterator[Victim]:
        """YARN's order: borrowers; then the queues furthest over, outermost first; the lowest priority; the newest.

        Unless `anywhere`, only those on nodes that suit the request. Advance this only while no what-if is open.
        """
        shapes, group = {job.shape for job in self._request.jobs}, self._request.first.group
        tiers = defaultdict(list)
        ours, partition = self._request.queue, self._request.partition
        reaches_others = self._owed_from < len(self._share.lineage) or partition in self._work.lending
        for queue in [queue for queue, it in self._piles.of if it == partition] if reaches_others else [ours]:
            share = self._work.soon.share(queue, partition)
            depth = self._parting(share)
            for pile, victims in self._piles.of.get((queue, partition), {}).items():
                if victims and self._may_lose(share, pile, depth):
                    excess = [(-each.standing[0], -each.standing[1]) for each in share.lineage[depth:]]
                    tiers[not pile.is_borrowed, pile.is_master, depth, *excess].append(self._low_enough(victims))
        for tier in sorted(tiers):
            for victim in merge(*tiers[tier], key=_RANK):
                if (
                    self._is_outranked(victim)
                    and (anywhere or not all(each.host.unsuitable(it) for each in victim.members for it in shapes))
                    and not (group and victim.first.group == group)
                    and self._can_spare(victim, victim.amounts)
                ):
                    yield victim

    def _may_lose(self, share: Share, pile: Pile, depth: int) -> bool:
        if pile.is_borrowed:
            return True
        if share is self._share:
            return self._policy != "Never" and not pile.is_master
        if depth < self._owed_from or self._owed_from == len(self._share.lineage):
            return False
        least = dict.fromkeys(pile.resources, 1)
        return all(each.keeps_guarantee(least, least) for each in share.lineage[depth:])

    def _is_own(self, victim: Victim) -> bool:
        return victim.first.queue is self._request.queue and not victim.pile.is_borrowed

    def _low_enough(self, pile: list[Victim]) -> Iterable[Victim]:
        if not self._is_own(pile[0]) or self._user_is_owed:
            return pile
        return takewhile(lambda own: own.priority < self._request.priority, pile)

    def _loses_by_priority(self, own: Victim) -> bool:
        same_user = own.first.user == self._request.user
        return own.priority < self._request.priority and (same_user or self._policy == "PriorityFirst")

    def _is_outranked(self, victim: Victim) -> bool:
        if not self._is_own(victim) or self._loses_by_priority(victim):
            return True
        is_higher = self._policy == "PriorityFirst" and victim.priority > self._request.priority
        return self._user_is_owed and victim.first.user != self._request.user and not is_higher

    def _can_spare(self, victim: Victim, still_counted: Amounts) -> bool:
        """`still_counted` is its own amounts, unless it has been taken out of the cluster."""
        share = self._work.soon.share(*victim.home)
        if victim.pile.is_borrowed:
            return True
        if share is not self._share:
            theirs = share.lineage[self._parting(share) :]
            return all(each.keeps_guarantee(victim.amounts, still_counted) for each in theirs)
        used, fair = share.by_user[victim.first.user], self._fair
        keeps_share = any(used[r] - still_counted.get(r, 0) >= fair[r] for r in fair if r in victim.amounts)
        return (keeps_share or self._loses_by_priority(victim)) and not self._would_be_owed(victim, still_counted)

    def _would_be_owed(self, own: Victim, still_counted: Amounts) -> bool:
        """Swapping guaranteed work for work that is not would let two queues preempt each other for ever."""
        returning = total(each.job.amounts for each in own.members[: own.first.gang_size])
        if self._share.guarantee.keys() & returning.keys() & self._request.amounts.keys():  # like for like
            return False
        return self._share.is_owed({r: amount - still_counted.get(r, 0) for r, amount in returning.items()})

    def leave_shares(self, gone: Iterable[Victim]) -> bool:
        """Ask this while these victims are taken out of the cluster."""
        return all(self._can_spare(victim, {}) for victim in gone)
