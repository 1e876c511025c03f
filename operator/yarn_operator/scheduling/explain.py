"""Words for why a request fits no node."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from yarn_operator.api.quantity import to_quantity
from yarn_operator.scheduling.decisions import Wait
from yarn_operator.scheduling.jobs import Request
from yarn_operator.scheduling.reservations import NO_RESERVATIONS, Kept
from yarn_operator.scheduling.room import Room
from yarn_operator.scheduling.shapes import Misfit, Shape, has
from yarn_operator.scheduling.work import Work

MAX_CAUSES = 5
MAX_NAMES = 8
HAS_ROOM = has("room, but not for the whole gang or within its queue's limits")


def some(names: Iterable[str]) -> str:
    names = sorted(names)
    return ", ".join(names[:MAX_NAMES]) + (f" and {len(names) - MAX_NAMES} more" if len(names) > MAX_NAMES else "")


class _Survey(NamedTuple):
    misfits: Counter[Misfit]
    fitting: list[Room]


class Explainer:
    """Use it while no room changes, as it goes through the nodes once for each shape."""

    def __init__(self, work: Work, reservations: Iterable[Kept]) -> None:
        self._work = work
        self._kept_for: dict[str, list[Request]] = {}
        for kept in sorted(reservations, key=lambda kept: kept.seniority):
            for each in kept.placements if kept.keeps_nodes else ():
                self._kept_for.setdefault(each.host.name, []).append(kept.request)
        self._holders = {request for requests in self._kept_for.values() for request in requests}
        self._surveys: dict[object, _Survey] = {}
        self._sizes: dict[object, set[frozenset[tuple[str, int]]]] = {}
        self._waits: dict[object, Wait] = {}

    def misfit(self, room: Room, shape: Shape, request: Request) -> Misfit:
        found = _elsewhere(room, self._work.partitions_for(request)) or room.fit_devices(shape)
        return found if isinstance(found, Misfit) else room.misfit_of_rest(shape) or self._though_it_fits(room, request)

    def _though_it_fits(self, room: Room, request: Request) -> Misfit:
        other = next((each for each in self._kept_for.get(room.host.name, ()) if each is not request), None)
        return Misfit("is", "are", f"reserved for {other.first.name}") if other else HAS_ROOM

    def _survey(self, shape: Shape, partitions: tuple[str, ...]) -> _Survey:
        """In two steps, as most nodes fail at the first, which many shapes share."""
        if (shape.up_to_devices, partitions) not in self._surveys:
            rooms = self._work.now.rooms.values()
            found = {room: _elsewhere(room, partitions) or room.fit_devices(shape) for room in rooms}
            self._surveys[shape.up_to_devices, partitions] = _sorted_out(found)
        if (shape, partitions) not in self._surveys:
            earlier, rooms_left = self._surveys[shape.up_to_devices, partitions]
            later, fitting = _sorted_out({room: room.misfit_of_rest(shape) for room in rooms_left})
            self._surveys[shape, partitions] = _Survey(earlier + later, fitting)
        return self._surveys[shape, partitions]

    def no_room(self, request: Request) -> Wait:
        partitions = tuple(self._work.partitions_for(request))
        key = partitions, request in self._holders and request, *[job.shape for job in request.jobs]
        if key not in self._waits:
            self._waits[key] = self._no_room(request, partitions)
        return self._waits[key]

    def _no_room(self, request: Request, partitions: tuple[str, ...]) -> Wait:
        if not self._work.hosts:
            return Wait("NoNodes", "0/0 nodes fit: no agent has registered a node; start `yarn-operator agent` on one")
        summary = f"0/{len(self._work.hosts)} nodes fit"
        if unknown := self._work.unknown_among(request.amounts):
            return Wait("UnknownResource", f"{summary}: {unknown}")

        surveys = (self._survey(job.shape, partitions) for job in request.jobs)
        misfits, fitting = min(surveys, key=lambda survey: len(survey.fitting))
        reserved = [self._though_it_fits(room, request) for room in fitting if room.host.name in self._kept_for]
        misfits = misfits + Counter(reserved) + Counter({HAS_ROOM: len(fitting) - len(reserved)})
        causes = sorted(misfits.items(), key=lambda cause: (-cause[1], cause[0].rest))
        parts = [cause.counted(count) for cause, count in causes[:MAX_CAUSES]]
        if others := sum(count for _, count in causes[MAX_CAUSES:]):
            parts.append(f"{others} for other reasons")
        if len(request.jobs) > 1:
            summary = f"its gang needs room for {len(request.jobs)} members at once"
        message = f"{summary}: {', '.join(parts)}"

        if never := self._never(request, partitions):
            return Wait("NeverFits", f"{message}; it can never fit, {never}")
        return Wait("Unschedulable", message)

    def _never(self, request: Request, partitions: tuple[str, ...]) -> str | None:
        """Judged by the nodes' sizes. An attribute that is missing, or a node that is closed, may yet change."""
        hosts = (host for host in self._work.hosts.values() if host.partition in partitions)
        if partitions not in self._sizes:
            self._sizes[partitions] = {frozenset((r, host.largest(r)) for r in host.resources) for host in hosts}
        sizes = [dict(each) for each in self._sizes[partitions]]
        for shape in dict.fromkeys(job.shape for job in request.jobs):
            largest = {name: max((size.get(name, 0) for size in sizes), default=0) for name in shape.amounts}
            if not all(largest.values()):
                return None
            for name, amount in shape.amounts.items():
                if largest[name] < amount:
                    return f"as no node has more than {to_quantity(name, largest[name])} {name} to give"
            if all(any(size.get(name, 0) < amount for name, amount in shape.amounts.items()) for size in sizes):
                return "as no one node has all that it asks for"
        # Only for members of one shape does a failure to place them prove anything.
        if len(request.jobs) > 1 and request.is_even:
            is_open = not any(host.closed for host in self._work.hosts.values() if host.partition in partitions)
            if is_open and not any(self._work.empty.place(request, NO_RESERVATIONS, each) for each in partitions):
                return "not even with every node empty"
        return None


def _elsewhere(room: Room, partitions: Sequence[str]) -> Misfit | None:
    if room.host.partition in partitions or room.host.closed:
        return None
    return Misfit("is", "are", f"not in partition {partitions[0]}" if partitions[0] else "not in the default partition")


def _sorted_out(found: Mapping[Room, object]) -> _Survey:
    misfits = Counter(each for each in found.values() if isinstance(each, Misfit))
    return _Survey(misfits, [room for room, each in found.items() if not isinstance(each, Misfit)])
