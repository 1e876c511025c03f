"""Adds what is used to the daily totals. A record is written only when use changes, or when its day ends."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, time, timedelta
from typing import NamedTuple

from yarn_operator.api.allocation import DeviceAllocation
from yarn_operator.api.node import NodeWorkload
from yarn_operator.api.quantity import CPU, MEMORY, to_amounts
from yarn_operator.api.usage import UsageEntry, UsageStatus, YarnUsage

NEVER = datetime.max.replace(tzinfo=UTC)
UNITS = {CPU: 1000, MEMORY: 2**30}
LOOK_BACK = timedelta(days=366)  # for the first record, as a wrong clock may date a start in any year
# A node can list any workloads. These limits keep what they add to a record well under etcd's limit on size.
MAX_ENTRIES, MAX_KEY_LENGTH = 1000, 500
Key = tuple[str, str, str, str]  # the user, the queue, the resource and the model


class Step(NamedTuple):
    day: str
    status: UsageStatus


class _Span(NamedTuple):
    key: Key
    amount: float
    start: datetime
    end: datetime


def _spans(allocations: Iterable[DeviceAllocation], since: datetime | None) -> Iterable[_Span]:
    for each in allocations:
        status = each.status
        if status.waits_for_lost_node:  # its host may be off
            continue
        if status.start_time and (since is None or (status.completion_time or NEVER) > since):
            for resource, amount in each.amounts.items():
                key = each.metadata.namespace, status.queue or "", resource, (status.pools or {}).get(resource, "")
                yield _Span(key, amount / UNITS.get(resource, 1), status.start_time, status.completion_time or NEVER)


def _orphan_spans(orphans: Iterable[NodeWorkload], entries: Iterable[UsageEntry]) -> Iterable[_Span]:
    keys = set(map(_key, entries))
    for each in orphans:
        for resource, amount in to_amounts(each.resources).items():
            key = each.namespace, each.queue, resource, each.pools.get(resource, "")
            if key in keys or (len(keys) < MAX_ENTRIES and len(json.dumps(key)) <= MAX_KEY_LENGTH):
                keys.add(key)
                yield _Span(key, amount / UNITS.get(resource, 1), each.start_time, NEVER)


def _held(spans: Iterable[_Span], moment: datetime) -> dict[Key, float]:
    held: dict[Key, float] = defaultdict(float)
    for span in spans:
        if span.start <= moment < span.end:
            held[span.key] += span.amount
    return {key: round(amount, 6) for key, amount in held.items()}


def _key(entry: UsageEntry) -> Key:
    return entry.user, entry.queue, entry.resource, entry.model


def end_of_day(moment: datetime) -> datetime:
    return datetime.combine(moment.astimezone(UTC).date() + timedelta(days=1), time(), UTC)


def _newest(records: Sequence[YarnUsage]) -> YarnUsage | None:
    return max(records, key=lambda each: (each.status.accounted_until is not None, each.name), default=None)


def accounted_until(records: Sequence[YarnUsage]) -> datetime | None:
    return newest.status.accounted_until if (newest := _newest(records)) else None


def is_long_behind(records: Sequence[YarnUsage], now: datetime) -> bool:
    last = newest.status if (newest := _newest(records)) else UsageStatus()
    return any(each.held for each in last.entries) and now - (last.accounted_until or now) > timedelta(minutes=2)


def next_step(
    records: Sequence[YarnUsage],
    allocations: Iterable[DeviceAllocation],
    now: datetime,
    orphans: Iterable[NodeWorkload] = (),
) -> Step | None:
    """The one write that brings the totals nearer to now. Each covers a part of one day.

    `orphans` are the workloads that still run though no allocation accounts for them.
    """
    last = _newest(records)
    since, entries = (last.status.accounted_until, last.status.entries) if last else (None, [])
    spans, was_held = list(_spans(allocations, since)), {_key(each): each.held for each in entries if each.held}
    # An orphan that started before the record counts from now. If the record holds it, it is among `gone` until now.
    # If not, its node was Lost, and that time is never counted.
    resumed = []
    for span in _orphan_spans(orphans, entries):
        if since and span.start > since:
            spans.append(span)
        else:
            resumed.append(span._replace(start=now))
    if since is None or not was_held:  # days on which nothing ran get no record
        if not (spans or resumed):
            return None
        first = min(span.start for span in (*spans, *resumed))
        since = max(since or now - LOOK_BACK, first)
    until, day = min(now, end_of_day(since)), since.astimezone(UTC).date().isoformat()
    if until < since:
        return None
    # What was deleted or requeued has left no times behind, so it counts until we noticed.
    still_seen, held = _held(spans, since), _held((*spans, *resumed), until)
    gone = {key: amount - still_seen.get(key, 0) for key, amount in was_held.items() if amount > still_seen.get(key, 0)}
    if until < now:
        held |= {key: held.get(key, 0) + amount for key, amount in gone.items()}
    elif held == was_held and not any(since < at <= until for span in spans for at in (span.start, span.end)):
        return None

    seconds: dict[Key, float] = defaultdict(float)
    seconds |= {_key(each): each.seconds for each in entries if last and last.name == day}
    for span in (*spans, *resumed, *(_Span(key, amount, since, until) for key, amount in gone.items())):
        seconds[span.key] += span.amount * max(0, (min(span.end, until) - max(span.start, since)).total_seconds())
    totals = [
        UsageEntry(
            user=key[0], queue=key[1], resource=key[2], model=key[3], seconds=round(spent, 3), held=held.get(key, 0)
        )
        for key, spent in sorted(seconds.items())
        if spent or held.get(key)
    ]
    return Step(day, UsageStatus(accounted_until=until, entries=totals))
