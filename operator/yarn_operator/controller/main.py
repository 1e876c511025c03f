"""The operator's one loop: whenever the picture changes, make a plan and write it.

Allocations that come and go get a quick pass, which only binds. A full pass follows, once it has had its rest.
"""

import asyncio
import logging
import sys
import time
from collections.abc import Iterable
from datetime import datetime
from functools import partial
from math import inf
from typing import Any

from aiohttp import web
from prometheus_client.core import Metric

from yarn_operator.api.allocation import DeviceAllocation
from yarn_operator.api.application import YarnApplication
from yarn_operator.api.base import Namespace, Resource, now
from yarn_operator.api.clock import clock
from yarn_operator.api.cluster import Identity, YarnCluster
from yarn_operator.api.crds import KINDS
from yarn_operator.api.node import YarnNode
from yarn_operator.api.node_attribute import NodeAttribute
from yarn_operator.api.pods import POD_KINDS, DeviceClass, Node, Pod, PodDisruptionBudget, ResourceClaim
from yarn_operator.api.queue import YarnQueue
from yarn_operator.api.ticket import TICKET_SECONDS, Action, YarnTicket
from yarn_operator.api.usage import YarnUsage
from yarn_operator.controller import metrics
from yarn_operator.controller.job_secrets import SecretsService
from yarn_operator.controller.liveness import Liveness
from yarn_operator.controller.picture import Picture, Plan
from yarn_operator.controller.plan import changes_the_rules, make_plan, make_quick_plan
from yarn_operator.controller.pod_writes import can_serve_pods
from yarn_operator.controller.sweep_members import DeletedMembers
from yarn_operator.controller.writer import Writer
from yarn_operator.kube.backoff import Backoff
from yarn_operator.kube.cache import Cache
from yarn_operator.kube.client import Api, ApiError, connect
from yarn_operator.kube.crds import check_crds
from yarn_operator.kube.identity import cluster_identity
from yarn_operator.kube.leases import Election, leases_path
from yarn_operator.kube.probes import probe_routes
from yarn_operator.kube.watch import at_start, run_watching, until_ready
from yarn_operator.scheduling.follower import Follower
from yarn_operator.support.addresses import with_port
from yarn_operator.support.serving import metrics_address, serving
from yarn_operator.support.waiting import until_set

log = logging.getLogger(__name__)

IDENTITY_SECONDS = 10
REST = 4  # times as long as the last full pass took
OVERDUE_SECONDS = 1  # the longest that a stream of quick passes puts a full one off
# A plan is given up when it has grown this old: in seconds, or in times as long as it took to make, whichever is more.
STALE = 20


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
        self._bind_seconds = bind_seconds
        self._changed = asyncio.Event()
        self._new_node = asyncio.Event()
        self._leases_read_at = time.monotonic()
        self._leading_since: datetime | None = None
        kinds: list[type[Resource]] = [*KINDS, Namespace]
        self._caches: dict[type[Resource], Cache[Any]] = {kind: Cache(api, kind, self._note) for kind in kinds}
        self._allocations: Cache[DeviceAllocation] = self._caches[DeviceAllocation]
        self._nodes: Cache[YarnNode] = self._caches[YarnNode]
        self._writer = Writer(api, election, self._caches, self._plan_again_in)
        self._secrets = SecretsService(api, namespace, self._caches[YarnTicket])
        self._identity = Identity()
        self._deleted_members = DeletedMembers()
        self._follower: Follower | None = None
        self._unfollowed: dict[str, None] = {}  # the UIDs of allocations that have changed, in order
        self._rules_changed = True
        self._full_pass_due = self._rested_at = 0.0

    def _note(self, before: Resource | None, after: Resource | None) -> None:
        changed = after or before
        if isinstance(changed, YarnTicket) and changed.spec.action is Action.SECRETS:
            self._secrets.asked.set()
            self._plan_again_in(TICKET_SECONDS)  # in case its agent does not delete it
            return
        if isinstance(changed, DeviceAllocation) and self._leading_since:
            self._unfollowed[changed.uid] = None
        if isinstance(before, DeviceAllocation) and self._leading_since:
            self._note_allocation(before, self._allocations.get(before.uid))
        self._rules_changed |= changes_the_rules(before, after)
        self._plan_again_in(0)

    def _note_allocation(self, before: DeviceAllocation, after: DeviceAllocation | None) -> None:
        if after is None:
            self._deleted_members.add(before)
        elif before.status.waits_for_lost_node and after.status.phase.active and not after.status.waits_for_lost_node:
            self._liveness.heard_from(after.status.node_name or "")
            self._rules_changed = True

    def _plan_again_in(self, seconds: float) -> None:
        self._full_pass_due = min(self._full_pass_due, time.monotonic() + seconds)
        self._changed.set()

    async def run(self, address: str, port: int | None, probes_only: bool) -> None:
        caches = list(self._caches.values())
        routes = [*probe_routes(caches, None if probes_only else self._metrics), web.get("/agents", self._agents)]
        address = metrics_address(address, port)
        async with serving(routes, address, port) as port:
            log.info("Serving metrics on %s", with_port(address, port))
            await until_ready(self._api)
            await at_start(partial(check_crds, self._api, KINDS))
            if await at_start(partial(can_serve_pods, self._api)):
                self._caches |= {kind: Cache(self._api, kind, self._note) for kind in POD_KINDS}
                caches[:] = self._caches.values()
            await run_watching(self._api, caches, self._lead)

    async def _metrics(self) -> Iterable[Metric]:
        return metrics.of_picture(self._picture()) if self._leading_since else ()

    async def _agents(self, _: web.Request) -> web.Response:
        """For Prometheus' http_sd_configs."""
        endpoints = (node.status.endpoint for node in self._nodes)
        targets = [with_port(each.address, each.metrics_port) for each in endpoints if each and each.metrics_port]
        return web.json_response([{"targets": [each]} for each in targets])

    async def _lead(self) -> None:
        await at_start(self._election.win)
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._election.keep_leading())
                for cache in self._caches.values():  # the last leader's final writes may not have reached our watch
                    await at_start(cache.relist)
                await at_start(self._read_leases)
                await at_start(self._read_identity)
                self._leading_since = now()
                metrics.LEADER.set(1)
                group.create_task(self._keep_identity())
                group.create_task(self._keep_reading_leases())
                group.create_task(self._writer.keep_informing())
                group.create_task(self._secrets.run())
                while True:
                    await self._pass()
        finally:
            await self._election.resign()

    async def _read_identity(self) -> None:
        if (found := await cluster_identity(self._api, self._namespace)) != self._identity:
            self._identity, self._rules_changed = found, True
            self._changed.set()

    async def _keep_identity(self) -> None:
        while True:
            await asyncio.sleep(IDENTITY_SECONDS)
            try:
                await self._read_identity()
            except ApiError as error:
                log.warning("%s", error)

    async def _read_leases(self) -> None:
        # Listed, not watched: a watch can stall for longer than a node may be silent.
        names = {node.name for node in self._nodes}
        names |= {each.status.node_name or "" for each in self._allocations if each.status.phase.active}
        listing = await self._api.request("GET", leases_path(self._namespace))
        times = {each["metadata"]["name"]: each.get("spec", {}).get("renewTime") for each in listing["items"]}
        renewals = {name: _time(times.get(name)) for name in names}

        before = {name: self._liveness.pulse(name) for name in names if self._liveness.knows(name)}
        previous, self._leases_read_at = self._leases_read_at, time.monotonic()
        self._liveness.observe(renewals, self._leases_read_at - previous, clock.now())
        if before != {name: self._liveness.pulse(name) for name in names}:
            self._rules_changed = True
            self._changed.set()

    async def _keep_reading_leases(self) -> None:
        backoff = Backoff()
        while True:
            await until_set(self._new_node, self._liveness.poll_seconds)
            try:
                await self._read_leases()
                backoff.reset()
            except ApiError as error:
                log.warning("%s", error)
                await backoff.wait(error)

    def _picture(self) -> Picture:
        return Picture(
            identity=self._identity,
            deleted_members=list(self._deleted_members.uncounted(self._caches[YarnApplication], self._identity)),
            leading_since=self._leading_since,
            allocations=list(self._allocations),
            too_large=self._writer.too_large.now(),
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
            unevictable=self._writer.pods.unevictable.now(),
            bind_seconds=self._bind_seconds,
        )

    async def _pass(self) -> None:
        self._changed.clear()
        wait = max(self._full_pass_due, self._rested_at) - time.monotonic()
        if self._rules_changed or wait < -OVERDUE_SECONDS or (wait <= 0 and not self._may_go_ahead()):
            await self._full_pass()
        elif not self._unfollowed:
            await until_set(self._changed, None if wait == inf else wait)
        elif not await self._quick_pass():
            await self._full_pass()

    def _may_go_ahead(self) -> bool:
        """Whether a quick pass goes before a full one that is due. That may have a better use for freed room."""
        changed = map(self._allocations.get, self._unfollowed)
        frees_room = any(not each or each.status.phase.finished or each.status.attempt > 1 for each in changed)
        return bool(self._unfollowed and self._follower and not (frees_room and self._follower.has_waiting))

    async def _quick_pass(self) -> Plan | None:
        """None if it could not follow the changes."""
        changed, self._unfollowed = {uid: self._allocations.get(uid) for uid in self._unfollowed}, {}
        plan = make_quick_plan(self._follower, changed, now()) if self._follower else None
        if not (plan and await self._writer.move(plan, STALE)):
            self._follower = None
        return plan

    async def _full_pass(self) -> None:
        picture, started = self._picture(), time.monotonic()
        if self._rules_changed or self._unfollowed:
            self._follower = None
        self._unfollowed, self._rules_changed, self._full_pass_due = {}, False, inf
        if not all(self._liveness.knows(node.name) for node in picture.nodes):
            self._new_node.set()
        # In a thread, or a long pass would cost us the leader's Lease.
        planning = asyncio.create_task(asyncio.to_thread(make_plan, picture, self._liveness, now()))
        with metrics.PASSES.time():
            was_overtaken = await self._bind_until(planning)
        plan, took = planning.result(), time.monotonic() - started
        self._follower, self._rested_at = None, time.monotonic() + REST * took
        if was_overtaken and (plan.moves or plan.preemptions):
            self._rules_changed = True  # the room that it counts on may be gone
            return
        if plan.next_due:
            self._plan_again_in((plan.next_due - clock.now()).total_seconds())
        self._writer.report(plan)
        if await self._writer.move(plan, STALE * max(1, took)):
            self._follower = plan.follower
        await self._writer.do_chores(plan)

    async def _bind_until(self, planning: asyncio.Task[Plan]) -> bool:
        """Most full passes only report, so arrivals need not wait for them. Returns whether any was bound."""
        planning.add_done_callback(lambda _: self._changed.set())
        followed: dict[str, None] = {}
        has_bound = False
        while not planning.done():
            if self._may_go_ahead() and not self._rules_changed:
                followed |= self._unfollowed
                has_bound |= bool((quick := await self._quick_pass()) and quick.moves)
            else:
                await until_set(self._changed, None)
        self._unfollowed = followed | self._unfollowed  # the new Follower has heard of none of them
        return has_bound


async def run_operator(
    namespace: str,
    leader_seconds: int,
    liveness: Liveness,
    bind_seconds: int,
    address: str,
    port: int | None,
    probes_only: bool,
) -> None:
    sys.setswitchinterval(0.0005)  # at Python's 5 ms, the loop would wait that long for a full pass after each read
    async with connect() as api:
        await Controller(api, namespace, Election(api, namespace, leader_seconds), liveness, bind_seconds).run(
            address, port, probes_only
        )
