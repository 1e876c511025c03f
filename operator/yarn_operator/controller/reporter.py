"""Writes the statuses that only inform, beside the loop, so that no bind waits for them."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping

from yarn_operator.kube.pace import Pace

Write = Callable[[], Awaitable[object]]
IN_FLIGHT = 4


class Reporter:
    """Each topic has a line of its own, and the lines take turns, so that a busy one starves no other."""

    def __init__(self, pace: Pace) -> None:
        self._pace = pace
        self._lines: dict[str, dict[str, Write]] = {}
        self._filled = asyncio.Event()

    def replace(self, topic: str, writes: Mapping[str, Write]) -> None:
        """By UID. An object that was in line already keeps its place."""
        self._lines[topic] = {uid: writes[uid] for uid in self._lines.get(topic, ()) if uid in writes} | dict(writes)
        self._filled.set()

    async def _work(self) -> None:
        while await self._filled.wait():
            if not any(self._lines.values()):
                self._filled.clear()
            for topic in list(self._lines):
                if self._lines[topic]:
                    await self._pace.turn()
                if line := self._lines[topic]:
                    await line.pop(next(iter(line)))()

    async def run(self) -> None:
        await asyncio.gather(*(self._work() for _ in range(IN_FLIGHT)))
