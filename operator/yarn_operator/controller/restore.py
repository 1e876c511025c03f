"""After a restore, the cluster is behind its nodes. Restored work waits until each node has said what it ran.

An agent requeues the restored allocations that it no longer has. Each Pending one is then matched by its UID: it gets
the ending that a node reports, or is bound to the node that runs it. sweeps.py matches members by their names.
At any time, a job waits while a node still runs another of its name, as both would write one checkpoint.
"""

from collections import defaultdict

from yarn_operator.api.allocation import AllocationSpec, AllocationStatus, DeviceAllocation, Phase, PreviousRun
from yarn_operator.api.base import Resource
from yarn_operator.api.ended_attempt import EndedAttempt
from yarn_operator.api.node import STOP_UNKNOWN, NodeWorkload, UnknownWork, YarnNode
from yarn_operator.api.queue import DEFAULT_QUEUE
from yarn_operator.controller.lost_nodes import LostNodes, if_it_is_off
from yarn_operator.controller.picture import Picture, Plan
from yarn_operator.scheduling.decisions import Wait
from yarn_operator.scheduling.explain import some

RESTORING = "Restoring"


def copy_running(name: str, node: str) -> Wait:
    """For unknown work that has the name, NAMESPACE/NAME, of a job that would start."""
    command = f"kubectl annotate yarnnode {node} {STOP_UNKNOWN}={name}"
    return Wait("CopyRunning", f"{name} still runs on {node} from before a restore; an admin can stop it: {command}")


def _ended(status: AllocationStatus, node: str, ended: EndedAttempt) -> AllocationStatus:
    if not ended.phase.finished:  # so that YARN_ATTEMPT tells it to look for a checkpoint
        ran = PreviousRun(attempt=ended.attempt, node_name=node)
        return status.but(attempt=ended.attempt + 1, previous_run=ran)
    code = "" if ended.exit_code is None else f" with code {ended.exit_code}"
    return status.moved(
        ended.phase,
        ended.reason,
        f"it ended{code} on {node}, which the restored cluster had not recorded",
        node_name=node,
        attempt=ended.attempt,
        queue=ended.queue or status.queue,
        pools=ended.pools,
        reservation=None,
        container_id=ended.container,
        exit_code=ended.exit_code,
        start_time=ended.start_time,
        completion_time=ended.completion_time,
    )


def _adopted(status: AllocationStatus, node: YarnNode, work: UnknownWork) -> AllocationStatus:
    return status.moved(
        Phase.SCHEDULED,
        "Adopted",
        f"bound to {node.name}, which started it before the restore",
        node_name=node.name,
        attempt=work.attempt,
        queue=work.queue or status.queue or DEFAULT_QUEUE,
        pools={each.resource: each.pool for each in node.status.devices if each.id in work.devices},
        reservation=None,
        starting=True,
    )


class Restore:
    def __init__(self, picture: Picture, lost: LostNodes) -> None:
        self._identity, self._lost = picture.identity, lost
        self._unheard = [each.name for each in picture.nodes if each.awaits_report(picture.identity)]
        self._running: dict[str, list[tuple[YarnNode, UnknownWork]]] = defaultdict(list)  # by NAMESPACE/NAME
        self._deleted: dict[str, list[tuple[str, NodeWorkload]]] = defaultdict(list)  # likewise
        self._ended: dict[str, list[tuple[str, EndedAttempt]]] = defaultdict(list)  # by UID
        uids = {each.uid for each in picture.allocations}
        for node in picture.nodes:
            for work in node.status.unknown_work:
                self._running[work.name].append((node, work))
            for each in (each for each in node.status.workloads if each.uid not in uids):
                self._deleted[f"{each.namespace}/{each.name}"].append((node.name, each))
            for ended in node.status.ended_attempts:
                self._ended[ended.uid].append((node.name, ended))

    @property
    def is_under_way(self) -> bool:
        return bool(self._unheard)

    @property
    def names_in_doubt(self) -> set[str]:
        """As NAMESPACE/NAME. A job of such a name may have a copy or a result on some node."""
        ended = (each for found in self._ended.values() for _, each in found)
        return {*self._running, *self._deleted, *(f"{each.namespace}/{each.name}" for each in ended)}

    @property
    def expects_reports(self) -> bool:
        """Until they come, jobs that ended long ago may still show as running."""
        return any(each not in self._lost for each in self._unheard)

    def wait_for_nodes(self, resource: Resource, spec: AllocationSpec, queue: str | None) -> Wait | None:
        if not (self._unheard and self._identity.is_newer_than(resource)):
            return None
        if not (nodes := [each for each in self._unheard if not self._lost.may_run_again(each, spec, queue)]):
            return None
        message = f"the cluster was restored, and {some(nodes)} must first say what has run since the backup"
        return Wait(RESTORING, f"{message}. That needs Docker, and an agent of this release. {if_it_is_off(nodes[0])}")

    def _news_of(self, allocation: DeviceAllocation) -> list[tuple[str, EndedAttempt]]:
        found = self._ended.get(allocation.uid, ()) if self._identity.is_newer_than(allocation) else ()
        return [each for each in found if each[1].is_news_to(allocation)]

    def _running_as(self, allocation: DeviceAllocation) -> list[tuple[YarnNode, UnknownWork]]:
        found = self._running.get(f"{allocation.metadata.namespace}/{allocation.name}", ())
        return [
            (node, it) for node, it in found if it.uid == allocation.uid and it.attempt >= allocation.status.attempt
        ]

    def is_behind(self, allocation: DeviceAllocation) -> bool:
        """Whether a node knows more of it than its status says."""
        return bool(self._news_of(allocation) or self._running_as(allocation))

    def _wait_for_copy(self, allocation: DeviceAllocation, name: str) -> Wait | None:
        for node, work in self._running.get(name, ()):
            if not self._lost.may_run_again(node.name, allocation.spec, work.queue):
                return copy_running(name, node.name)
        for node_name, workload in self._deleted.get(name, ()):
            if not self._lost.may_run_again(node_name, allocation.spec, workload.queue):
                return self._lost.wait_for_deleted(allocation.name, node_name, "its spec")
        return None

    def takes_over(self, allocation: DeviceAllocation, plan: Plan) -> bool:
        """Whether this Pending allocation is not for the scheduler. If so, the plan gets what becomes of it."""
        name, status = f"{allocation.metadata.namespace}/{allocation.name}", allocation.status
        if name not in self._running and name not in self._deleted and not self._identity.is_newer_than(allocation):
            return False
        if news := self._news_of(allocation):
            node_name, ended = max(news, key=lambda each: (each[1].phase.finished, each[1].attempt))
            plan.moves.append((allocation, _ended(status, node_name, ended)))
            return True
        wait = self.wait_for_nodes(allocation, allocation.spec, status.queue)
        if not wait and (own := self._running_as(allocation)):
            plan.moves.append((allocation, _adopted(status, *max(own, key=lambda each: each[1].attempt))))
            return True
        wait = wait or self._wait_for_copy(allocation, name)
        if wait and not status.says(wait.reason, wait.message):
            told = status.moved(Phase.PENDING, wait.reason, wait.message, reservation=None)
            plan.explanations.append((allocation, told))
        return wait is not None
