"""A picture of one kind of resource, keyed by UID, that never moves back in time.

Watch events, our own LISTs and the answers to our own writes all feed it, in any order. The LIST is the authority,
because kopf says nothing of an object that was deleted during a gap in its watch. An object that cannot be read
is replaced by a stand-in: see unreadable.py.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from typing import Generic, TypeVar

from pydantic import ValidationError

from yarn_operator.api.base import Json, Model, Resource
from yarn_operator.kube.backoff import Backoff
from yarn_operator.kube.client import Api
from yarn_operator.kube.errors import CONFLICT, NOT_FOUND, UNPROCESSABLE, ApiError
from yarn_operator.kube.events import Events
from yarn_operator.kube.unreadable import Unreadable, stand_in
from yarn_operator.support.waiting import until_set

log = logging.getLogger(__name__)
R = TypeVar("R", bound=Resource)

RELIST_SECONDS = 60
RELISTED_PER_SECOND = 50  # a long list is read less often, as each object costs the API server half a millisecond
RELIST_PAUSE_SECONDS = 2
REPLAY_SECONDS = 2  # a replay is over after this long a pause
WATCH_LAG_SECONDS = 10
RETELL_SECONDS = 1800  # Kubernetes keeps an Event for an hour


class Cache(Generic[R]):
    def __init__(
        self,
        api: Api,
        kind: type[R],
        on_change: Callable[[R | None, R | None], None],
        where: tuple[str, str, str] | None = None,
    ) -> None:
        """`on_change` gets an object as it was and as it is; and neither, after each LIST.

        `where` keeps only the objects with one value in one field, such as ("status", "nodeName", "gpu-1").
        """
        self.kind = kind
        self.field_selector = "{}.{}={}".format(*where) if where else ""
        self.selected = where[2] if where else None
        self._api = api
        self._on_change = on_change
        self._where = where
        # An agent would run a stand-in as if it were the whole spec. It leaves alone the work that is bound to its
        # node and missing from its cache.
        self._has_stand_ins = not where or where[:2] != ("status", "nodeName")
        self._objects: dict[str, R] = {}
        self.unreadable: dict[str, Unreadable] = {}
        self._newly_unreadable = asyncio.Event()
        self._versions: dict[str, int] = {}  # also of objects that have left, so that late events cannot revive them
        self._listed_at = 0
        self._listing = asyncio.Lock()
        self._doubted = asyncio.Event()
        self._replayed: set[str] = set()
        self._watched_during_replay: set[str] = set()
        self._replay_end: asyncio.TimerHandle | None = None
        self.listed = False  # the last LIST was answered
        self._watched_up_to = 0
        self._watch_behind_since: float | None = None

    def __iter__(self) -> Iterator[R]:
        return iter(list(self._objects.values()))

    def get(self, uid: str) -> R | None:
        return self._objects.get(uid)

    @property
    def watch_is_dead(self) -> bool:
        """A LIST or a write has shown us a change, and the watch has brought nothing since."""
        return time.monotonic() - (self._watch_behind_since or time.monotonic()) > WATCH_LAG_SECONDS

    def watched(self, body: Json, deleted: bool) -> None:
        self._watched_up_to = max(self._watched_up_to, int(body["metadata"]["resourceVersion"]))
        self._watch_behind_since = None
        self.observe(body, deleted)

    def changed_after_replay(self, uid: str) -> None:
        """An object that is new since kopf's listing was rightly left out of it."""
        if self._replayed:
            self._watched_during_replay.add(uid)

    def replayed(self, uid: str) -> None:
        """kopf has listed afresh, so it may have missed deletions: of those that it does not replay."""
        if uid in self._replayed:  # this is yet another listing
            self._replayed.clear()
            self._watched_during_replay.clear()
        self._replayed.add(uid)
        if self._replay_end:
            self._replay_end.cancel()
        self._replay_end = asyncio.get_running_loop().call_later(REPLAY_SECONDS, self._check_replay)

    def _check_replay(self) -> None:
        if self._objects.keys() - self._replayed - self._watched_during_replay:
            self.doubt()
        self._replayed.clear()
        self._watched_during_replay.clear()

    def observe(self, body: Json, deleted: bool = False) -> None:
        version = int(body["metadata"]["resourceVersion"])
        if deleted or version > self._versions.get(body["metadata"]["uid"], self._listed_at):
            self._store(body, deleted)

    def _store(self, body: Json, deleted: bool = False) -> None:
        uid, version = body["metadata"]["uid"], int(body["metadata"]["resourceVersion"])
        if version < self._versions.get(uid, 0):
            return
        self._versions[uid] = version
        if deleted or (self._where and body.get(self._where[0], {}).get(self._where[1]) != self._where[2]):
            self._drop(uid)
            return
        if version > self._watched_up_to:
            self._watch_behind_since = self._watch_behind_since or time.monotonic()
        before, after = self._objects.get(uid), self._read(body)
        if after is None:
            if before:
                self._on_change(self._objects.pop(uid), None)
            return
        self._objects[uid] = after
        # With most of a Pod's changes, nothing that we read has changed.
        if not before or before.but(metadata=before.metadata.but(resource_version=str(version))) != after:
            self._on_change(before, after)

    def _read(self, body: Json) -> R | None:
        uid = body["metadata"]["uid"]
        try:
            found = self.kind.model_validate(body)
        except ValidationError as error:
            self.unreadable[uid] = problem = Unreadable.of(self.kind, body, error)
            self._newly_unreadable.set()
            return stand_in(self.kind, body, problem) if self._has_stand_ins else None
        self.unreadable.pop(uid, None)
        return found

    async def keep_reporting_unreadable(self, events: Events, reader: str) -> None:
        told_at: dict[tuple[str, str], float] = {}
        while True:
            now = time.monotonic()
            told_at = {key: at for key, at in told_at.items() if now - at < RETELL_SECONDS}
            for uid, problem in self.unreadable.items():
                if (uid, problem.field) not in told_at:
                    told_at[uid, problem.field] = now
                    events.record(problem.subject, "Unreadable", problem.message(reader), warning=True)
            await until_set(self._newly_unreadable, RELIST_SECONDS)

    def _refuse_to_change(self, current: R) -> ApiError:
        field = self.unreadable[current.uid].field
        return ApiError(UNPROCESSABLE, f"{current.own_path} is left as it is, because its {field} cannot be read")

    def _drop(self, uid: str) -> None:
        self.unreadable.pop(uid, None)
        self._on_change(self._objects.pop(uid, None), None)

    def doubt(self) -> None:
        """Ask for a LIST soon."""
        self._doubted.set()

    async def relist(self) -> None:
        async with self._listing:  # or an older LIST could bring back what a newer one has found gone
            newest_before, listed = max([self._listed_at, *self._versions.values()]), set()
            async for page in self._api.pages(self.kind.path(), self.field_selector):
                listed_at = int(page["metadata"]["resourceVersion"])
                if listed_at < newest_before:  # only a restored or replaced cluster counts backwards
                    self._versions.clear()
                    self._listed_at = newest_before = 0
                for body in page["items"]:
                    listed.add(uid := body["metadata"]["uid"])
                    if uid not in self._objects or int(body["metadata"]["resourceVersion"]) != self._versions.get(uid):
                        self._store(body)
            for uid in {*self._objects, *self._versions} - listed:
                if self._versions.get(uid, 0) <= listed_at:
                    self._versions.pop(uid, None)
                    self._drop(uid)
            if all(self._versions.get(uid, 0) <= self._watched_up_to for uid in self._objects):
                self._watch_behind_since = None
            self._listed_at, self.listed = listed_at, True
            self._on_change(None, None)

    async def keep_listed(self) -> None:
        while True:
            await until_set(self._doubted, max(RELIST_SECONDS, len(self._objects) / RELISTED_PER_SECOND))
            await self._relist_until_answered()
            await asyncio.sleep(RELIST_PAUSE_SECONDS)

    async def _relist_until_answered(self) -> None:
        backoff = Backoff()
        while True:
            try:
                return await self.relist()
            except ApiError as error:
                log.warning("%s", error)
                self.listed = False
                await backoff.wait(error)

    async def create(self, body: Json) -> None:
        self.observe(await self._api.request("POST", self.kind.path(body["metadata"].get("namespace", "")), body))

    async def replace_status(self, current: R, status: Model) -> None:
        """Write the whole status, unless the object has changed since `current` was read."""
        if current.uid in self.unreadable and not self.unreadable[current.uid].allows_new_status:
            raise self._refuse_to_change(current)
        patch = [
            {"op": "replace", "path": "/metadata/resourceVersion", "value": current.metadata.resource_version},
            {"op": "add", "path": "/status", "value": status.wire()},
        ]
        path = f"{current.own_path}/status"
        async with self._rereading_if_stale(current):
            self.observe(await self._api.request("PATCH", path, patch, content_type="application/json-patch+json"))

    async def apply_status(self, current: R, part: Model, manager: str) -> None:
        """Write one manager's part of a status that has several writers."""
        body = self.kind.manifest(current.name) | {"status": part.wire()}
        async with self._rereading_if_stale(current):
            self.observe(await self._api.apply(f"{current.own_path}/status", body, manager))

    async def delete(self, current: R) -> None:
        """Delete the object, unless it has changed since `current` was read."""
        if current.uid in self.unreadable:
            raise self._refuse_to_change(current)
        guard = {"preconditions": {"resourceVersion": current.metadata.resource_version}}
        async with self._rereading_if_stale(current):
            await self._api.request("DELETE", current.own_path, guard)
        self._drop(current.uid)

    @asynccontextmanager
    async def _rereading_if_stale(self, current: R) -> AsyncIterator[None]:
        try:
            yield
        except ApiError as error:
            if error.status in (CONFLICT, NOT_FOUND):
                body = await self._api.find(current.own_path)
                if body is None or body["metadata"]["uid"] != current.uid:
                    self._drop(current.uid)
                if body:
                    self.observe(body)
            raise
