"""Who may lose for one request, and who goes first.

YARN works out every queue's and application's ideal share, and takes the excess. We take one request at a time, from
whoever is furthest over their share, and stop at that share. Both tend to the same end; ours can ask whether it helps.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from yarn_operator.scheduling.cluster import Cluster, Placed
from yarn_operator.scheduling.jobs import Request, total
from yarn_operator.scheduling.queues import Queue, dominant_share


@dataclass(eq=False)
class Victim:
    """One job or, as they are requeued together, a whole gang."""

    members: list[Placed]
    must_keep_guarantee: list[Queue]
    must_keep_user_share: bool = False

    def __post_init__(self) -> None:
        self.first = self.members[0].job
        self.amounts = total(each.job for each in self.members)
        self.priority = max(each.job.priority for each in self.members)
        self.is_master = any(each.job.spec.master for each in self.members)


def _parting(ours: Queue, theirs: Queue) -> int:
    """The depth at which two queues' lineages part."""
    return sum(a is b for a, b in zip(ours.lineage, theirs.lineage, strict=False))


def _together(running: Iterable[Placed]) -> Iterator[list[Placed]]:
    """What can be stopped as one. A gang goes whole, but a member beyond its minMembers can also go alone."""
    gangs: dict[str | None, list[Placed]] = defaultdict(list)
    for each in running:
        if each.job.gang_size > 1:
            gangs[each.job.group].append(each)
        else:
            yield [each]
    for members in gangs.values():
        members.sort(key=lambda each: (not each.job.spec.master, each.job.age))
        yield from ([each] for each in members[members[0].job.gang_size :])
        if len({each.job.queue for each in members}) == 1:
            yield members


class Victims:
    """Make this while the work that is already leaving is taken out of the cluster."""

    def __init__(self, cluster: Cluster, request: Request, waiting_users: Collection[str]) -> None:
        self._cluster = cluster
        self._request = request
        self._partition = partition = request.partition
        queue = request.queue
        self._owed = {each for each in queue.lineage if each.is_owed(partition, request.amounts)}
        self._policy = "Never" if self._has_enough_under_way() else queue.spec.preemption.within_queue
        self._user_share = queue.user_share(partition, waiting_users)
        used, shared = queue.use[partition].by_user[request.user], request.amounts.keys() & self._user_share.keys()
        self._user_is_owed = bool(shared) and all(used[r] + request.amounts[r] <= self._user_share[r] for r in shared)

        self.in_order: list[Victim] = []
        if queue in self._owed or self._policy != "Never" or partition in cluster.lending:
            # Work that was bound in this very pass has no status yet to evict.
            staying = (each for each in cluster.running if each not in cluster.leaving and each.job.status.phase.active)
            found = (self._consider(members) for members in _together(staying))
            self.in_order = sorted((each for each in found if each and self._can_spare(each)), key=self._rank)

    def _has_enough_under_way(self) -> bool:
        queue = self._request.queue
        percent = queue.spec.preemption.within_queue_percent
        if percent is None:
            return False
        leaving = total(
            each.job
            for each, preemptor in self._cluster.leaving.items()
            if preemptor and each.job.queue is queue and each.room.partition == self._partition
        )
        return round(100 * dominant_share(leaving, queue.guarantee(self._partition)), 6) >= percent

    def _consider(self, members: list[Placed]) -> Victim | None:
        request, first = self._request, members[0]
        if any(each.job.protected or each.room.partition != self._partition for each in members):
            return None
        if first.job.group and first.job.group == request.jobs[0].group:
            return None
        if self._cluster.is_borrowed(first):
            return Victim(members, [])
        if first.job.queue is request.queue:
            return self._consider_own(Victim(members, []))
        # From where the two lineages part, our side must be under its guarantees, and theirs must stay over.
        depth = _parting(request.queue, first.job.queue)
        owed = request.queue in self._owed and self._owed.issuperset(request.queue.lineage[depth:])
        return Victim(members, first.job.queue.lineage[depth:]) if owed else None

    def _consider_own(self, victim: Victim) -> Victim | None:
        request = self._request
        if self._policy == "Never" or victim.is_master:
            return None
        same_user, by_priority = victim.first.user == request.user, self._policy == "PriorityFirst"
        if victim.priority < request.priority and (same_user or by_priority):
            return victim
        if same_user or not self._user_is_owed or (by_priority and victim.priority > request.priority):
            return None
        victim.must_keep_user_share = True
        return victim

    def _can_spare(self, victim: Victim) -> bool:
        with self._cluster.without(victim.members):
            return self.leaves_shares([victim])

    def leaves_shares(self, gone: Sequence[Victim]) -> bool:
        """Ask this while these victims are taken out of the cluster."""
        partition, share = self._partition, self._user_share
        for victim in gone:
            if not all(queue.keeps_guarantee(partition, victim.amounts) for queue in victim.must_keep_guarantee):
                return False
            used = victim.first.queue.use[partition].by_user[victim.first.user]
            if victim.must_keep_user_share and not any(used[r] >= share[r] for r in share if r in victim.amounts):
                return False
        return not any(self._would_be_owed(each) for each in gone if each.first.queue is self._request.queue)

    def _would_be_owed(self, own: Victim) -> bool:
        """Swapping guaranteed work for work that is not would let two queues preempt each other for ever."""
        queue = self._request.queue
        returning = total(each.job for each in own.members[: own.first.gang_size])
        like_for_like = queue.guarantee(self._partition).keys() & returning.keys() & self._request.amounts.keys()
        if like_for_like or self._cluster.is_borrowed(own.members[0]):
            return False
        return queue.is_owed(self._partition, returning)

    def _rank(self, victim: Victim) -> tuple[object, ...]:
        """YARN's order: borrowers; then the queues furthest over, outermost first; the lowest priority; the newest."""
        job = victim.first
        depth = _parting(self._request.queue, job.queue)
        excess = [[-part for part in queue.standing(self._partition)] for queue in job.queue.lineage[depth:]]
        created = (job.application or job.allocation).metadata.creation_timestamp
        started = job.status.start_time or self._cluster.now
        newest = (-created.timestamp(), -started.timestamp(), -job.arrival)
        return (
            not self._cluster.is_borrowed(victim.members[0]),
            victim.is_master,
            depth,
            excess,
            victim.priority,
            newest,
        )
