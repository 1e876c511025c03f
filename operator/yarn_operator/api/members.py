"""The members that an application makes from its template: their names, and what its status has counted of them."""

import re
from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

from yarn_operator.api.application import YarnApplication
from yarn_operator.api.cluster import Identity
from yarn_operator.api.ended_attempt import EndedAttempt

MAX_EARLIER_ATTEMPTS = 10**9 - 1  # the most that a member's annotation can hold


class MemberName(NamedTuple):
    application: str
    number: int  # its index
    retry: int = 0

    def __str__(self) -> str:
        return f"{self.application}-{self.number}" + (f"-retry-{self.retry}" if self.retry else "")

    @classmethod
    def parse(cls, name: str) -> "MemberName | None":
        match = re.fullmatch("(.+?)-(0|[1-9][0-9]{0,4})(?:-retry-([1-9][0-9]{0,2}))?", name)
        return cls(match[1], int(match[2]), int(match[3] or 0)) if match else None


def as_ranges(indexes: Iterable[int]) -> str:
    runs = ([index for _, index in run] for _, run in groupby(enumerate(sorted(indexes)), lambda it: it[1] - it[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def from_ranges(text: str | None) -> set[int]:
    runs = (part.split("-") for part in (text or "").split(",") if part)
    return {index for run in runs for index in range(int(run[0]), int(run[-1]) + 1)}


def open_indexes(application: YarnApplication) -> set[int]:
    spec, status = application.spec, application.status
    indexes = range(spec.completions or spec.min_members) if spec.template else ()
    return set(indexes) - from_ranges(status.completed_indexes) - from_ranges(status.failed_indexes)


def uncounted(application: YarnApplication, attempts: Iterable[EndedAttempt], identity: Identity) -> list[EndedAttempt]:
    """Those of the application's members that its status has yet to count."""
    status, indexes, found = application.status, open_indexes(application), []
    is_restored = identity.is_newer_than(application)
    for each in attempts:
        # Only the name can tell whose an attempt was, where its node has no more than the container.
        is_own = each.application == application.uid or (each.application is None and is_restored)
        if is_own and (member := MemberName.parse(each.name)) and member.number in indexes:
            retries, used = ((it or {}).get(str(member.number), 0) for it in (status.retries, status.attempts))
            ends_this_try = member.retry == retries and each.phase.finished
            if ends_this_try or member.retry > retries or min(each.overall_attempt, MAX_EARLIER_ATTEMPTS) > used:
                found.append(each)
    return found
