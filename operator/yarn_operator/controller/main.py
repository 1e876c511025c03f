"""The operator's one loop: whenever the picture changes, make a plan and write it."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any

from aiohttp import web
from prometheus_client.core import Metric

from yarn_operator.api.allocation import AllocationStatus, DeviceAllocation, Phase
from yarn_operator.api.application import YarnApplication
from yarn_operator.api.base import Json, Namespace, Resource, find_condition, now
from yarn_operator.api.cluster import YarnCluster
from yarn_operator.api.crds import KINDS
from yarn_operator.api.node import NodeState, OperatorReport, YarnNode
from yarn_operator.api.node_attribute import NodeAttribute
from yarn_operator.api.pods import POD_KINDS, DeviceClass, Node, Pod, PodDisruptionBudget, ResourceClaim
from yarn_operator.api.queue import YarnQueue
from yarn_operator.api.ticket import YarnTicket
from yarn_operator.api.usage import YarnUsage
from yarn_operator.controller import metrics
from yarn_operator.controller.liveness import Liveness
from yarn_operator.controller.nodes import READY
from yarn_operator.controller.picture import Picture
from yarn_operator.controller.plan import make_plan
from yarn_operator.controller.pod_writes import PodWrites, can_serve_pods
from yarn_operator.controller.recent import Recent
from yarn_operator.kube.cache import Cache
from yarn_operator.kube.client import CONFLICT, NOT_FOUND, Api, ApiError, connect
from yarn_operator.kube.crds import check_crds
from yarn_operator.kube.events import Events
from yarn_operator.kube.identity import cluster_identity
from yarn_operator.kube.leases import Election, leases_path
from yarn_operator.kube.probes import probe_routes
from yarn_operator.kube.watch import at_start, run_watching, until_ready
from yarn_operator.support.addresses import with_port
from yarn_operator.support.serving import serving
from yarn_operator.support.waiting import until_set

log = logging.getLogger(__name__)
Write = Callable[[], Awaitable[None]]

MANAGER = "yarn-operator"
WRITES_IN_FLIGHT = 32
MINOR_WRITES_PER_PASS = 64  # so that a long queue's explanations do not hold up the next bind
RETRY_SECONDS = 1
IDENTITY_SECONDS = 10
REPORT_SECONDS = 1  # the least time between two reports on one object
REFUSED_SECONDS = 10
TOO_LARGE_SECONDS = 600


def _time(text: str | None) -> datetime | None:
    try:
        return datetime.fromisoformat(text or "")
    except ValueError:  # Kubernetes also takes the year 0
        return None


class Controller:
    def __init__(self, api: Api, namespace: str, election: Election, liveness: Liveness, bind_seconds: int) -> None:
        self._api = api
        self._namespace = namespace
        self._election = election
        self._liveness = liveness
        self._events = Events(api, MANAGER)
        self._changed = asyncio.Event()
        self._new_node = asyncio.Event()
        self._slots = asyncio.Semaphore(WRITES_IN_FLIGHT)
        self._leases_read_at = time.monotonic()
        self._in_doubt = False
        self._reported = Recent(REPORT_SECONDS)
        self._refused_owners = Recent(REFUSED_SECONDS)
        self._too_large = Recent(TOO_LARGE_SECONDS)
        self._pod_writes = PodWrites(api, self._events)
        self._bind_seconds = bind_seconds
        self._allocations = Cache(api, DeviceAllocation, self._changed.set)
        self._nodes = Cache(api, YarnNode, self._changed.set)
        others = (NodeAttribute, YarnQueue, YarnApplication, YarnCluster, YarnUsage, YarnTicket, Namespace)
        self._caches: dict[type[Resource], Cache[Any]] = {DeviceAllocation: self._allocations, YarnNode: self._nodes}
        self._caches |= {kind: Cache(api, kind, self._changed.set) for kind in others}
        self._leading_since: datetime | None = None

    async def run(self, address: str, port: int | None) -> None:
        caches = list(self._caches.values())
        routes = [*probe_routes(caches, self._metrics), web.get("/agents", self._agents)]
        async with serving(routes, address, port) as port:
            log.info("Serving metrics on %s", with_port(address, port))
            await until_ready(self._api)
            await at_start(partial(check_crds, self._api, KINDS))
            if await at_start(partial(can_serve_pods, self._api)):
                self._caches |= {kind: Cache(self._api, kind, self._changed.set) for kind in POD_KINDS}
                caches[:] = self._caches.values()
            await run_watching(self._api, caches, self._lead)

    async def _metrics(self) -> Iterable[Metric]:
        return metrics.of_picture(self._picture()) if self._leading_since else ()

    async def _agents(self, _: web.Request) -> web.Response:
        """For Prometheus' http_sd_configs."""
        endpoints = (node.status.endpoint for node in self._nodes)
        return web.json_response([{"targets": [with_port(it.address, it.metrics_port)]} for it in endpoints if it])

    async def _lead(self) -> None:
        await at_start(self._election.win)
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._election.keep_leading())
                for cache in self._caches.values():  # the last leader's final writes may not have reached our watch
                    await at_start(cache.relist)
                await at_start(self._read_leases)
                self._leading_since = now()
                metrics.LEADER.set(1)
                group.create_task(self._keep_identity())
                group.create_task(self._keep_reading_leases())
                group.create_task(self._events.keep_posting())
                while True:
                    await until_set(self._changed, await self._pass())
        finally:
            await self._election.resign()

    async def _keep_identity(self) -> None:
        while True:
            try:
                await cluster_identity(self._api, self._namespace)
            except ApiError as error:
                log.warning("%s", error)
            await asyncio.sleep(IDENTITY_SECONDS)

    async def _read_leases(self) -> None:
        # Listed, not watched: a watch can stall for longer than a node may be silent.
        names = {node.name for node in self._nodes}
        names |= {each.status.node_name or "" for each in self._allocations if each.status.phase.active}
        listing = await self._api.request("GET", leases_path(self._namespace))
        times = {each["metadata"]["name"]: each.get("spec", {}).get("renewTime") for each in listing["items"]}
        renewals = {name: _time(times.get(name)) for name in names}

        before = {name: self._liveness.pulse(name) for name in names if self._liveness.knows(name)}
        previous, self._leases_read_at = self._leases_read_at, time.monotonic()
        self._liveness.observe(renewals, self._leases_read_at - previous, datetime.now(UTC))
        if before != {name: self._liveness.pulse(name) for name in names}:
            self._changed.set()

    async def _keep_reading_leases(self) -> None:
        while True:
            await until_set(self._new_node, self._liveness.poll_seconds)
            try:
                await self._read_leases()
            except ApiError as error:
                log.warning("%s", error)
                await asyncio.sleep(RETRY_SECONDS)

    def _picture(self) -> Picture:
        return Picture(
            leading_since=self._leading_since,
            allocations=list(self._allocations),
            too_large=self._too_large.now(),
            nodes=list(self._nodes),
            attributes=list(self._caches[NodeAttribute]),
            queues=list(self._caches[YarnQueue]),
            applications=list(self._caches[YarnApplication]),
            namespaces=list(self._caches[Namespace]),
            cluster=next(iter(self._caches[YarnCluster]), None),
            usage=list(self._caches[YarnUsage]),
            tickets=list(self._caches[YarnTicket]),
            sees_pods=Pod in self._caches,
            pods=list(self._caches.get(Pod, ())),
            claims=list(self._caches.get(ResourceClaim, ())),
            classes=list(self._caches.get(DeviceClass, ())),
            kube_nodes=list(self._caches.get(Node, ())),
            budgets=list(self._caches.get(PodDisruptionBudget, ())),
            unevictable=self._pod_writes.unevictable.now(),
            bind_seconds=self._bind_seconds,
        )

    async def _pass(self) -> float | None:
        """Returns how long the next pass can wait if nothing changes."""
        picture = self._picture()
        if not all(self._liveness.knows(node.name) for node in picture.nodes):
            self._new_node.set()
        # In a thread, or a long pass would cost us the leader's Lease.
        with metrics.PASSES.time():
            plan = await asyncio.to_thread(make_plan, picture, self._liveness, now())

        moved = await self._write(partial(self._move, *move) for move in plan.moves)
        # Nobody is stopped for room that is not held yet.
        unheld = {allocation.uid for (allocation, _), done in zip(plan.moves, moved, strict=True) if not done}
        moved += await self._write(
            partial(self._preempt, *each) for each in plan.preemptions if each[2].uid not in unheld
        )
        if picture.sees_pods:
            moved += await self._write(self._pod_writes.of(plan, self._caches[ResourceClaim]))
        reports = [(each, status) for each, status in plan.reports if each.uid not in self._reported]
        minor: list[Write] = [partial(self._report, *change) for change in reports]
        minor += [partial(self._create, *each) for each in plan.created if not self._was_refused(each[1])]
        minor += [partial(self._caches[type(each)].delete, each) for each in plan.expired]
        minor += [partial(self._move, *move) for move in plan.explanations]
        nodes: list[Write] = [partial(self._report_node, *change) for change in plan.nodes]
        written = await self._write(nodes + minor[:MINOR_WRITES_PER_PASS])

        waits = [(plan.next_due - datetime.now(UTC)).total_seconds()] if plan.next_due else []
        if not all(moved + written) or len(reports) < len(plan.reports) or plan.created:
            waits.append(REPORT_SECONDS)
        if self._pod_writes.unevictable.now():
            waits.append(REPORT_SECONDS if plan.evictions else REFUSED_SECONDS)
        if self._in_doubt:
            # A bind that got no answer may have been written, so look before giving its room away.
            await asyncio.sleep(RETRY_SECONDS)
            with suppress(ApiError):
                await self._allocations.relist()
                self._in_doubt = False
        return min(waits, default=None)

    async def _write(self, writes: Iterable[Write]) -> list[bool]:
        return await asyncio.gather(*map(self._attempt, writes))

    async def _attempt(self, write: Write) -> bool:
        async with self._slots:
            self._election.check()
            try:
                await write()
            except ApiError as error:
                if error.status not in (CONFLICT, NOT_FOUND):  # those two only mean that our picture was behind
                    log.warning("%s", error)
                    self._in_doubt |= not error.is_refusal
                return False
            return True

    async def _move(self, allocation: DeviceAllocation, status: AllocationStatus) -> None:
        try:
            await self._allocations.replace_status(allocation, status)
        except ApiError as error:
            if error.is_too_large and allocation.status.phase is Phase.PENDING:
                self._too_large.add(allocation.uid)
                self._events.record(
                    allocation, "TooLarge", "it has no room for a status: apply a smaller one", warning=True
                )
                self._changed.set()
            raise
        self._events.record_move(allocation, status)
        metrics.count_move(allocation, status)

    async def _report_node(self, node: YarnNode, report: OperatorReport) -> None:
        await self._nodes.apply_status(node, report, MANAGER)
        old, (new,) = find_condition(node.status.conditions, READY), report.conditions
        if report.state is not NodeState.NEW and (old is None or old.reason != new.reason):
            trouble = report.state in (NodeState.UNHEALTHY, NodeState.LOST)
            self._events.record(node, new.reason, new.message, warning=trouble)

    async def _preempt(self, victim: DeviceAllocation, status: AllocationStatus, preemptor: DeviceAllocation) -> None:
        await self._move(victim, status)
        name = f"{victim.metadata.namespace}/{victim.name}"
        self._events.record(preemptor, "PreemptedOther", f"preempted {name} on {victim.status.node_name}")

    async def _report(self, resource: Any, status: Any) -> None:
        self._reported.add(resource.uid)
        await self._caches[type(resource)].replace_status(resource, status)
        if conditions := getattr(status, "conditions", None):
            new, old = conditions[0], next(iter(resource.status.conditions), None)
            if new.message and (old is None or old.reason != new.reason):
                trouble = new.status == "False" and new.reason != "Completed"
                self._events.record(resource, new.reason, new.message, warning=trouble)

    def _was_refused(self, body: Json) -> bool:
        return any(each["uid"] in self._refused_owners for each in body["metadata"].get("ownerReferences", ()))

    async def _create(self, kind: type[Resource], body: Json) -> None:
        try:
            await self._caches[kind].create(body)
        except ApiError as error:
            owners = body["metadata"].get("ownerReferences")
            if error.status == CONFLICT:
                self._caches[kind].doubt()
            if not owners or not error.is_refusal:
                raise
            # A quota, say. That is its owner's trouble, and must not slow anyone else's work.
            owner = next(filter(None, (cache.get(owners[0]["uid"]) for cache in self._caches.values())), None)
            if owner and owner.uid not in self._refused_owners:
                self._refused_owners.add(owner.uid)
                self._events.record(owner, "FailedCreate", str(error), warning=True)


async def run_operator(
    namespace: str, leader_seconds: int, liveness: Liveness, bind_seconds: int, address: str, port: int | None
) -> None:
    async with connect() as api:
        await Controller(api, namespace, Election(api, namespace, leader_seconds), liveness, bind_seconds).run(
            address, port
        )
