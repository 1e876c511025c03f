"""Starting a request in room that is free now, with due regard for what is reserved."""

from collections.abc import Callable
from datetime import datetime

from yarn_operator.scheduling.decisions import Bind
from yarn_operator.scheduling.jobs import Job, Request
from yarn_operator.scheduling.reservations import NO_RESERVATIONS, Honoured, Kept, Reservations
from yarn_operator.scheduling.room import Placed
from yarn_operator.scheduling.work import Work


def respects(request: Request, own: Kept | None, work: Work) -> Callable[[Kept], bool]:
    """Of two reservations the older comes first, so that two requests never wait for each other."""

    def is_owed(each: Request) -> bool:
        return work.now.share_of(each).is_owed(each.amounts)

    we_are_owed = is_owed(request)

    def test(kept: Kept) -> bool:
        if kept.gives_way_to(request, we_are_owed):
            return False
        return own is None or kept.seniority < own.seniority or own.gives_way_to(kept.request, is_owed(kept.request))

    return test


def start(
    request: Request, own: Kept | None, reserved: Reservations, work: Work, first_in_line: bool = False
) -> dict[Job, Bind]:
    """Empty if it cannot. Reserved room is used only where no other will do; any of it, if `first_in_line`."""
    for partition in work.partitions_for(request):
        backfill_until = None
        if not (placements := work.now.place(request, NO_RESERVATIONS, partition)):
            continue
        is_clear = not any(reserved.on.get(each.host.name) for each in placements)
        if not is_clear or work.now.share(request.queue, partition).over_limit(request, Honoured(reserved)):
            placements, backfill_until = _around_reservations(request, own, reserved, work, partition, first_in_line)
        if placements:
            work.start(placements)
            return {each.job: _bind(each, request.is_gang, backfill_until) for each in placements}
    return {}


def _around_reservations(
    request: Request, own: Kept | None, reserved: Reservations, work: Work, partition: str, first_in_line: bool
) -> tuple[list[Placed] | None, datetime | None]:
    """With the time until which that makes it backfill."""
    if work.now.share(request.queue, partition).over_limit(request, NO_RESERVATIONS):
        return None, None
    respected = respects(request, own, work)
    for honoured in Honoured(reserved), NO_RESERVATIONS if first_in_line else Honoured(reserved, respected):
        if placements := work.now.find(request, honoured, partition):
            return placements, None
    passed = {kept: by for kept in reserved if (by := kept.backfill_until(request, work.time)) and respected(kept)}
    if not passed:
        return None, None
    rest = Honoured(reserved, lambda kept: kept not in passed and respected(kept))
    return work.now.find(request, rest, partition), min(passed.values())


def _bind(placed: Placed, is_gang: bool, backfill_until: datetime | None) -> Bind:
    grant = placed.job.grant
    if backfill_until:
        grant = grant.but(backfill_until=backfill_until, max_deadline_seconds=placed.job.deadline)
    return Bind(placed.host.name, placed.pools, grant, awaiting_gang=is_gang)
