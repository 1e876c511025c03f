"""Words for why a request fits no node."""

from collections import Counter
from collections.abc import Iterable, Sequence

from yarn_operator.api.quantity import to_quantity
from yarn_operator.scheduling.cluster import Cluster, place
from yarn_operator.scheduling.decisions import Wait
from yarn_operator.scheduling.jobs import Job, Request
from yarn_operator.scheduling.reservations import Kept
from yarn_operator.scheduling.room import Misfit, Room

MAX_CAUSES = 5
MAX_NAMES = 8


def some(names: Iterable[str]) -> str:
    names = sorted(names)
    return ", ".join(names[:MAX_NAMES]) + (f" and {len(names) - MAX_NAMES} more" if len(names) > MAX_NAMES else "")


def reserved_for(reservations: Iterable[Kept]) -> dict[Room, str]:
    return {each.room: kept.request.name for kept in reservations if kept.keeps_nodes for each in kept.placements}


def misfit(room: Room, job: Job, partitions: Sequence[str], kept_for: dict[Room, str]) -> Misfit:
    if room.partition not in partitions and not room.closed:
        wanted = f"partition {job.spec.partition}" if job.spec.partition else "the default partition"
        return Misfit("is", "are", f"not in {wanted}")
    if isinstance(fit := room.fit(job), Misfit):
        return fit
    if room in kept_for:
        return Misfit("is", "are", f"reserved for {kept_for[room]}")
    return Misfit("has", "have", "room, but not for the whole gang or within its queue's limits")


def no_room(cluster: Cluster, request: Request, partitions: Sequence[str], reservations: Iterable[Kept]) -> Wait:
    """Call this with the room that is reserved for others left free."""
    rooms = cluster.rooms
    if not rooms:
        return Wait("NoNodes", "0/0 nodes fit: no agent has registered a node; start `yarn-operator agent` on one")
    summary = f"0/{len(rooms)} nodes fit"
    if unknown := cluster.unknown_among(request.amounts):
        return Wait("UnknownResource", f"{summary}: {unknown}")

    eligible = [room for room in rooms if room.partition in partitions]
    job = min(request.jobs, key=lambda job: sum(not isinstance(room.fit(job), Misfit) for room in eligible))
    kept_for = reserved_for(reservations)
    misfits = Counter(misfit(room, job, partitions, kept_for) for room in rooms)
    causes = sorted(misfits.items(), key=lambda cause: (-cause[1], cause[0].rest))
    parts = [cause.counted(count) for cause, count in causes[:MAX_CAUSES]]
    if others := sum(count for _, count in causes[MAX_CAUSES:]):
        parts.append(f"{others} for other reasons")
    if len(request.jobs) > 1:
        summary = f"its gang needs room for {len(request.jobs)} members at once"
    message = f"{summary}: {', '.join(parts)}"

    if never := _never(request, eligible):
        return Wait("NeverFits", f"{message}; it can never fit, {never}")
    return Wait("Unschedulable", message)


def _never(request: Request, rooms: Sequence[Room]) -> str | None:
    """Judged by the nodes' sizes. An attribute that is missing, or a node that is closed, may yet change."""
    for job in request.jobs:
        largest = {name: max((room.largest(name) for room in rooms), default=0) for name in job.amounts}
        if not all(largest.values()):
            return None
        for name, amount in job.amounts.items():
            if largest[name] < amount:
                return f"as no node has more than {to_quantity(name, largest[name])} {name} to give"
        if all(any(room.largest(name) < amount for name, amount in job.amounts.items()) for room in rooms):
            return "as no one node has all that it asks for"
    # Only for members of one shape does a failure to place them prove anything.
    is_even_gang = len(request.jobs) > 1 and len({job.shape for job in request.jobs}) == 1
    if is_even_gang and not any(room.closed for room in rooms) and not place(request.jobs, [r.emptied for r in rooms]):
        return "not even with every node empty"
    return None
