"""Carries out the part of a plan that concerns Pods."""

import logging
from collections.abc import Awaitable, Callable, Iterator
from functools import partial

from yarn_operator.api.base import Json
from yarn_operator.api.pods import POD_KINDS, Pod, ResourceClaim
from yarn_operator.controller.picture import Plan
from yarn_operator.controller.recent import Recent
from yarn_operator.kube.cache import Cache
from yarn_operator.kube.client import (
    CONFLICT,
    FORBIDDEN,
    MERGE_PATCH,
    NOT_FOUND,
    UNAUTHORIZED,
    UNREACHABLE,
    Api,
    ApiError,
)
from yarn_operator.kube.events import Events

log = logging.getLogger(__name__)

UNEVICTABLE_SECONDS = 60
RETELL_SECONDS = 1800  # Kubernetes keeps an Event for an hour
QUIET_SECONDS = 30  # the least time between two Events on a Pod that differ only in their message


async def can_serve_pods(api: Api) -> bool:
    try:
        for kind in POD_KINDS:
            await api.request("GET", kind.path(), query={"limit": "1"})
    except ApiError as error:
        if error.status not in (FORBIDDEN, NOT_FOUND):
            raise
        log.warning("Pods get no devices, as that needs Kubernetes 1.34 and the chart's rights: %s", error)
        return False
    return True


class PodWrites:
    def __init__(self, api: Api, events: Events) -> None:
        self.unevictable = Recent(UNEVICTABLE_SECONDS)
        self._api = api
        self._events = events
        self._refused_claims = Recent(UNEVICTABLE_SECONDS)
        self._told, self._just_told = Recent(RETELL_SECONDS), Recent(QUIET_SECONDS)

    def of(self, plan: Plan, claims: Cache[ResourceClaim]) -> Iterator[Callable[[], Awaitable[None]]]:
        for pod, reason, message, is_trouble in plan.notices:
            if (words := f"{pod.uid} {reason} {message}") not in self._told and pod.uid + reason not in self._just_told:
                self._events.record(pod, reason, message, warning=is_trouble)
                self._told.add(words)
                self._just_told.add(pod.uid + reason)
        yield from (partial(self._evict, *each) for each in plan.evictions)
        yield from (
            partial(self._patch, claims, *it) for it in plan.claim_patches if it[0].uid not in self._refused_claims
        )

    async def _patch(self, claims: Cache[ResourceClaim], claim: ResourceClaim, patch: Json) -> None:
        guarded = patch | {"metadata": patch.get("metadata", {}) | {"resourceVersion": claim.metadata.resource_version}}
        path = claim.own_path + ("/status" if "status" in patch else "")
        try:
            claims.observe(await self._api.request("PATCH", path, guarded, content_type=MERGE_PATCH))
        except ApiError as error:
            if not error.is_refusal:
                raise
            self._refused_claims.add(claim.uid)
            self._events.record(claim, "AllocationRefused", str(error), warning=True)

    async def _evict(self, pod: Pod, grace_seconds: int | None, message: str) -> None:
        options: Json = {"preconditions": {"uid": pod.uid}}
        if grace_seconds is not None:
            options["gracePeriodSeconds"] = max(1, grace_seconds)  # 0 would remove the Pod before it has stopped
        body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name}, "deleteOptions": options}
        try:
            await self._api.request("POST", f"{pod.own_path}/eviction", body)
        except ApiError as error:
            if error.status in (UNREACHABLE, UNAUTHORIZED, NOT_FOUND, CONFLICT) or error.is_throttled:
                raise
            self.unevictable.add(pod.uid)
            self._events.record(pod, "EvictionRefused", f"{message}, but: {error}", warning=True)
        else:
            self._events.record(pod, "Evicted", message, warning=True)
