"""Whether preemption helps: victims are taken only where the request then fits, and only those that it needs."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, combinations, islice
from math import ceil

from yarn_operator.scheduling.cluster import Cluster
from yarn_operator.scheduling.jobs import Request
from yarn_operator.scheduling.reservations import Honoured
from yarn_operator.scheduling.room import Placed
from yarn_operator.scheduling.victims import Victim, Victims

EVERY_SET_UP_TO = 10
# How many victims a search looks at, unless no set of those will do. It halves with each search of a pass.
MOST_VICTIMS, FEWEST_VICTIMS = 1024, 32
NODES_COMPARED = 32
Harm = tuple[int, int, int]  # the masters, the jobs, and the place in order of the last victim
LEAST_HARM = (0, 1, 0)
Scope = tuple[Harm, Collection[str] | None, Sequence[Victim]]  # the least harm there; the nodes; victims to try


def _members(victims: Iterable[Victim]) -> list[Placed]:
    """Each once, though a gang's spare member is also part of the whole gang."""
    return list(dict.fromkeys([member for victim in victims for member in victim.members]))


@dataclass
class Preemption:
    victims: list[Victim]
    placements: list[Placed]

    @property
    def stopped(self) -> list[Placed]:
        return _members(self.victims)


class _Search:
    def __init__(self, soon: Cluster, request: Request, victims: Victims, honoured: Honoured) -> None:
        self._soon, self._request, self._victims, self._honoured = soon, request, victims, honoured
        self.is_limited = bool(soon.share_of(request).over_limit(request, honoured))  # then a victim anywhere may help

    def _in(
        self, nodes: Collection[str] | None, candidates: Sequence[Victim], without: Callable[[list[Placed]], None]
    ) -> Preemption | None:
        def leaves_shares(gone: Sequence[Victim]) -> bool:
            without(_members(gone))
            return self._victims.leave_shares(gone)

        def fitted(gone: Sequence[Victim]) -> Preemption | None:
            without(_members(gone))
            placements = self._soon.find(self._request, self._honoured, nodes=nodes)
            return Preemption(list(gone), placements) if placements else None

        def tried(gone: Sequence[Victim]) -> Preemption | None:
            return fitted(gone) if leaves_shares(gone) else None

        def in_order(order: Sequence[Victim]) -> Preemption | None:
            taken: list[Victim] = []
            for victim in order:
                if leaves_shares([*taken, victim]):
                    taken.append(victim)
                    if found := fitted(taken):
                        for spared in reversed(taken[:-1]):
                            found = tried([each for each in found.victims if each is not spared]) or found
                        return found
            return None

        with_all = fitted(candidates)
        if not with_all or len(candidates) == 1:
            return with_all
        # Taking a small victim first can use up the excess that a larger, sufficient one needed.
        leads = {frozenset(each.amounts.items()): each for each in reversed(candidates)}.values()
        orders = (
            [lead, *(each for each in candidates if each is not lead)] for lead in sorted(leads, key=candidates.index)
        )
        few = candidates[:EVERY_SET_UP_TO]
        sets = (each for size in range(2, len(few) + 1) for each in combinations(few, size))
        return next(filter(None, chain(map(in_order, orders), map(tried, sets))), None)

    def _least_harm(self, node: str, here: Sequence[Victim], places: dict[Victim, int]) -> Harm | None:
        """Going by amounts alone. None if all these victims would not be enough."""
        free, jobs, last = self._soon.rooms[node].free, 1, 0
        for resource, amount in self._request.amounts.items():
            if (lacking := amount - free.get(resource, 0)) <= 0:
                continue
            sizes = [
                (member.job.amounts.get(resource, 0), victim)
                for victim in here
                for member in victim.members
                if member.host.name == node
            ]
            freed = 0
            enough = next((victim for size, victim in sizes if (freed := freed + size) >= lacking), None)
            if enough is None:
                return None
            jobs, last = max(jobs, ceil(lacking / max(size for size, _ in sizes))), max(last, places[enough])
        return 0, jobs, last

    def _scopes(self, places: dict[Victim, int]) -> Iterator[Scope]:
        everyone = list(places)
        by_node: dict[str, list[Victim]] = defaultdict(list)
        for victim in everyone:
            for node in dict.fromkeys([member.host.name for member in victim.members]):
                by_node[node].append(victim)
        if len(self._request.jobs) > 1:
            yield LEAST_HARM, None, list(dict.fromkeys(chain(*sorted(by_node.values(), key=len))))
        else:
            for node, here in by_node.items():
                if least := self._least_harm(node, here, places):
                    yield least, [node], list(dict.fromkeys([*here, *everyone])) if self.is_limited else here
        if self.is_limited or len(self._request.jobs) > 1:
            yield LEAST_HARM, None, everyone

    def among(self, candidates: Sequence[Victim]) -> tuple[Harm, Preemption] | None:
        places = {victim: index for index, victim in enumerate(candidates)}
        best = None
        scopes = sorted(self._scopes(places), key=lambda scope: scope[0])
        with self._soon.what_if() as without:
            for compared, (least, nodes, order) in enumerate(scopes):
                if best and (best[0] <= least or compared >= NODES_COMPARED):
                    break
                if plan := self._in(nodes, order, without):
                    gone = plan.victims
                    harm = sum(each.is_master for each in gone), len(plan.stopped), max(places[each] for each in gone)
                    best = (harm, plan) if not best or harm < best[0] else best
        return best


def find_preemption(
    soon: Cluster, request: Request, victims: Victims, honoured: Honoured, earlier_searches: int
) -> Preemption | None:
    """The work that is already leaving may be enough by itself."""
    search = _Search(soon, request, victims, honoured)
    in_order = victims.in_order(anywhere=search.is_limited)
    candidates = list(islice(in_order, 1))
    if candidates and (placements := soon.find(request, honoured)):
        return Preemption([], placements)
    breadth = max(FEWEST_VICTIMS, MOST_VICTIMS >> earlier_searches)
    best = search.among(candidates) if candidates else None
    while not (best and (best[0] == LEAST_HARM or len(candidates) > 1)):
        if not (more := list(islice(in_order, max(breadth - 1, len(candidates))))):
            break
        candidates += more
        best = search.among(candidates)
    return best[1] if best else None
