"""A node's state, and the rest of the operator's part of its status."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from yarn_operator.api.allocation import DeviceAllocation
from yarn_operator.api.base import condition, find_condition
from yarn_operator.api.cluster import Identity
from yarn_operator.api.node import NodeState, NodeWorkload, OperatorReport, YarnNode
from yarn_operator.api.quantity import MEMORY, is_device, to_quantities, to_quantity
from yarn_operator.controller.liveness import Pulse
from yarn_operator.scheduling.explain import some
from yarn_operator.scheduling.room import Room

READY = "Ready"


class Standing(NamedTuple):
    state: NodeState
    reason: str
    message: str

    @property
    def closed(self) -> str | None:
        """Why the node takes no new work, as a waiting allocation hears it."""
        if self.reason == READY:
            return None
        words = {"AgentSilent": "silent", "Unschedulable": "unschedulable", "Restoring": "yet to report"}
        return words.get(self.reason, self.state.lower())


def is_lost(node: YarnNode, pulse: Pulse) -> bool:
    # A new leader has not counted the silence itself, and takes the last one's word.
    return pulse is Pulse.LOST or (pulse is Pulse.SILENT and node.status.state is NodeState.LOST)


def standing(
    node: YarnNode, pulse: Pulse, bound: Sequence[DeviceAllocation], orphans: Sequence[NodeWorkload], identity: Identity
) -> Standing:
    was, has_work = node.status.state, bool(bound or orphans)
    health = find_condition(node.status.conditions, "Healthy")
    if node.spec.decommission and not has_work:
        return Standing(NodeState.DECOMMISSIONED, "Decommissioned", "it is empty; remove spec.decommission to use it")
    if not has_work and (not (node.status.capability or health) or (was is NodeState.NEW and pulse is not Pulse.FRESH)):
        return Standing(NodeState.NEW, "NoAgent", "its agent has not reported yet")
    if is_lost(node, pulse):
        advice = f"start the agent or, if the host is off, run `kubectl delete yarnnode {node.name}`"
        waiting = f", and its jobs wait for it: {advice}" if bound else ""
        return Standing(NodeState.LOST, "Lost", f"its agent has long been silent{waiting}")
    if node.spec.decommission:
        return Standing(NodeState.DECOMMISSIONING, "Decommissioning", _drain_message(pulse, bound, orphans))
    if pulse is Pulse.SILENT:
        return Standing(NodeState.UNHEALTHY, "AgentSilent", "its agent does not renew its Lease; check that it runs")
    if health and health.status == "False":
        return Standing(NodeState.UNHEALTHY, health.reason or "Unhealthy", health.message)
    if node.awaits_report(identity):
        message = "the cluster has been restored, and its agent has yet to say what it ran: upgrade an older agent"
        return Standing(NodeState.UNHEALTHY, "Restoring", message)
    if node.spec.unschedulable:
        return Standing(NodeState.RUNNING, "Unschedulable", "spec.unschedulable is set")
    return Standing(NodeState.RUNNING, READY, "it takes new work")


def _drain_message(pulse: Pulse, bound: Sequence[DeviceAllocation], orphans: Sequence[NodeWorkload]) -> str:
    awaited = {
        "to end": [f"{each.metadata.namespace}/{each.name}" for each in bound],
        "to stop": [f"{each.namespace}/{each.name}" for each in orphans],
    }
    message = "waiting " + ", and ".join(f"for {some(names)} {what}" for what, names in awaited.items() if names)
    return message if pulse is Pulse.FRESH else f"its agent is silent, so check that it runs; {message}"


def report(node: YarnNode, standing: Standing, room: Room, now: datetime) -> OperatorReport:
    host, used = room.host, Counter(dict.fromkeys(room.host.resources, 0))
    used.update(room.used)
    used.update(host.orphaned)
    summary = [_usage(name, used[name], host.capability.get(name, 0)) for name in _devices_first(used)]
    return OperatorReport(
        state=standing.state,
        used=to_quantities(used),
        summary=", ".join(summary),
        attributes=host.attributes,
        decommission_start_time=(node.status.decommission_start_time or now) if node.spec.decommission else None,
        conditions=[condition(node.status.conditions, READY, not standing.closed, standing.reason, standing.message)],
    )


def _devices_first(amounts: dict[str, int]) -> list[str]:
    return sorted(amounts, key=lambda name: (not is_device(name), name))


def _usage(resource: str, used: int, usable: int) -> str:
    if resource == MEMORY:
        return f"{round(used / 2**30, 1):g}/{round(usable / 2**30, 1):g}Gi memory"
    return f"{to_quantity(resource, used)}/{to_quantity(resource, usable)} {resource}"
