"""Waits on a condition, which may be a coroutine."""

import asyncio
import inspect
import time
from collections.abc import Callable

PATIENCE_SECONDS = 90
POLL_SECONDS = 0.1


class Stuck(Exception):
    """Something that the cluster owed us did not come."""


async def until(what: str, condition: Callable[[], object], seconds: float = PATIENCE_SECONDS) -> None:
    deadline = time.monotonic() + seconds
    while not (await value if inspect.isawaitable(value := condition()) else value):
        if time.monotonic() > deadline:
            raise Stuck(f"waited {seconds:.0f} s for {what}")
        await asyncio.sleep(POLL_SECONDS)
