"""Runs a process's own work inside kopf, which feeds its caches and turns signals into a clean stop.

Only `on.event` handlers are used: kopf's other kinds add annotations, finalizers and writes.
"""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, TypeVar

import kopf

from yarn_operator.kube.cache import Cache
from yarn_operator.kube.client import FORBIDDEN, NOT_FOUND, PAGE_SIZE, UNAUTHORIZED, Api, ApiError
from yarn_operator.support.errors import UserError

log = logging.getLogger(__name__)
T = TypeVar("T")

RETRY_SECONDS = 2
MAX_REFUSALS = 3


async def at_start(step: Callable[[], Awaitable[T]]) -> T:
    """Wait out an API server that is away, but not one that says no."""
    while True:
        try:
            return await step()
        except ApiError as error:
            if error.status == NOT_FOUND:
                advice = "run `kubectl apply -f crds/`, and create the operator's namespace"
                raise UserError(f"{error}: {advice}") from None
            if error.is_refusal or error.status == UNAUTHORIZED:
                raise UserError(str(error)) from None
            log.warning("%s; trying again", error)
            await asyncio.sleep(RETRY_SECONDS)


async def until_ready(api: Api) -> None:
    """An API server that is starting forbids everything for a moment, which must not pass for a lack of rights."""
    refusals = 0
    while refusals < MAX_REFUSALS:
        try:
            await api.request("GET", "/readyz")
            return
        except ApiError as error:
            if error.status in (UNAUTHORIZED, FORBIDDEN, NOT_FOUND):
                refusals += 1
            else:
                log.warning("%s; trying again", error)
            await asyncio.sleep(RETRY_SECONDS)


class _NoDiffs(kopf.AnnotationsDiffBaseStorage):
    """For each event, kopf would copy the whole object to find what changed, which only its other handlers use."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}


def _feed(cache: Cache[Any], registry: kopf.OperatorRegistry, settings: kopf.OperatorSettings) -> None:
    async def on_event(event: kopf.RawEvent, **_: Any) -> None:
        if event["type"] is None:
            cache.replayed(event["object"]["metadata"]["uid"])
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
    settings.networking.error_backoffs = itertools.repeat(RETRY_SECONDS)
    for cache in caches:
        await at_start(cache.relist)
        _feed(cache, registry, settings)

    async def work_with_fresh_caches() -> None:
        async with asyncio.TaskGroup() as group:
            for cache in caches:
                group.create_task(cache.keep_listed())
            await work()

    task = asyncio.create_task(work_with_fresh_caches())
    task.add_done_callback(lambda _: stop.set())

    @kopf.on.login(registry=registry)
    async def login(**_: Any) -> kopf.ConnectionInfo:
        found = api.configuration
        header = await found.get_api_key_with_prefix("BearerToken")
        return kopf.ConnectionInfo(
            server=found.host,
            ca_path=found.ssl_ca_cert,
            insecure=not found.verify_ssl,
            token=header.rpartition(" ")[2] if header else None,
            certificate_path=found.cert_file,
            private_key_path=found.key_file,
            proxy_url=found.proxy,
        )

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
