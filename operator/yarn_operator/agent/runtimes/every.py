"""All the runtimes as one. Each is always looked at, as what it started before a change of config may still run."""

import asyncio
from collections.abc import Awaitable, Callable, Collection

from yarn_operator.agent.runtimes.base import EngineAway, Output, Runtime, Workload
from yarn_operator.agent.runtimes.docker import DockerRuntime
from yarn_operator.agent.runtimes.process import ProcessRuntime, why_unavailable
from yarn_operator.api.runtime_spec import YarnRuntimeType


class Runtimes:
    def __init__(self, docker: DockerRuntime, process: ProcessRuntime, allowed: Collection[YarnRuntimeType]) -> None:
        self.docker = docker
        self.process = process
        self.by_type: dict[YarnRuntimeType, Runtime] = {
            YarnRuntimeType.DOCKER: docker,
            YarnRuntimeType.DEFAULT: process,
        }
        self.withheld = why_unavailable() if YarnRuntimeType.DEFAULT in allowed else None
        self.offered = [each for each in allowed if not (self.withheld and each is YarnRuntimeType.DEFAULT)]
        self.snapshot: list[Workload] = []
        self.problem: str | None = None
        self._refreshing = asyncio.Lock()

    async def _from_each(self, ask: Callable[[Runtime], Awaitable[list[Workload]]]) -> list[Workload]:
        found = []
        for kind, runtime in self.by_type.items():
            try:
                found += await ask(runtime)
            except EngineAway:
                if kind in self.offered:
                    raise
        return found

    async def refresh(self) -> None:
        async with self._refreshing:
            try:
                self.snapshot, self.problem = await self._from_each(lambda runtime: runtime.look()), None
            except EngineAway as error:
                self.problem = str(error)
                raise

    async def workloads_of(self, uid: str, kind: YarnRuntimeType | None) -> list[Workload]:
        """Where the runtime is known, another one's outage does not get in the way."""
        if kind is YarnRuntimeType.DEFAULT:
            return await self.process.workloads_of(uid)
        return await self._from_each(lambda runtime: runtime.workloads_of(uid))

    def logs(self, workload: Workload, follow: bool = False, tail: int | None = None) -> Output:
        return self.by_type[workload.runtime].logs(workload, follow, tail)

    async def stop(self, workload: Workload, grace_seconds: int | None = None) -> None:
        await self.by_type[workload.runtime].stop(workload, grace_seconds)

    async def remove(self, workload: Workload) -> None:
        await self.by_type[workload.runtime].remove(workload)
