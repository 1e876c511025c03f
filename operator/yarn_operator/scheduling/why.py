"""The long answer to "why does it wait": its place in line, and what each queue and each node means for it."""

from yarn_operator.api.quantity import is_device, to_quantity
from yarn_operator.api.ticket import TicketStatus, Verdict
from yarn_operator.scheduling.decisions import Wait
from yarn_operator.scheduling.explain import misfit, reserved_for
from yarn_operator.scheduling.jobs import Job, Request
from yarn_operator.scheduling.queues import Queue
from yarn_operator.scheduling.room import Room
from yarn_operator.scheduling.scheduler import Scheduler

MAX_NODES = 1000


def _queue_verdict(queue: Queue, request: Request) -> str:
    partition, amounts = request.partition, request.amounts
    if queue.fault or queue.spec.stopped:
        return queue.fault[1] if queue.fault else "is stopped"
    if queue.spec.namespaces and request.user not in queue.spec.namespaces:
        return f"does not list {request.user} among its namespaces"
    limits = {"guaranteed": queue.guarantee(partition), "at most": queue.maximum(partition)}
    facts = []
    for name in sorted(amounts):
        bounds = [f"{word} {to_quantity(name, int(each[name]))}" for word, each in limits.items() if name in each]
        if bounds or is_device(name):
            used = f"uses {to_quantity(name, queue.use[partition].total[name])} {name}"
            facts.append(f"{used} ({', '.join(bounds)})" if bounds else used)
    if queue.would_overflow(partition, amounts):
        outcome = "this would go over its maximum"
    elif queue is request.queue and queue.user_would_overflow(partition, request.user, amounts):
        outcome = f"this would take {request.user} over its user limit"
    elif queue.is_owed(partition, amounts):
        outcome = "this is within its guarantee, so it may preempt borrowers"
    else:
        outcome = "this is not guaranteed, so it can only use idle room"
    return "; ".join([*facts, outcome])


def why(scheduler: Scheduler, job: Job) -> TicketStatus:
    """Call this after the pass."""
    if not isinstance(scheduler.decisions.get(job), Wait):
        return TicketStatus(answered=True)
    line = [
        each
        for each in scheduler.turns
        if (each.queue, each.partition) == (job.queue, job.spec.partition)
        and isinstance(scheduler.decisions.get(each.jobs[0]), Wait)
    ]
    request = next((each for each in line if job in each.jobs), None) or Request([job])
    kept = [*scheduler.reserved.values(), *scheduler.preempting.values()]
    others = reserved_for(each for each in kept if each.request is not request)
    own = {placed.room for each in kept if each.request is request and each.keeps_nodes for placed in each.placements}

    def node_verdict(room: Room) -> str:
        found = misfit(room, job, scheduler.partitions(request), others)
        devices = sorted(filter(is_device, job.amounts.keys() & room.resources))
        free = "".join(f"; {room.free(name)} of {room.capability.get(name, 0)} {name} free" for name in devices)
        return f"{found.one} {found.rest}{free}{'; reserved for this' if room in own else ''}"

    rooms = sorted(scheduler.cluster.rooms, key=lambda room: (room not in own, room.shortfall(job), room.name))
    return TicketStatus(
        answered=True,
        place=line.index(request) + 1 if request in line else None,
        waiting=len(line),
        queues=[Verdict(name=each.name, verdict=_queue_verdict(each, request)) for each in job.queue.lineage[:0:-1]],
        nodes=[Verdict(name=room.name, verdict=node_verdict(room)) for room in rooms[:MAX_NODES]],
    )
