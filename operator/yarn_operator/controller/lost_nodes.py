"""What becomes of work whose node has gone silent. Its container may still run, so by default it is not run again."""

from datetime import datetime

from yarn_operator.api.allocation import INPUT_LOST, NODE_LOST, AllocationSpec, DeviceAllocation, Phase
from yarn_operator.api.cluster import ClusterSpec
from yarn_operator.api.queue import DEFAULT_QUEUE
from yarn_operator.controller.liveness import Liveness, Pulse
from yarn_operator.controller.nodes import is_lost
from yarn_operator.controller.picture import Move, Picture
from yarn_operator.scheduling.decisions import Wait
from yarn_operator.scheduling.queues import QueueTree

# With this taint, an admin tells Kubernetes that a Node is shut down.
OUT_OF_SERVICE = "node.kubernetes.io/out-of-service"
OPT_IN = """--type=merge -p '{"spec": {"requeueWhenNodeLost": true}}'"""


def if_it_is_off(node: str) -> str:
    return f"If {node} is off, an admin can run `kubectl delete yarnnode {node}`"


def requeued(allocation: DeviceAllocation, cause: str, now: datetime) -> Move:
    status = allocation.status
    if allocation.spec.reads_input_once and (status.container_id or status.starting):
        message = f"{cause}, and its input cannot be read a second time: submit it again"
        return allocation, status.moved(Phase.FAILED, INPUT_LOST, message, completion_time=now)
    return allocation, status.requeued(NODE_LOST, cause)


class LostNodes:
    def __init__(self, picture: Picture, liveness: Liveness) -> None:
        self._queues = QueueTree(picture.queues, ClusterSpec(), {})
        self._lost = {each.name for each in picture.nodes if is_lost(each, liveness.pulse(each.name))}
        tainted = (it.name for it in picture.kube_nodes if any(t.get("key") == OUT_OF_SERVICE for t in it.spec.taints))
        self._shut_down = {each for each in tainted if liveness.knows(each) and liveness.pulse(each) is not Pulse.FRESH}

    def __contains__(self, node: str) -> bool:
        return node in self._lost or node in self._shut_down

    def may_run_again(self, node: str, spec: AllocationSpec, queue: str | None) -> bool:
        """Whether work may start elsewhere though this node may have a copy of it."""
        allowed = spec.requeue_when_node_lost
        if allowed is None:
            allowed = self._queues.named(queue or spec.queue or DEFAULT_QUEUE).requeues_when_node_lost
        return node in self._shut_down or (node in self._lost and allowed)

    def wait_for_deleted(self, name: str, node: str, spec_name: str) -> Wait:
        if node not in self:
            return Wait("CopyRunning", f"waiting for the deleted {name} to stop on {node}")
        advice = f"To go on, though it may then run twice, set requeueWhenNodeLost in {spec_name}"
        cause = f"the deleted {name} may still run on {node}, which is Lost"
        return Wait("CopyRunning", f"{cause}. {if_it_is_off(node)}. {advice}")

    def moves_for(self, allocation: DeviceAllocation, now: datetime) -> list[Move]:
        """For an allocation that is bound to one of these nodes."""
        status, node = allocation.status, allocation.status.node_name or ""
        never_started = status.phase is Phase.SCHEDULED and not status.starting
        if never_started or self.may_run_again(node, allocation.spec, status.queue):
            return [requeued(allocation, f"the agent on {node} went silent", now)]
        patch = f"kubectl patch deviceallocation -n {allocation.metadata.namespace} {allocation.name} {OPT_IN}"
        message = (
            f"the agent on {node} has long been silent. The job may still run there, so it waits for the agent."
            f" {if_it_is_off(node)}. To move the job, though it may then run twice: {patch}"
        )
        return [] if status.says(NODE_LOST, message) else [(allocation, status.moved(status.phase, NODE_LOST, message))]
