"""Whose turn it is. Each bind changes the shares, so the next turn is worked out only when it is asked for."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from heapq import heappop, heappush, heapreplace
from math import inf
from operator import attrgetter

from yarn_operator.scheduling.jobs import Request
from yarn_operator.scheduling.shares import Share

Entry = tuple[float, float, float, str, Share]  # its standing, the age of its oldest, and its name
RANK = attrgetter("rank")


class Line:
    """The requests of one queue, which come by rank, in the order of its user limit. No more are read than must be."""

    def __init__(self, share: Share, by_rank: Iterable[Request]) -> None:
        self.share, self.is_open = share, False
        self.oldest: float | None = -inf  # until it is opened; None once it is empty
        self._unread = iter(by_rank)
        self._by_user: dict[str, deque[Request]] = defaultdict(deque)

    def read_on(self) -> None:
        lines, self.is_open = self._by_user, True
        if self.share.limits_users:
            for request in self._unread:
                lines[request.user].append(request)
        elif first := next(self._unread, None):
            lines[first.user].append(first)
        self.oldest = min([line[0].age for line in lines.values()]) if lines else None

    def take(self) -> Request:
        lines = self._by_user
        user = self._next_user(lines) if len(lines) > 1 else next(iter(lines))
        request = lines[user].popleft()
        if not lines[user]:
            del lines[user]
        self.read_on()
        return request

    def _next_user(self, lines: dict[str, deque[Request]]) -> str:
        fair = self.share.user_share(lines)
        by_priority = self.share.queue.spec.preemption.within_queue == "PriorityFirst"

        def rank(user: str) -> tuple[object, ...]:
            first, used = lines[user][0], self.share.by_user[user]
            at_limit = any(used[each] >= fair[each] > 0 for each in fair if each in first.amounts)
            return (-first.priority, at_limit, first.age) if by_priority else (at_limit, -first.priority, first.age)

        return min(lines, key=rank)


def in_turn(lines: Iterable[Line]) -> Iterator[Request]:
    """From the root down, the queue furthest under its guarantee; of equals, the one whose next request is older."""
    leaves = {line.share: line for line in lines}
    # For each parent, a heap of those of its children below which something waits.
    heaps: dict[Share | None, list[Entry]] = defaultdict(list)

    def entry(share: Share) -> Entry | None:
        oldest = leaves[share].oldest if share in leaves else heaps[share][0][2] if heaps[share] else None
        return None if oldest is None else (*share.standing, oldest, share.queue.name, share)

    everyone = {share for leaf in leaves for share in leaf.lineage}
    for share in sorted(everyone, key=lambda share: -len(share.lineage)):
        if first := entry(share):
            heappush(heaps[share.parent], first)
    while heaps[None]:
        share = heaps[None][0][-1]
        while share not in leaves:
            share = heaps[share][0][-1]
        if (line := leaves[share]).is_open:
            yield line.take()
        else:
            line.read_on()  # and its turn is worked out again, now that its age is known
        for each in reversed(share.lineage):  # a turn changes no other queue's use
            if again := entry(each):
                heapreplace(heaps[each.parent], again)
            else:
                heappop(heaps[each.parent])
