"""An application with a template makes its own members, as an indexed Job does.

Members follow from the stored status and from what the nodes report, so a crash neither loses nor doubles one.
"""

import json
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

from yarn_operator.api.allocation import EARLIER_ATTEMPTS, DeviceAllocation, Phase
from yarn_operator.api.application import INDEX_LABEL, MAX_PARALLELISM, RETRY_LABEL, ApplicationStatus, YarnApplication
from yarn_operator.api.base import Json, condition
from yarn_operator.api.members import MAX_EARLIER_ATTEMPTS, MemberName, as_ranges, from_ranges
from yarn_operator.scheduling.decisions import Wait

MAX_BYTES_IN_ALL = 64 * 2**20


@dataclass(frozen=True)
class FormerMember:
    """A member whose allocation was deleted, or is not in the backup."""

    name: MemberName
    phase: Phase  # Pending: it ended with no result
    overall_attempt: int


@dataclass
class Members:
    """All that is known of one application's members."""

    present: list[DeviceAllocation] = field(default_factory=list)
    former: list[FormerMember] = field(default_factory=list)
    copies: dict[int, Wait] = field(default_factory=dict)  # the indexes that may still run on some node
    restoring: Wait | None = None  # some node has yet to say what it ran
    are_behind: bool = False  # a node has said more of a gang's member than its status shows yet


def _attempts_used(member: DeviceAllocation) -> int:
    """The member's highest YARN_ATTEMPT that may have run."""
    status = member.status
    return member.overall_attempt - (status.phase is Phase.PENDING or bool(status.awaiting_gang))


class Sweep:
    def __init__(self, application: YarnApplication, members: Members) -> None:
        self._application = application
        self._spec, stored = application.spec, application.status
        self._members = members
        self._is_gang = self._spec.min_members > 1
        self._indexes = range(self._spec.completions or self._spec.min_members)
        self._succeeded, self._failed = from_ranges(stored.completed_indexes), from_ranges(stored.failed_indexes)
        self._open = set(self._indexes) - self._succeeded - self._failed
        former = [each for each in members.former if each.name.number in self._open]
        self._retries = Counter({int(index): count for index, count in (stored.retries or {}).items()})
        for each in former:
            self._retries[each.name.number] = max(self._retries[each.name.number], each.name.retry)
        self._retries = self._shared_by_a_gang(self._retries)
        # Each retry has used an attempt, also where the stored status has no `attempts`.
        attempts = self._retries | Counter({int(index): count for index, count in (stored.attempts or {}).items()})

        # The try that each open index is at: its phase, and its allocation if it has one.
        self._phases: dict[int, Phase] = {}
        self._current: dict[int, DeviceAllocation] = {}
        for each in former:
            index = each.name.number
            attempts[index] = max(attempts[index], each.overall_attempt)
            if each.phase is not Phase.PENDING and each.name.retry == self._retries[index]:
                self._phases[index] = each.phase
        for member in members.present:
            with suppress(KeyError, ValueError):
                index = int(member.metadata.labels[INDEX_LABEL])
                attempts[index] = max(attempts[index], _attempts_used(member))
                if index in self._open and index not in self._phases and member.name == self._name(index):
                    self._current[index], self._phases[index] = member, member.status.phase
        self._attempts = self._shared_by_a_gang(Counter({i: min(n, MAX_EARLIER_ATTEMPTS) for i, n in attempts.items()}))

        self.uncounted = {member.uid for member in self._current.values()}
        # The rest of a gang that has failed, or a member whose index has been run by another.
        self.superseded = [
            each
            for each in members.present
            if not each.status.phase.finished and each.uid not in self.uncounted and INDEX_LABEL in each.metadata.labels
        ]
        self._missing = sorted(self._open - self._phases.keys())
        self._is_in_doubt = bool(members.restoring or members.are_behind)
        self._gang_failed = self._is_gang and not self._is_in_doubt and self._cannot_finish_together()
        self._is_too_large = len(json.dumps(self._member(0))) * len(self._indexes) > MAX_BYTES_IN_ALL

    def _shared_by_a_gang(self, counts: Counter[int]) -> Counter[int]:
        return +Counter(dict.fromkeys(self._indexes, max(counts.values(), default=0))) if self._is_gang else +counts

    def _cannot_finish_together(self) -> bool:
        statuses, phases = [each.status for each in self._current.values()], set(self._phases.values())
        one_is_over = self._succeeded or Phase.SUCCEEDED in phases
        one_was_deleted = self._missing and (one_is_over or any(each.rendezvous for each in statuses))
        one_is_requeued = any(it.attempt > 1 and (it.phase is Phase.PENDING or it.awaiting_gang) for it in statuses)
        return bool(Phase.FAILED in phases or one_was_deleted or (one_is_over and one_is_requeued))

    def _name(self, index: int) -> str:
        return str(MemberName(self._application.name, index, self._retries[index]))

    def _copy_in_the_way(self, index: int) -> Wait | None:
        copies = self._members.copies
        return next(iter(copies.values()), None) if self._is_gang else copies.get(index)

    def _member(self, index: int) -> Json:
        application, template = self._application, self._spec.template
        spec = template.spec.model_dump(mode="json", exclude_defaults=True) if template else {}
        spec["container"].setdefault("env", []).append({"name": "JOB_COMPLETION_INDEX", "value": str(index)})
        return DeviceAllocation.manifest(
            self._name(index),
            namespace=application.metadata.namespace,
            labels={INDEX_LABEL: str(index), RETRY_LABEL: str(self._retries.get(index, 0))},
            annotations={EARLIER_ATTEMPTS: str(earlier)} if (earlier := self._attempts[index]) else {},
            ownerReferences=[application.as_owner],
        ) | {"spec": spec | {"application": application.name}}

    def to_create(self, names_in_use: set[str], most: int) -> list[Json]:
        is_held_up = self._is_too_large or self._gang_failed or self.superseded or self._is_in_doubt
        if is_held_up or self._application.metadata.deletion_timestamp:
            return []
        limit = MAX_PARALLELISM if self._spec.parallelism is None else self._spec.parallelism
        on_lost_nodes = sum(each.status.waits_for_lost_node for each in self._current.values())
        room = limit + on_lost_nodes - sum(not phase.finished for phase in self._phases.values()) if limit else 0
        indexes = [it for it in self._missing if self._name(it) not in names_in_use and not self._copy_in_the_way(it)]
        return [self._member(index) for index in indexes[: max(0, min(room, most))]]

    def report(self, status: ApplicationStatus, names_in_use: set[str]) -> ApplicationStatus:
        succeeded, failed, retries = set(self._succeeded), set(self._failed), dict(self._retries)
        succeeded |= {index for index, phase in self._phases.items() if phase is Phase.SUCCEEDED}
        lost = {index for index, phase in self._phases.items() if phase is Phase.FAILED and not self._is_gang}
        for index in self._indexes if self._gang_failed else lost:
            if retries.get(index, 0) < self._spec.backoff_limit_per_index:
                retries[index] = retries.get(index, 0) + 1
                succeeded.discard(index)
            elif index not in succeeded:
                failed.add(index)
        ended, total = succeeded | failed, len(self._indexes)
        finished = len(ended) >= total
        reason = "Running" if not finished else "IndexesFailed" if failed else "Completed"
        message = f"of {total}, {len(succeeded)} succeeded and {len(failed)} failed"
        old, conditions = self._application.status.conditions, status.conditions
        if clash := next((name for name in map(self._name, self._missing) if name in names_in_use), None):
            conditions = [
                condition(
                    old, "Scheduled", bool(status.used), "NameTaken", f"another allocation is named {clash}: delete it"
                )
            ]
        elif self._is_too_large:
            advice = f"its members would take over {MAX_BYTES_IN_ALL >> 20} MiB: shrink the template, or completions"
            conditions = [condition(old, "Scheduled", False, "TooLarge", advice)]
        elif finished:
            conditions = [condition(old, "Scheduled", False, reason, message)]
        elif wait := self._members.restoring or next(iter(self._members.copies.values()), None):
            conditions = [condition(old, "Scheduled", bool(status.used), wait.reason, wait.message)]
        facts = {"Complete": finished and not failed, "Failed": finished and bool(failed), "Finished": finished}
        may_run_again = set(self._indexes) if self._is_gang and not finished else self._open - ended
        return status.but(
            succeeded=len(succeeded),
            failed=len(failed),
            completed_indexes=as_ranges(succeeded) or None,
            failed_indexes=as_ranges(failed) or None,
            retries={str(index): count for index, count in retries.items() if self._is_gang or index not in ended}
            or None,
            attempts={str(index): n for index, n in self._attempts.items() if n and index in may_run_again} or None,
            conditions=conditions + [condition(old, kind, holds, reason, message) for kind, holds in facts.items()],
        )
