"""Compares the picture of the cluster with what should be. It writes nothing: the loop in main.py does."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta

from yarn_operator.api.allocation import AllocationStatus, DeviceAllocation, Eviction, Phase
from yarn_operator.api.application import YarnApplication
from yarn_operator.api.base import GROUP, Namespace, Resource, find_condition
from yarn_operator.api.cluster import CLUSTER, ClusterSpec, YarnCluster
from yarn_operator.api.node import NodeWorkload, OperatorReport, YarnNode
from yarn_operator.api.node_attribute import NodeAttribute
from yarn_operator.api.pods import Node
from yarn_operator.api.queue import YarnQueue
from yarn_operator.api.ticket import TICKET_SECONDS, Action, TicketStatus, YarnTicket
from yarn_operator.api.usage import YarnUsage
from yarn_operator.controller.attributes import resolve
from yarn_operator.controller.gang_start import start_gangs
from yarn_operator.controller.liveness import Liveness, Pulse
from yarn_operator.controller.lost_nodes import LostNodes, requeued
from yarn_operator.controller.nodes import report, standing
from yarn_operator.controller.picture import Picture, Plan
from yarn_operator.controller.pods import Pods
from yarn_operator.controller.restore import Restore
from yarn_operator.controller.stopping import orphaned_workloads
from yarn_operator.controller.sweep_members import sweeps_of
from yarn_operator.controller.sweeps import Sweep
from yarn_operator.controller.usage import accounted_until, end_of_day, is_long_behind, next_step
from yarn_operator.scheduling.decisions import Bind, Decision, Evict, Start, Wait
from yarn_operator.scheduling.follower import Follower
from yarn_operator.scheduling.hosts import Host
from yarn_operator.scheduling.jobs import SUSPENDED, Job
from yarn_operator.scheduling.queues import Queue
from yarn_operator.scheduling.reports import Reports
from yarn_operator.scheduling.scheduler import Scheduler
from yarn_operator.scheduling.why import why

RULE_KINDS = YarnNode, NodeAttribute, YarnQueue, YarnApplication, YarnCluster, Namespace, Node
MEMBERS_PER_PASS = 64
ANSWERS_PER_PASS = 8
CATCH_UP_SECONDS = 30
REPORTS_SECONDS = 600  # the longest that usage and TTLs wait for the nodes after a restore
COUNTING_SECONDS = 300  # the longest that a TTL waits for the daily totals


def make_plan(picture: Picture, liveness: Liveness, now: datetime) -> Plan:
    plan = Plan(now)
    pods = Pods(picture, plan)
    by_uid = {each.uid: each for each in picture.allocations}
    busy: dict[str | None, list[DeviceAllocation]] = defaultdict(list)
    for allocation in picture.allocations:
        if allocation.status.phase.active:
            busy[allocation.status.node_name].append(allocation)
    attributes, attribute_statuses = resolve(picture.attributes, picture.nodes)
    standings, hosts, all_orphans = {}, [], []
    for node in picture.nodes:
        name, pulse = node.name, liveness.pulse(node.name)
        all_orphans += (orphans := orphaned_workloads(node, pulse, by_uid))
        standings[name] = state = standing(node, pulse, busy[name], orphans, picture.identity)
        has_work = not all(each.status.waits_for_lost_node for each in busy[name])
        hosts.append(Host(node, attributes[name], state.closed, has_work, pods.room_on(name), orphans))
    default_queues = {
        each.name: each.metadata.annotations.get(f"{GROUP}/default-queue", "") for each in picture.namespaces
    }
    # A new namespace's allocation can reach us before the namespace does.
    known = [
        each for each in picture.allocations if each.status.phase.active or each.metadata.namespace in default_queues
    ]
    restore = Restore(picture, lost := LostNodes(picture, liveness))
    sweeps = sweeps_of(picture, restore, lost)
    withheld = {*picture.too_large, *(each.uid for sweep in sweeps.values() for each in sweep.superseded)}
    known = [
        each
        for each in known
        if each.status.phase is not Phase.PENDING or not (each.uid in withheld or restore.takes_over(each, plan))
    ]
    settings = picture.cluster.spec if picture.cluster else ClusterSpec()
    scheduler = Scheduler(known, hosts, picture.queues, picture.applications, default_queues, settings, now, pods.terms)

    bound: dict[str, list[Job]] = defaultdict(list)
    for job in scheduler.jobs:
        if job.status.phase.active:
            bound[job.status.node_name or ""].append(job)
    for node in picture.nodes:
        wanted = report(node, standings[node.name], scheduler.work.now.rooms[node.name], now)
        if not node.status.shows(wanted):
            plan.nodes.append((node, wanted))
        for job in bound.pop(node.name, []):
            if node.name in lost:
                plan.moves += lost.moves_for(job.allocation, now)
            else:
                _take_back_if_due(plan, job, node, wanted)
    for name, work in bound.items():
        # A live agent registers its node again, so only a silent one's deleted node is gone for good.
        if liveness.knows(name) and liveness.pulse(name) is not Pulse.FRESH:
            plan.moves += [requeued(each.allocation, f"{name} was deleted", now) for each in work]

    taken_back = {allocation.uid for allocation, status in plan.moves if status.eviction or not status.phase.active}
    moved = {allocation.uid for allocation, _ in plan.moves}
    decisions = {job: it for job, it in scheduler.run(taken_back).items() if job.allocation.uid not in moved}
    for job, decision in decisions.items():
        _carry_out(plan, job, decision)
    start_gangs(plan, picture, [job for job, decision in decisions.items() if isinstance(decision, Start)])

    reports = Reports(scheduler)
    _answer_tickets(plan, picture.tickets, scheduler)
    plan.reports += [(each, status) for each, status in attribute_statuses if status != each.status]
    plan.reports += [(queue, share) for queue in picture.queues if (share := reports.queue(queue)) != queue.status]
    uncounted = _advance_applications(plan, picture, sweeps, reports)
    if not _is_catching_up(plan, picture, restore):
        uncounted |= _account(plan, picture, all_orphans)
        plan.expired += (each for each in _expired(plan, scheduler.jobs) if each.uid not in uncounted)
    if picture.cluster is None:
        plan.created.append((YarnCluster, YarnCluster.manifest(CLUSTER)))
    elif (whole := reports.cluster(picture.cluster)) != picture.cluster.status:
        plan.reports.append((picture.cluster, whole))
    if not restore.is_under_way:  # a quick pass would hold no restored work back
        plan.follower = Follower(scheduler, restore.names_in_doubt)
    return plan


def make_quick_plan(follower: Follower, changed: Mapping[str, DeviceAllocation | None], now: datetime) -> Plan | None:
    """None if these changes, by UID, need a full pass."""
    if not all(follower.follow(uid, allocation) for uid, allocation in changed.items()):
        return None
    plan = Plan(now)
    for job, bind in follower.start_what_fits(now).items():
        _carry_out(plan, job, bind)
    return plan


def changes_the_rules(before: Resource | None, after: Resource | None) -> bool:
    """Whether nothing may be bound until a full pass has seen this change. Our own reports do not."""
    return isinstance(after or before, RULE_KINDS) and _rules_in(before) != _rules_in(after)


def _rules_in(resource: Resource | None) -> object:
    if isinstance(resource, YarnNode):
        status = resource.status
        # A device that is being released can wait: work that is bound to it meanwhile waits on the node.
        devices = [(it.resource, it.id, it.pool, it.attributes, it.is_usable(resource.spec)) for it in status.devices]
        offer = status.capability, status.runtimes, devices, status.reported_attributes
        history = status.cluster, status.unknown_work
        return resource.spec, resource.metadata.labels, offer, history, find_condition(status.conditions, "Healthy")
    if isinstance(resource, Node):
        return resource.spec, resource.metadata.labels
    return resource and getattr(resource, "spec", resource.metadata.annotations)


def _advance_applications(plan: Plan, picture: Picture, sweeps: Mapping[str, Sweep], reports: Reports) -> set[str]:
    """Returns the UIDs of the members whose ends their applications have yet to count."""
    names: dict[str, set[str]] = defaultdict(set)
    for allocation in picture.allocations if sweeps else ():
        names[allocation.metadata.namespace].add(allocation.name)
    uncounted: set[str] = set()
    for application in picture.applications:
        status, user = reports.application(application), application.metadata.namespace
        if sweep := sweeps.get(application.uid):
            status = sweep.report(status, names[user])
            plan.created += [(DeviceAllocation, each) for each in sweep.to_create(names[user], MEMBERS_PER_PASS)]
            plan.expired += sweep.superseded
            uncounted |= sweep.uncounted
        if status != application.status:
            plan.reports.append((application, status))
    return uncounted


def _answer_tickets(plan: Plan, tickets: Sequence[YarnTicket], scheduler: Scheduler) -> None:
    questions = []
    for ticket in tickets:
        if plan.has_passed(ticket.metadata.creation_timestamp, TICKET_SECONDS):
            plan.expired.append(ticket)
        elif ticket.spec.action is Action.WHY and not ticket.status.answered:
            questions.append(ticket)
    for ticket in questions[:ANSWERS_PER_PASS]:
        name = f"{ticket.metadata.namespace}/{ticket.spec.allocation}"
        job = next((each for each in scheduler.jobs if each.name == name), None)
        plan.reports.append((ticket, why(scheduler, job) if job else TicketStatus(answered=True)))


def _is_catching_up(plan: Plan, picture: Picture, restore: Restore) -> bool:
    """After an outage, agents have yet to tell us what ended during it, and those hours must not be booked as used."""
    since = picture.leading_since
    restored = max(since or picture.identity.created, picture.identity.created)
    if restore.expects_reports and not plan.has_passed(restored, REPORTS_SECONDS):
        return True
    return bool(since and is_long_behind(picture.usage, plan.now) and not plan.has_passed(since, CATCH_UP_SECONDS))


def _account(plan: Plan, picture: Picture, orphans: Sequence[NodeWorkload]) -> set[str]:
    """Returns the UIDs of the allocations whose ends the stored totals have yet to count, for a while at most."""
    if orphans or any(each.status.phase.active for each in picture.allocations):
        plan.has_passed(end_of_day(plan.now), 1)
    if not (step := next_step(picture.usage, picture.allocations, plan.now, orphans)):
        return set()
    if record := next((each for each in picture.usage if each.name == step.day), None):
        plan.reports.insert(0, (record, step.status))
    else:
        plan.created.insert(0, (YarnUsage, YarnUsage.manifest(step.day)))
    until = accounted_until(picture.usage)
    ends = ((each.uid, each.status.completion_time) for each in picture.allocations if each.status.start_time)
    late = ((uid, end) for uid, end in ends if end and not (until and end <= until))
    return {uid for uid, end in late if not plan.has_passed(max(end, picture.leading_since or end), COUNTING_SECONDS)}


def _carry_out(plan: Plan, job: Job, decision: Decision) -> None:
    allocation, status, queue = job.allocation, job.status, job.queue
    match decision:
        case Bind(node, pools, grant, awaiting_gang):
            bound = status.moved(
                Phase.SCHEDULED,
                "Scheduled",
                f"bound to {node}, as backfill" if grant.backfill_until else f"bound to {node}",
                queue=queue.name,
                node_name=node,
                pools=pools,
                reservation=None,
                grant=grant if grant.wire() else None,
                awaiting_gang=awaiting_gang or None,
            )
            plan.moves.append((allocation, bound))
        case Evict(preemptor=DeviceAllocation() as preemptor):
            plan.preemptions.append((allocation, _evicted(allocation, decision, queue, plan.now), preemptor))
        case Evict():
            plan.moves.append((allocation, _evicted(allocation, decision, queue, plan.now)))
        case Wait(reason, message, reservation):
            if not status.says(reason, message) or (status.queue, status.reservation) != (queue.name, reservation):
                told = status.moved(Phase.PENDING, reason, message, queue=queue.name, reservation=reservation)
                (plan.explanations if status.reservation == reservation else plan.moves).append((allocation, told))


def _evicted(allocation: DeviceAllocation, evict: Evict, queue: Queue, now: datetime) -> AllocationStatus:
    status = allocation.status
    if status.awaiting_gang:  # it has not started, so there is nothing to stop and no attempt to count
        return status.requeued(evict.reason, evict.message).but(attempt=status.attempt, previous_node=None)
    # Whatever the reason, a preemptor may come to count on this room.
    grace = min(allocation.grace_seconds(now), queue.spec.preemption.max_grace_period_seconds)
    preemptor = evict.preemptor and f"{evict.preemptor.metadata.namespace}/{evict.preemptor.name}"
    eviction = Eviction(
        reason=evict.reason,
        message=evict.message,
        grace_period_seconds=grace,
        deadline=now + timedelta(seconds=grace),
        preemptor=preemptor,
    )
    return status.but(eviction=eviction)


def _take_back_if_due(plan: Plan, job: Job, node: YarnNode, wanted: OperatorReport) -> None:
    allocation, status = job.allocation, job.status
    start, decommission = wanted.decommission_start_time, node.spec.decommission
    if status.eviction:
        return
    if allocation.spec.suspend:
        _carry_out(plan, job, Evict(SUSPENDED.reason, SUSPENDED.message))
    elif start and decommission and plan.has_passed(start, decommission.timeout_seconds):
        _carry_out(plan, job, Evict("NodeDecommissioned", f"{node.name} is being decommissioned"))


def _expired(plan: Plan, jobs: Sequence[Job]) -> Iterator[DeviceAllocation]:
    """A gang's finished member still counts towards its size, so it stays for as long as the others do."""
    gangs_at_work = {job.group for job in jobs if job.gang_size > 1 and not job.status.phase.finished}
    for job in jobs:
        ttl, end = job.spec.ttl_seconds_after_finished, job.status.completion_time or plan.now
        if (
            job.status.phase.finished
            and ttl is not None
            and job.group not in gangs_at_work
            and plan.has_passed(end, ttl)
        ):
            yield job.allocation
