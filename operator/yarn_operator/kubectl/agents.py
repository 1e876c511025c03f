"""Talks to agents, over TLS that is pinned to the certificate in their YarnNode."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any

import aiohttp

from yarn_operator.kubectl.output import Json
from yarn_operator.kubectl.tickets import Target
from yarn_operator.support.addresses import with_port
from yarn_operator.support.errors import UserError

CONNECT_SECONDS = 10
DEVICES_SECONDS = 3
FRAME_BYTES = 65536
_FAILURES = (aiohttp.ClientError, OSError, ValueError)

Stream = aiohttp.ClientWebSocketResponse
Sender = Callable[[Stream], Coroutine[Any, Any, None]]
Receiver = Callable[[int, bytes], Awaitable[None]]


class StreamError(UserError):
    """The agent refused, could not be reached, or went away."""

    def __init__(self, message: str, lost: str | None = None) -> None:
        super().__init__(message)
        self.lost = lost  # "input" or "output", where asking again cannot help


def _address(endpoint: Json) -> str:
    return with_port(endpoint["address"], endpoint["port"])


def _pin(endpoint: Json) -> aiohttp.Fingerprint:
    return aiohttp.Fingerprint(bytes.fromhex(endpoint["fingerprint"]))


def _cause(error: Exception) -> str:
    if isinstance(error, aiohttp.ServerFingerprintMismatch):
        return "its certificate is not the one that its YarnNode names"
    return "no answer in time" if isinstance(error, TimeoutError) else str(getattr(error, "strerror", None) or error)


async def devices_at(endpoint: Json | None, secret: str) -> list[Json] | None:
    """None if the agent does not answer."""
    if not endpoint:
        return None
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(DEVICES_SECONDS), raise_for_status=True) as session:
        try:
            url, headers = f"https://{_address(endpoint)}/v1/devices", {"Authorization": f"Bearer {secret}"}
            async with session.get(url, headers=headers, ssl=_pin(endpoint), allow_redirects=False) as answer:
                return list((await answer.json())["devices"])
        except (*_FAILURES, KeyError):
            return None


def _notice_a_dead_node(stream: Stream) -> None:
    # The kernel's probes go on while we are blocked on a slow reader, which WebSocket pings would not.
    if connection := stream.get_extra_info("socket"):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 6)):
            if hasattr(socket, option):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)


async def _send_while_open(send: Sender, stream: Stream) -> None:
    with suppress(*_FAILURES):  # the receiving side tells how it ended
        await send(stream)


async def converse(
    target: Target,
    request: Json,
    receive: Receiver,
    send: Sender | None = None,
    skip: Callable[[int], None] | None = None,
) -> Json:
    """Runs one stream to its end, and returns the agent's last word. `skip` is told the size of each gap in it."""
    address = _address(target.endpoint)
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(CONNECT_SECONDS)) as session:
        try:
            stream = await session.ws_connect(f"wss://{address}/v1/stream", ssl=_pin(target.endpoint))
            _notice_a_dead_node(stream)
            await stream.send_json(request)
        except _FAILURES as error:
            raise StreamError(f"cannot reach the agent of {target.node} at {address}: {_cause(error)}") from None
        sending = send and asyncio.create_task(_send_while_open(send, stream))
        try:
            async for frame in stream:
                if frame.type is aiohttp.WSMsgType.BINARY:
                    await receive(frame.data[0], frame.data[1:])
                elif frame.type is aiohttp.WSMsgType.TEXT:
                    if "error" in (word := dict(frame.json())):
                        raise StreamError(word["error"], word.get("lost"))
                    if not (skip and "skipped" in word):
                        return word
                    skip(word["skipped"])
        finally:
            if sending:
                sending.cancel()
    raise StreamError(f"the connection to the agent of {target.node} was lost")
