"""What is bound where, and the cluster as it is now, as it will soon be, and empty."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime
from functools import cached_property

from yarn_operator.api.names import did_you_mean
from yarn_operator.api.quantity import CPU, MEMORY
from yarn_operator.scheduling.cluster import Cluster
from yarn_operator.scheduling.hosts import Host
from yarn_operator.scheduling.jobs import Job, Request, total
from yarn_operator.scheduling.queues import Queue
from yarn_operator.scheduling.reservations import Kept
from yarn_operator.scheduling.room import Placed


class Work:
    def __init__(self, hosts: Sequence[Host], lending: Collection[str], time: datetime) -> None:
        self.time = time
        self.hosts = {host.name: host for host in hosts}
        self.lending = sorted(set(lending) - {""})
        counted = defaultdict(list)
        for host in hosts:
            if host.counts:
                counted[host.partition].append(host.capability)
        self.totals = {partition: total(sizes) for partition, sizes in counted.items()}
        self._resources = {CPU, MEMORY}.union(*(host.resources for host in hosts))

        self.running: dict[Job, Placed] = {}
        self.staying_on: dict[str, list[Placed]] = defaultdict(list)
        self.staying_in: dict[Queue, set[Placed]] = defaultdict(set)
        self.leaving: dict[Placed, str | None] = {}  # each with the name of its preemptor
        self.leaving_for: dict[str | None, list[Placed]] = defaultdict(list)
        self.preempting: dict[Request, Kept] = {}  # these count as placed already
        self.now = Cluster(hosts, self.totals, still_releasing=True)
        self._is_releasing = any(host.releasing or host.orphaned for host in hosts)
        self._views = [self.now]

    @property
    def soon(self) -> Cluster:
        """Once all that is being stopped has gone."""
        return self._without_leaving if self.leaving or self._is_releasing else self.now

    @cached_property
    def _without_leaving(self) -> Cluster:
        cluster = Cluster(self.hosts.values(), self.totals)
        cluster.add(each for each in self.running.values() if each not in self.leaving)
        cluster.add(each for kept in self.preempting.values() for each in kept.placements)
        self._views.append(cluster)
        return cluster

    @cached_property
    def empty(self) -> Cluster:
        return Cluster(self.hosts.values(), self.totals)

    def _add(self, placements: Sequence[Placed], sign: int) -> None:
        for cluster in self._views:
            cluster.add(placements, sign)

    def start(self, placements: Sequence[Placed]) -> None:
        for each in placements:
            self.running[each.job] = each
            self.staying_on[each.host.name].append(each)
            self.staying_in[each.job.queue].add(each)
        self._add(placements, 1)

    def take_in(self, job: Job) -> Placed | None:
        """Counts it where it is bound. A job that waits for a Lost node must not use up its owner's limits."""
        host = self.hosts.get(job.status.node_name or "") if job.status.phase.active else None
        if host and not (host.closed and job.status.waits_for_lost_node):
            self.start([placed := Placed(job, host, job.status.pools or {})])
            return placed
        return None

    def _stop_staying(self, placed: Placed) -> None:
        self.staying_on[placed.host.name].remove(placed)
        self.staying_in[placed.job.queue].remove(placed)

    def end(self, staying: Placed) -> None:
        del self.running[staying.job]
        self._stop_staying(staying)
        self._add([staying], -1)

    def evict(self, placed: Placed, preemptor: str | None) -> None:
        self._without_leaving.add([placed], -1)
        self._stop_staying(placed)
        self.leaving[placed] = preemptor
        self.leaving_for[preemptor].append(placed)

    def hold(self, kept: Kept) -> None:
        self._add(kept.placements, 1)
        self.preempting[kept.request] = kept

    def let_go(self, request: Request) -> Kept | None:
        if kept := self.preempting.pop(request, None):
            self._add(kept.placements, -1)
        return kept

    def is_borrowed(self, placed: Placed) -> bool:
        return placed.job.spec.partition == "" and placed.host.partition in self.lending

    def partitions_for(self, request: Request) -> list[str]:
        """Its own; and those that lend, if it could give their room back."""
        if self.lending and request.partition == "" and not any(job.protected for job in request.jobs):
            return ["", *self.lending]
        return [request.partition]

    def unknown_among(self, resources: Iterable[str]) -> str | None:
        """Words for the first of these that no node has."""
        for resource in resources:
            if resource not in self._resources:
                return f"no node has {resource}; {did_you_mean(resource, self._resources)}"
        return None
