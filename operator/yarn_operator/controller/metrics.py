"""The operator's metrics. Only the leader has figures to give, so that sums over replicas are right."""

from collections import Counter as Tally
from collections.abc import Iterator

from prometheus_client import Counter, Gauge, Histogram
from prometheus_client.core import GaugeMetricFamily, Metric

from yarn_operator.api.allocation import AllocationStatus, DeviceAllocation, Phase
from yarn_operator.api.base import find_condition
from yarn_operator.api.clock import clock
from yarn_operator.api.node import NodeState
from yarn_operator.api.quantity import CPU, to_amounts
from yarn_operator.controller.picture import Picture

WAITS = (1, 5, 15, 60, 300, 900, 3600, 4 * 3600, 12 * 3600, 86400, 3 * 86400, 7 * 86400)

LEADER = Gauge("yarn_operator_leader", "1 if this operator leads.")
PASSES = Histogram("yarn_operator_pass_seconds", "How long it takes to plan one full pass.")
_BINDS = Counter("yarn_binds", "Allocations bound to a node.", ["queue"])
_PREEMPTIONS = Counter("yarn_preemptions", "Allocations preempted, by the victim's queue.", ["queue"])
_WAITS = Histogram("yarn_wait_seconds", "How long an attempt waited to be bound.", ["queue"], buckets=WAITS)


def _waited(allocation: DeviceAllocation) -> float:
    unbound = find_condition(allocation.status.conditions, "Scheduled") if allocation.status.attempt > 1 else None
    since = (unbound and unbound.last_transition_time) or allocation.metadata.creation_timestamp
    return max(0, (clock.now() - since).total_seconds())


def count_move(allocation: DeviceAllocation, new: AllocationStatus) -> None:
    old = allocation.status
    if old.phase is Phase.PENDING and new.phase is Phase.SCHEDULED:
        _BINDS.labels(new.queue).inc()
        _PREEMPTIONS.labels(new.queue)  # a series that starts at 1 shows no increase
        _WAITS.labels(new.queue).observe(_waited(allocation))
    elif new.eviction and new.eviction.preemptor and not old.eviction:
        _PREEMPTIONS.labels(new.queue).inc()


def _queue_amounts(picture: Picture) -> Iterator[Metric]:
    amounts: dict[str, Tally[tuple[str, str, str]]] = {
        each: Tally() for each in ("used", "pending", "guaranteed", "maximum")
    }
    partitions = {node.name: node.spec.partition for node in picture.nodes}
    for each in picture.allocations:
        if each.status.queue and (each.status.phase.active or not (each.status.phase.finished or each.spec.suspend)):
            place = each.status.queue, partitions.get(each.status.node_name or "", each.spec.partition)
            amounts["used" if each.status.phase.active else "pending"].update(
                {(*place, k): v for k, v in each.amounts.items()}
            )
    for queue in picture.queues:
        for share in queue.status.partitions:
            for kind, quantities in (("guaranteed", share.guaranteed), ("maximum", share.maximum)):
                amounts[kind].update({(queue.name, share.partition, k): v for k, v in to_amounts(quantities).items()})
    for kind, tally in amounts.items():
        text = f"A queue's {kind} amount: devices, cpus or bytes."
        family = GaugeMetricFamily(f"yarn_queue_{kind}", text, labels=["queue", "partition", "resource"])
        for labels, amount in tally.items():
            family.add_metric(labels, amount / 1000 if labels[2] == CPU else amount)
        yield family


def of_picture(picture: Picture) -> Iterator[Metric]:
    counts = GaugeMetricFamily("yarn_allocations", "How many allocations there are.", labels=["queue", "phase"])
    for labels, count in Tally((it.status.queue or "", it.status.phase.value) for it in picture.allocations).items():
        counts.add_metric(labels, count)
    longest: dict[str, float] = {}
    for each in picture.allocations:
        if each.status.phase is Phase.PENDING and not each.spec.suspend and (queue := each.status.queue):
            longest[queue] = max(longest.get(queue, 0), _waited(each))
    waits = GaugeMetricFamily("yarn_longest_wait_seconds", "The longest wait that still goes on.", labels=["queue"])
    for queue, seconds in longest.items():
        waits.add_metric([queue], seconds)
    states = GaugeMetricFamily("yarn_node_state", "1 for the state that the node is in.", labels=["node", "state"])
    for node in picture.nodes:
        for state in NodeState:
            states.add_metric([node.name, state.value], node.status.state is state)
    yield from (counts, waits, states, *_queue_amounts(picture))
