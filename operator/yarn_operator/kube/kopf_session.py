"""The HTTP session that kopf is given. It reads through our client, and never shows kopf a failure.

kopf ends the process at a 401, and at any watch error but 410. It cannot be started again in the same process, because
on its way out it cancels every task that is younger than itself.
"""

import json
import logging
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any, Self
from urllib.parse import parse_qsl

import aiohttp

from yarn_operator.api.base import Json
from yarn_operator.kube.backoff import Backoff
from yarn_operator.kube.client import Api
from yarn_operator.kube.errors import (
    FORBIDDEN,
    GONE,
    SERVER_ERROR,
    TOO_MANY_REQUESTS,
    UNAUTHORIZED,
    UNREACHABLE,
    ApiError,
)
from yarn_operator.kube.transport import error_from

log = logging.getLogger(__name__)

# These say nothing against the watch's resourceVersion, so it goes on from there. After any other, kopf lists again.
_RESUMABLE = UNREACHABLE, UNAUTHORIZED, FORBIDDEN, TOO_MANY_REQUESTS, 502, 503
_LIST_AGAIN = json.dumps({"type": "ERROR", "object": {"code": GONE}}).encode() + b"\n"


class _Response:
    """The part of aiohttp's response that kopf uses."""

    status = 200

    def __init__(self, body: Json | None = None, lines: AsyncGenerator[bytes, None] | None = None) -> None:
        self._body, self._lines = body, lines
        self.content = self

    async def json(self) -> Json | None:
        return self._body

    def iter_chunked(self, _: int) -> AsyncIterator[bytes] | None:
        return self._lines

    def close(self) -> None:
        """kopf calls this only to pause for peering, which we do not use."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._lines:
            await self._lines.aclose()


class KopfSession:
    closed = False

    def __init__(self, api: Api) -> None:
        self.headers: dict[str, str] = {}
        self._api = api
        self._watch_backoffs: dict[str, Backoff] = defaultdict(Backoff)

    async def close(self) -> None:
        """The connections are our client's."""

    async def request(self, method: str, url: str, **_: Any) -> _Response:
        path, _mark, text = url.removeprefix(self._api.configuration.host).partition("?")
        query, backoff = dict(parse_qsl(text)), Backoff()
        if "watch" in query:
            return _Response(lines=self._watch(path, query))
        while True:
            try:
                return _Response(await self._api.request(method.upper(), path, query=query))
            except ApiError as error:
                log.warning("%s; trying again", error)
                await backoff.wait(error)
                if error.status == GONE:  # the pages have expired; at this exception kopf starts from the first
                    raise aiohttp.ClientPayloadError from None

    async def _watch(self, path: str, query: dict[str, str]) -> AsyncGenerator[bytes, None]:
        """When this ends, kopf watches again from the last event that it got."""
        backoff = self._watch_backoffs[path]
        try:
            async with aclosing(self._api.watch(path, query)) as lines:
                async for line in lines:
                    _check(line, path)
                    backoff.reset()
                    yield line + b"\n"
        except ApiError as error:
            if error.status != GONE:
                log.warning("%s; watching again", error)
            await backoff.wait(error)
            if error.status not in _RESUMABLE:
                yield _LIST_AGAIN
        else:
            await backoff.wait()  # a proxy may end every watch at once


def _check(line: bytes, path: str) -> None:
    """Raises ApiError unless the line is an event that kopf can take."""
    try:
        event = json.loads(line)
        if event["type"] == "ERROR":
            raise error_from(event["object"].get("code") or SERVER_ERROR, f"WATCH {path}", event["object"], {})
        int(event["object"]["metadata"]["resourceVersion"])
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ApiError(SERVER_ERROR, f"WATCH {path}: the answer has a line that is no event") from None
