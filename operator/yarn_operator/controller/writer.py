"""Carries a plan out. What starts or stops work is written at once; what only informs is left to the Reporter."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial
from math import inf
from typing import Any

from yarn_operator.api.allocation import AllocationStatus, DeviceAllocation, Phase
from yarn_operator.api.base import Json, Resource, find_condition
from yarn_operator.api.node import NodeState, OperatorReport, YarnNode
from yarn_operator.api.pods import ResourceClaim
from yarn_operator.controller import metrics
from yarn_operator.controller.nodes import READY
from yarn_operator.controller.picture import Plan
from yarn_operator.controller.pod_writes import PodWrites
from yarn_operator.controller.recent import Recent
from yarn_operator.controller.reporter import Reporter, Write
from yarn_operator.kube.backoff import Backoff
from yarn_operator.kube.cache import Cache
from yarn_operator.kube.client import CONFLICT, NOT_FOUND, Api, ApiError
from yarn_operator.kube.events import Events
from yarn_operator.kube.leases import Election
from yarn_operator.kube.pace import Pace

log = logging.getLogger(__name__)

MANAGER = "yarn-operator"
IN_FLIGHT = 32
CHORES_PER_PASS = 128  # creations and deletions
RETRY_SECONDS = 1
REPORT_SECONDS = 1  # the least time between two reports on one object
REFUSED_SECONDS = 10
TOO_LARGE_SECONDS = 600


class Writer:
    def __init__(
        self,
        api: Api,
        election: Election,
        caches: Mapping[type[Resource], Cache[Any]],
        plan_again_in: Callable[[float], None],
    ) -> None:
        self._election, self._caches, self._plan_again_in = election, caches, plan_again_in
        self._pace = Pace()
        self._events = Events(api, MANAGER, pace=self._pace)
        self._reporter = Reporter(self._pace)
        self._in_doubt = False
        self._backoff = Backoff()
        self._reported = Recent(REPORT_SECONDS)
        self._refused_owners = Recent(REFUSED_SECONDS)
        self.too_large = Recent(TOO_LARGE_SECONDS)
        self.pods = PodWrites(api, self._events)

    async def keep_informing(self) -> None:
        await asyncio.gather(self._events.keep_posting(), self._reporter.run())

    async def move(self, plan: Plan, within_seconds: float) -> bool:
        """Returns whether every move was written. Those that are left when the time is up are not."""
        with self._pace.giving_way():
            moved = await self._write(
                (partial(self._move, *move) for move in plan.moves), within_seconds, may_bind=True
            )
            # Nobody is stopped for room that is not held yet.
            unheld = {allocation.uid for (allocation, _), done in zip(plan.moves, moved, strict=True) if not done}
            moved += await self._write(
                partial(self._preempt, *it) for it in plan.preemptions if it[2].uid not in unheld
            )
        backoff = Backoff()
        while self._in_doubt:
            # A bind that got no answer may have been written, so look before giving its room away.
            await asyncio.sleep(max(RETRY_SECONDS, backoff.next_delay()))
            self._in_doubt = not await self._attempt(self._caches[DeviceAllocation].relist)
        if all(moved):
            self._backoff.reset()
        else:
            self._plan_again_in(self._backoff.next_delay())
        return all(moved)

    def report(self, plan: Plan) -> None:
        def line(
            write: Callable[[Any, Any], Awaitable[None]], changes: Iterable[tuple[Resource, Any]]
        ) -> dict[str, Write]:
            return {it.uid: partial(self._unless_changed, it, partial(write, it, status)) for it, status in changes}

        if any(each.uid in self._reported for each, _ in plan.reports):
            self._plan_again_in(REPORT_SECONDS)
        reports = ((each, status) for each, status in plan.reports if each.uid not in self._reported)
        self._reporter.replace("nodes", line(self._report_node, plan.nodes))
        self._reporter.replace("reports", line(self._report, reports))
        for topic, is_news in (("reasons", True), ("messages", False)):
            told = ((each, it) for each, it in plan.explanations if (it.reason != each.status.reason) == is_news)
            self._reporter.replace(topic, line(self._move, told))

    async def do_chores(self, plan: Plan) -> None:
        chores: list[Write] = [partial(self._create, *each) for each in plan.created if not self._was_refused(each[1])]
        chores += [partial(self._caches[type(each)].delete, each) for each in plan.expired]
        for_pods = self.pods.of(plan, self._caches[ResourceClaim]) if ResourceClaim in self._caches else ()
        if not all(await self._write([*for_pods, *chores[:CHORES_PER_PASS]])) or plan.created:
            self._plan_again_in(RETRY_SECONDS)
        if self.pods.unevictable.now():
            self._plan_again_in(RETRY_SECONDS if plan.evictions else REFUSED_SECONDS)

    async def _write(self, writes: Iterable[Write], within_seconds: float = inf, may_bind: bool = False) -> list[bool]:
        """In order, and many at a time."""
        left, deadline = list(writes), time.monotonic() + within_seconds
        done, turns = [False] * len(left), enumerate(left)

        async def work() -> None:
            for index, write in turns:
                done[index] = time.monotonic() < deadline and await self._attempt(write, may_bind)

        await asyncio.gather(*(work() for _ in left[:IN_FLIGHT]))
        return done

    async def _unless_changed(self, subject: Resource, write: Write) -> None:
        if self._caches[type(subject)].get(subject.uid) is not subject or not await self._attempt(write):
            self._plan_again_in(RETRY_SECONDS)

    async def _attempt(self, write: Write, may_bind: bool = False) -> bool:
        self._election.check()
        try:
            await write()
        except ApiError as error:
            if error.status not in (CONFLICT, NOT_FOUND):  # those two only mean that our picture was behind
                log.warning("%s", error)
                self._in_doubt |= may_bind and error.may_have_been_written
            return False
        return True

    async def _move(self, allocation: DeviceAllocation, status: AllocationStatus) -> None:
        try:
            await self._caches[DeviceAllocation].replace_status(allocation, status)
        except ApiError as error:
            if error.is_too_large and allocation.status.phase is Phase.PENDING:
                self.too_large.add(allocation.uid)
                self._events.record(
                    allocation, "TooLarge", "it has no room for a status: apply a smaller one", warning=True
                )
            raise
        self._events.record_move(allocation, status)
        metrics.count_move(allocation, status)

    async def _report_node(self, node: YarnNode, report: OperatorReport) -> None:
        await self._caches[YarnNode].apply_status(node, report, MANAGER)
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
