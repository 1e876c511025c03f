"""Lists the endings that the cluster may lack in the node's status, until the operator has recorded them.

Normally those are of sweeps' members, which may be deleted before their application has counted them. After a restore
they are all that has ended here since the backup.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable
from itertools import islice

from yarn_operator.agent.context import NodeContext
from yarn_operator.agent.devices.ledger import Claim, Owner
from yarn_operator.agent.node.machine import boot_time
from yarn_operator.agent.runtimes.base import ExitCause, Workload, WorkloadState
from yarn_operator.api.allocation import DeviceAllocation, Phase
from yarn_operator.api.application import YarnApplication
from yarn_operator.api.ended_attempt import EndedAttempt
from yarn_operator.api.members import MemberName, uncounted
from yarn_operator.kube.client import ApiError
from yarn_operator.kube.unreadable import read_in_part

log = logging.getLogger(__name__)

MAX_LISTED = 500
CHECK_SECONDS = 2
Key = tuple[str, int]


def _ending_of(owner: Owner, workload: Workload, claim: Claim | None) -> EndedAttempt:
    cause, code, terms = workload.exit.cause, workload.exit.code, claim.terms if claim else None
    was_stopped = cause is ExitCause.STOPPED or (claim and claim.kill_time and cause is not ExitCause.FINISHED)
    if was_stopped or (cause is ExitCause.UNRECORDED and code != 0 and workload.started < boot_time()):
        phase, reason = Phase.PENDING, "Interrupted"
    elif code == 0 and cause is not ExitCause.INPUT_CUT:
        phase, reason = Phase.SUCCEEDED, "Completed"
    else:
        phase, reason = Phase.FAILED, "Error"
    return EndedAttempt(
        **owner.model_dump(exclude={"cluster"}),
        **(terms.model_dump(exclude={"resources", "grace_seconds"}) if terms else {}),
        phase=phase,
        reason=reason,
        exit_code=code,
        container=workload.id,
        start_time=workload.started.replace(microsecond=0),
        completion_time=workload.finished.replace(microsecond=0),
    )


def journal_unseen_ending(node: NodeContext, workload: Workload) -> bool:
    """For a workload that has ended with no allocation bound here. Returns whether the journal got its ending."""
    owner, claim = workload.owner, node.ledger.get(workload.owner.uid) if workload.owner else None
    if not owner or workload.state is not WorkloadState.ENDED or node.allocations.get(owner.uid):
        return False
    is_finished_member = claim and claim.terms and claim.terms.application and workload.exit.cause is ExitCause.FINISHED
    if not (is_finished_member or owner.cluster != node.cluster) or node.journal.has(owner.uid, owner.attempt):
        return False
    node.journal.add(_ending_of(owner, workload, claim))
    return True


class EndedAttempts:
    def __init__(self, node: NodeContext) -> None:
        self._node = node
        self._noted: set[str] = set()  # workloads, by id
        self._from_before: set[str] = set()  # the UIDs that may have ended before a restore
        self._unfinished: set[str] | None = None  # the allocations that were so when we first had to know

    def load(self) -> None:
        self._node.journal.load(self._node.cluster)
        self._from_before |= {uid for uid, _ in self._node.journal.unconfirmed}

    def listed(self) -> list[EndedAttempt]:
        """Call it together with `unknown_work`, so that a workload that ends moves from that list to this at once."""
        node = self._node
        for workload in node.runtimes.snapshot:
            owner, is_new = workload.owner, workload.state is WorkloadState.ENDED and workload.id not in self._noted
            if is_new and owner and not node.allocations.get(owner.uid):
                self._noted.add(workload.id)
                if journal_unseen_ending(node, workload) and owner.cluster != node.cluster:
                    self._from_before.add(owner.uid)
        self._noted &= {each.id for each in node.runtimes.snapshot}
        return list(islice(node.journal.unconfirmed.values(), MAX_LISTED))

    @property
    def all_are_listed(self) -> bool:
        return len(self._node.journal.unconfirmed) <= MAX_LISTED

    async def keep_confirming(self, on_change: Callable[[], None]) -> None:
        journal = self._node.journal
        while True:
            try:
                attempts = list(journal.unconfirmed.values())
                lacking = await self._lacked_by_applications(attempts)
                older = [it for it in attempts if it.key not in lacking and it.uid in self._from_before]
                lacking |= await self._lacked_by_allocations(older)
                if known := [each for each in attempts if each.key not in lacking]:
                    journal.confirm(known, self._node.cluster)
                    on_change()
            except ApiError as error:
                log.warning("Cannot check which endings the cluster has: %s", error)
            await asyncio.sleep(CHECK_SECONDS)

    async def _lacked_by_applications(self, attempts: list[EndedAttempt]) -> set[Key]:
        by_path = defaultdict(list)
        for each in attempts:
            if each.application != "" and (member := MemberName.parse(each.name)):
                by_path[YarnApplication.path(each.namespace, member.application)].append(each)
        lacking: set[Key] = set()
        for path, own in by_path.items():
            if (found := await self._node.api.find(path)) and (application := read_in_part(YarnApplication, found)):
                lacking |= {each.key for each in uncounted(application, own, self._node.identity)}
        return lacking

    async def _lacked_by_allocations(self, attempts: list[EndedAttempt]) -> set[Key]:
        """Only a restored cluster can have an unfinished allocation for an attempt that has ended."""
        node, lacking = self._node, set()
        if attempts and self._unfinished is None:
            pages = node.api.pages(DeviceAllocation.path(), "status.phase!=Succeeded,status.phase!=Failed")
            self._unfinished = {each["metadata"]["uid"] async for page in pages for each in page["items"]}
        for each in attempts:
            if each.uid in (self._unfinished or ()):
                found = await node.api.find(DeviceAllocation.path(each.namespace, each.name), each.uid)
                if found and (allocation := read_in_part(DeviceAllocation, found)) and each.is_news_to(allocation):
                    lacking.add(each.key)
        return lacking
