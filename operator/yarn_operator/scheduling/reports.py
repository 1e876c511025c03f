"""YARN's reports on queues, applications and the cluster, from a scheduler that has made its pass."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from yarn_operator.api.application import ApplicationStatus, PreemptionFigures, YarnApplication
from yarn_operator.api.base import Json, condition
from yarn_operator.api.cluster import ClusterStatus, YarnCluster
from yarn_operator.api.quantity import CPU, MEMORY, Amounts, is_device, to_amounts, to_quantities, to_quantity
from yarn_operator.api.queue import PartitionUsage, Quantities, QueueStatus, UserUsage, YarnQueue
from yarn_operator.scheduling.decisions import Wait
from yarn_operator.scheduling.jobs import Job, total
from yarn_operator.scheduling.queues import Queue
from yarn_operator.scheduling.scheduler import Scheduler
from yarn_operator.scheduling.work import Work

SMALLEST = {CPU: 1, MEMORY: 6 * 2**20}  # Docker's least; a device's is one
State = Literal["staying", "leaving", "waiting", "reserved", "preempting"]
USED: tuple[State, ...] = ("staying", "leaving")
RESERVED: tuple[State, ...] = ("reserved", "preempting")
PENDING: tuple[State, ...] = ("waiting", *RESERVED)


class _Entry(NamedTuple):
    """The jobs of one user that are in one state."""

    partition: str
    user: str
    state: State
    jobs: list[Job]
    amounts: Amounts


def _amounts(entries: Iterable[_Entry], states: Iterable[State]) -> Amounts:
    return total(each.amounts for each in entries if each.state in states)


def _sum(entries: Iterable[_Entry], *states: State) -> Quantities:
    return to_quantities(_amounts(entries, states))


def _counts(entries: list[_Entry]) -> Json:
    states = {"running_count": USED, "pending_count": PENDING}
    return {field: sum(len(each.jobs) for each in entries if each.state in it) for field, it in states.items()}


def _rounded(limits: Mapping[str, float]) -> Quantities:
    return to_quantities({resource: int(amount) for resource, amount in limits.items()})


def _free_room(work: Work) -> dict[str, Amounts]:
    free: dict[str, Amounts] = defaultdict(lambda: defaultdict(int))
    for room in work.now.rooms.values():
        for name, amount in () if room.host.closed else room.free.items():
            free[room.host.partition][name] += max(0, amount)
    return free


class Reports:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._work = work = scheduler.work
        self._free = self._unreserved = _free_room(work)
        if reserved := [placed for here in scheduler.reserved.on.values() for _, placed in here]:
            work.now.add(reserved)
            self._unreserved = _free_room(work)
            work.now.add(reserved, -1)

        states: dict[Job, State] = {job: "reserved" for request in scheduler.reserved.of for job in request.jobs}
        states |= {job: "preempting" for request in work.preempting for job in request.jobs}
        alike: dict[tuple[Queue, str | None, str, str, State], list[Job]] = defaultdict(list)
        for job, placed in work.running.items():
            state: State = "leaving" if work.leaving.get(placed) else "staying"
            alike[job.queue, job.group, placed.host.partition, job.user, state].append(job)
        for job, decision in scheduler.decisions.items():
            if isinstance(decision, Wait) and not job.spec.suspend:
                alike[job.queue, job.group, job.spec.partition, job.user, states.get(job, "waiting")].append(job)
        self._entries: dict[object, list[_Entry]] = defaultdict(list)
        for (queue, group, partition, user, state), jobs in alike.items():
            entry = _Entry(partition, user, state, jobs, total([job.amounts for job in jobs]))
            for key in (group, *queue.lineage):
                self._entries[key].append(entry)

    def _headroom(self, queue: Queue, partition: str, user: str | None = None) -> Amounts:
        if any(each.spec.stopped or each.fault for each in queue.lineage):
            return dict.fromkeys(self._unreserved[partition], 0)
        share = self._work.now.share(queue, partition)
        limits = [(each.maximum, each.used) for each in share.lineage]
        if user and not queue.children:
            limits.append((share.user_maximum, share.by_user[user]))
        return {
            name: max(0, int(min([free, *(most[name] - used[name] for most, used in limits if name in most)])))
            for name, free in self._unreserved[partition].items()
        }

    def _usage(self, entries: list[_Entry], headroom: Mapping[str, int]) -> Json:
        sums = {"used": USED, "pending": PENDING, "reserved": RESERVED}
        return {field: _sum(entries, *states) for field, states in sums.items()} | {"headroom": to_quantities(headroom)}

    def _in_partition(self, queue: Queue, partition: str) -> PartitionUsage:
        entries = [each for each in self._entries[queue] if each.partition == partition]
        by_user = defaultdict(list)
        for entry in entries:
            by_user[entry.user].append(entry)
        return PartitionUsage(
            partition=partition,
            guaranteed=_rounded(queue.guarantee(partition)),
            maximum=_rounded(queue.ceiling(partition)),
            users=[
                UserUsage(user=user, **self._usage(own, self._headroom(queue, partition, user)))
                for user, own in sorted(by_user.items())
            ],
            **self._usage(entries, self._headroom(queue, partition)),
        )

    def _trouble(self, queue: Queue) -> tuple[str, str] | None:
        """Apart from a fault these are only warnings: the queue works as far as it can."""
        if queue.fault or queue.parent is None:
            return queue.fault
        for capacity in queue.spec.capacity:
            partition = capacity.partition
            if unknown := self._work.unknown_among(sorted({*capacity.guaranteed, *capacity.maximum})):
                return "UnknownResource", unknown
            promised, whole = queue.parent.promised_below(partition), queue.parent.stated_guarantee(partition)
            for resource, amount in queue.guarantee(partition).items():
                if amount > queue.maximum(partition).get(resource, amount):
                    return "OverMaximum", f"its guarantee of {resource} is over its own maximum"
                if promised[resource] > whole.get(resource, 0) + 1e-3:
                    asked, there = (to_quantity(resource, int(each.get(resource, 0))) for each in (promised, whole))
                    return "Overcommitted", f"it and its siblings are guaranteed {asked} {resource}, of only {there}"
        return None

    def queue(self, resource: YarnQueue) -> QueueStatus:
        queue = self._scheduler.tree.named(resource.name)
        entries = self._entries[queue]
        partitions = sorted(
            {each.partition for each in entries}.union(self._work.totals, (c.partition for c in queue.spec.capacity))
        )
        headroom: Counter[str] = Counter()
        guaranteed: Counter[str] = Counter()
        for partition in partitions:
            headroom.update(self._headroom(queue, partition))
            guaranteed.update({name: int(amount) for name, amount in queue.guarantee(partition).items()})
        used = Counter(_amounts(entries, USED))
        shown = sorted({*guaranteed, *filter(is_device, used)})
        trouble = self._trouble(queue)
        reason, message = trouble or (("Stopped", "it starts nothing") if queue.spec.stopped else ("Open", ""))
        return QueueStatus(
            partitions=[self._in_partition(queue, each) for each in partitions],
            summary=", ".join(f"{to_quantity(r, used[r])}/{to_quantity(r, guaranteed[r])} {r}" for r in shown),
            conditions=[condition(resource.status.conditions, "Valid", not trouble, reason, message)],
            **_counts(entries),
            **self._usage(entries, headroom),
        )

    def application(self, resource: YarnApplication) -> ApplicationStatus:
        old, now = resource.status, self._work.time
        entries = self._entries[f"{resource.metadata.namespace}/{resource.name}"]
        members = sorted(((job, each) for each in entries for job in each.jobs), key=lambda member: member[0].age)
        first, place = members[0] if members else (None, None)
        used, seconds, until = _sum(entries, *USED), Counter(old.resource_seconds), old.accounted_until
        if used != old.used:
            elapsed = max(0, (now - (until or now)).total_seconds())
            for name, amount in to_amounts(old.used).items():
                seconds[name] += round(amount * elapsed / (1000 if name == CPU else 1))
            until = now
        waits = [wait for job, _ in members if isinstance(wait := self._scheduler.decisions.get(job), Wait)]
        reason, message = (waits[0].reason, waits[0].message) if waits else ("Scheduled" if used else "NoMembers", "")
        return ApplicationStatus(
            queue=first.queue.name if first else resource.spec.queue,
            used=used,
            reserved=_sum(entries, *RESERVED),
            needed=_sum(entries, *USED, *RESERVED),
            pending=_sum(entries, *PENDING),
            headroom=to_quantities(self._headroom(first.queue, place.partition, first.user)) if first and place else {},
            resource_seconds={name: min(amount, 2**63 - 1) for name, amount in seconds.items()},
            accounted_until=until,
            preemption=[
                PreemptionFigures(
                    partition=partition,
                    ideal=_sum(
                        here := [each for each in entries if each.partition == partition], "staying", "preempting"
                    ),
                    to_be_preempted=_sum(here, "leaving"),
                    wanted_from_others=_sum(here, "preempting"),
                )
                for partition in sorted({each.partition for each in entries})
            ],
            conditions=[condition(old.conditions, "Scheduled", bool(used), reason, message)],
            **_counts(entries),
        )

    def cluster(self, resource: YarnCluster) -> ClusterStatus:
        whole, free = total(self._work.totals.values()), Counter(total(self._free.values()))
        hosts = [host for host in self._work.hosts.values() if host.counts]
        least, most = (
            to_amounts(each or {}) for each in (resource.spec.minimum_allocation, resource.spec.maximum_allocation)
        )
        largest = {name: max(host.largest(name) for host in hosts) for name in whole}
        ready = sum(not host.closed for host in hosts)
        message = f"{ready}/{len(self._work.hosts)} take work"
        return ClusterStatus(
            total=to_quantities(whole),
            available=to_quantities({name: free[name] for name in whole}),
            minimum_allocation=to_quantities({name: least.get(name, SMALLEST.get(name, 1)) for name in whole}),
            maximum_allocation=to_quantities({name: min(size, most.get(name, size)) for name, size in largest.items()}),
            conditions=[
                condition(resource.status.conditions, "Ready", ready > 0, "Ready" if ready else "NoNodes", message)
            ],
            **_counts(self._entries[self._scheduler.tree.root]),
        )
