"""Runs a process's own work inside kopf, which feeds its caches and turns signals into a clean stop.

Only `on.event` handlers are used: kopf's other kinds add annotations, finalizers and writes.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, TypeVar

import kopf

from yarn_operator.kube.backoff import Backoff
from yarn_operator.kube.cache import Cache
from yarn_operator.kube.client import FORBIDDEN, NOT_FOUND, PAGE_SIZE, UNAUTHORIZED, Api, ApiError
from yarn_operator.kube.events import Events
from yarn_operator.kube.kopf_session import KopfSession
from yarn_operator.support.errors import UserError

log = logging.getLogger(__name__)
T = TypeVar("T")

REFUSED_SECONDS = 5  # at a start, a refusal that lasts this long is meant


async def at_start(step: Callable[[], Awaitable[T]]) -> T:
    """Wait out an API server that is away or busy, but not one that says no."""
    backoff, refused_for = Backoff(), _RefusalTimer(UNAUTHORIZED)
    while True:
        try:
            return await step()
        except ApiError as error:
            if error.status == NOT_FOUND:
                advice = "run `kubectl apply -f crds/`, and create the operator's namespace"
                raise UserError(f"{error}: {advice}") from None
            if error.is_refusal or refused_for(error) > REFUSED_SECONDS:
                raise UserError(str(error)) from None
            log.warning("%s; trying again", error)
            await backoff.wait(error)


async def until_ready(api: Api) -> None:
    """An API server that is starting forbids everything for a moment, which must not pass for a lack of rights."""
    backoff, refused_for = Backoff(longest=2), _RefusalTimer(UNAUTHORIZED, FORBIDDEN, NOT_FOUND)
    while True:
        try:
            await api.request("GET", "/readyz")
            return
        except ApiError as error:
            if refused_for(error) > REFUSED_SECONDS:
                return
            if error.status not in refused_for.statuses:
                log.warning("%s; trying again", error)
            await backoff.wait(error)


class _RefusalTimer:
    """Given each error in turn, returns for how many seconds they have all had one of these statuses."""

    def __init__(self, *statuses: int) -> None:
        self.statuses = statuses
        self._since: float | None = None

    def __call__(self, error: ApiError) -> float:
        now = time.monotonic()
        self._since = (self._since or now) if error.status in self.statuses else None
        return now - (self._since or now)


class _NoDiffs(kopf.AnnotationsDiffBaseStorage):
    """For each event, kopf would copy the whole object to find what changed, which only its other handlers use."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}


def _feed(cache: Cache[Any], registry: kopf.OperatorRegistry, settings: kopf.OperatorSettings) -> None:
    async def on_event(event: kopf.RawEvent, **_: Any) -> None:
        if event["type"] is None:
            cache.replayed(event["object"]["metadata"]["uid"])
        else:
            cache.changed_after_replay(event["object"]["metadata"]["uid"])
        cache.watched(dict(event["object"]), deleted=event["type"] == "DELETED")

    group, _, version = cache.kind.api_version.rpartition("/")
    kopf.on.event(group, version, cache.kind.plural, id=cache.kind.plural, registry=registry)(on_event)
    if cache.field_selector:
        settings.watching.field_selectors[group, version, cache.kind.plural] = cache.field_selector


async def run_watching(api: Api, caches: Sequence[Cache[Any]], work: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Run `work` until it fails, or until SIGINT or SIGTERM cancels it."""
    registry, settings, stop = kopf.OperatorRegistry(), kopf.OperatorSettings(), asyncio.Event()
    settings.posting.enabled = False
    settings.scanning.disabled = True
    settings.persistence.diffbase_storage = _NoDiffs()
    settings.persistence.progress_storage = kopf.MultiProgressStorage([])
    settings.watching.chunk_size = PAGE_SIZE
    # An agent watches one node's objects, and may post Events only in that node's name.
    node = next((each.selected for each in caches if each.selected), None)
    events = Events(api, "yarn-agent", node) if node else Events(api, "yarn-operator")
    reader = f"the agent of {node}" if node else "the operator"
    for cache in caches:
        await at_start(cache.relist)
        _feed(cache, registry, settings)

    async def work_with_fresh_caches() -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(events.keep_posting())
            for cache in caches:
                group.create_task(cache.keep_listed())
                group.create_task(cache.keep_reporting_unreadable(events, reader))
            await work()

    task = asyncio.create_task(work_with_fresh_caches())
    task.add_done_callback(lambda _: stop.set())

    @kopf.on.login(registry=registry)
    async def login(**_: Any) -> kopf.AiohttpSession:
        session: Any = KopfSession(api)
        return kopf.AiohttpSession(server=api.configuration.host, aiohttp_session=session)

    async def cleanup(**_: Any) -> None:
        task.cancel()
        await asyncio.wait([task])

    kopf.on.cleanup(registry=registry)(cleanup)

    # Only peering reads it. Left to itself, kopf would look up the user's name, and fail for a uid that has none.
    identity: Any = "yarn-operator"
    try:
        await kopf.operator(
            registry=registry, settings=settings, identity=identity, standalone=True, clusterwide=True, stop_flag=stop
        )
    finally:
        await cleanup()
    if task.done() and not task.cancelled():
        task.result()
