"""What one queue uses of one partition, its children included, and how that stands to its limits."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from yarn_operator.api.quantity import Amounts, is_device, to_quantity
from yarn_operator.scheduling.decisions import Wait
from yarn_operator.scheduling.jobs import Job, Request, total
from yarn_operator.scheduling.queues import Limits, Queue
from yarn_operator.scheduling.reservations import Honoured


# Here and in room.py, loops are spelt out: they run for every decision, and a generator costs three times as much.
def dominant_share(amounts: Mapping[str, float], whole: Mapping[str, float]) -> float:
    largest = 0.0
    for resource, size in whole.items():
        if size and (part := amounts.get(resource, 0) / size) > largest:
            largest = part
    return largest


def _excess(used: Amounts, amounts: Amounts, limits: Limits, reserved: Sequence[Amounts] = ()) -> list[str]:
    """The resources in which these amounts would pass the limits."""
    found = []
    for resource, most in limits.items():
        if resource in amounts:
            for each in reserved:
                most -= each.get(resource, 0)
            if used[resource] + amounts[resource] > most:
                found.append(resource)
    return found


class Share:
    def __init__(self, queue: Queue, partition: str, parent: "Share | None", whole: Amounts) -> None:
        self.queue, self.partition, self.parent, self._whole = queue, partition, parent, whole
        self.lineage: list[Share] = [*parent.lineage, self] if parent else [self]  # the root has no limits, so no share
        self.guarantee, self.maximum = queue.guarantee(partition), queue.maximum(partition)
        self.user_maximum = queue.user_maximum(partition)
        self.has_limits = bool(self.maximum or self.user_maximum) or queue.spec.master_share_percent is not None
        self._is_unlimited = not any(each.has_limits for each in self.lineage)
        self.limits_users = (
            queue.spec.user_limit.minimum_percent is not None or queue.spec.preemption.within_queue == "UserLimitFirst"
        )
        self.used: Amounts = defaultdict(int)
        # These two leave out its children's.
        self.by_user: dict[str, Amounts] = defaultdict(lambda: defaultdict(int))
        self._masters: Amounts = defaultdict(int)
        self._standing: tuple[float, float] | None = None

    def add(self, job: Job, sign: int) -> None:
        tallies = [self.by_user[job.user], self._masters] if job.is_master else [self.by_user[job.user]]
        for share in self.lineage:
            tallies.append(share.used)
            share._standing = None
        for resource, amount in job.amounts.items():
            for tally in tallies:
                tally[resource] += sign * amount

    @property
    def standing(self) -> tuple[float, float]:
        """Lower is further under its guarantee. Queues with none come last, by their share of the partition."""
        if self._standing is None:
            of_guarantee = dominant_share(self.used, self.guarantee) if self.guarantee else math.inf
            self._standing = of_guarantee, dominant_share(self.used, self._whole)
        return self._standing

    def would_overflow(self, amounts: Amounts) -> bool:
        return bool(_excess(self.used, amounts, self.maximum))

    def user_would_overflow(self, request: Request) -> bool:
        return bool(_excess(self.by_user[request.user], request.amounts, self.user_maximum))

    def is_owed(self, amounts: Amounts) -> bool:
        """Whether these amounts would be within its guarantee."""
        return not (self.guarantee.keys().isdisjoint(amounts) or _excess(self.used, amounts, self.guarantee))

    def keeps_guarantee(self, lost: Amounts, also_without: Amounts) -> bool:
        """Once it has lost work of these amounts, it must keep its dominant share and every guaranteed device."""
        kept = {r: self.used[r] - also_without.get(r, 0) >= due for r, due in self.guarantee.items() if r in lost}
        return not kept or (any(kept.values()) and all(kept[each] for each in kept if is_device(each)))

    def user_share(self, waiting_users: Iterable[str]) -> Limits:
        """One user's fair part, as in YARN: an equal one, but no less than minimumPercent. Empty: no such limit."""
        if not self.limits_users:
            return {}
        users = {user for user, amounts in self.by_user.items() if any(amounts.values())}.union(waiting_users)
        part = max((self.queue.spec.user_limit.minimum_percent or 0) / 100, 1 / max(1, len(users)))
        used = self.used
        counted = self.guarantee or [r for r in used if used[r] and is_device(r)] or [r for r in used if used[r]]
        return {each: round(part * max(self.guarantee.get(each, 0), used[each]), 6) for each in counted}

    def over_limit(self, request: Request, honoured: Honoured) -> Wait | None:
        """The limit that the request would break now. Its reason is NeverFits if it would do so alone."""
        if self._is_unlimited:
            return None
        queue, partition, amounts, checks = self.queue, self.partition, request.amounts, []
        for each in self.lineage:
            if each.maximum and (
                over := _excess(each.used, amounts, each.maximum, honoured.under(each.queue, partition))
            ):
                checks.append(("QueueMaximum", f"maximum of queue {each.queue.name}", each.maximum, over))
        if limits := self.user_maximum:
            over = _excess(self.by_user[request.user], amounts, limits, honoured.under(queue, partition, request.user))
            checks.append(("UserLimit", f"user limit of queue {queue.name}", limits, over))
        if (percent := queue.spec.master_share_percent) is not None and any(self._masters.values()):
            limits = {name: most * percent / 100 for name, most in queue.ceiling(partition).items()}
            over = _excess(self._masters, total(job.amounts for job in request.jobs if job.is_master), limits)
            checks.append(("MasterShare", f"master share of queue {queue.name}", limits, over))
        broken = [
            (why != "MasterShare" and amounts[r] > most[r], why, words, r, most[r])
            for why, words, most, over in checks
            for r in over
        ]
        if not broken:
            return None
        alone, reason, words, resource, most = max(broken)
        limit = f"the {words}, {to_quantity(resource, int(most))} {resource}"
        if alone:
            return Wait("NeverFits", f"it can never fit: it is over {limit}")
        return Wait(reason, f"it would go over {limit}")
