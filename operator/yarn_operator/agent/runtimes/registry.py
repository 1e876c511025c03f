"""The node's runtimes. Each is always inspected, as what it started before a change of config may still run."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from datetime import timedelta

from yarn_operator.agent.config import AgentConfig
from yarn_operator.agent.devices.ledger import Ledger
from yarn_operator.agent.runtimes.base import Runtime, RuntimeUnavailable, Workload
from yarn_operator.api.clock import clock
from yarn_operator.api.runtime_spec import RuntimeName


def _in_cluster_time(workload: Workload, skew: timedelta) -> Workload:
    """A runtime gives the times of this host's clock."""
    if workload.never_started:
        return workload
    finished = workload.finished if workload.live else workload.finished - skew
    return replace(workload, started=workload.started - skew, finished=finished)


class Runtimes:
    def __init__(self, by_name: Mapping[RuntimeName, Runtime], config: AgentConfig, ledger: Ledger) -> None:
        self.by_name = by_name
        self._ledger = ledger
        obstacles = {name: by_name[name].why_unavailable() for name in config.allowed_runtimes}
        self.enabled = [name for name, obstacle in obstacles.items() if not obstacle]
        self.withheld = "; ".join(filter(None, obstacles.values()))
        self.snapshot: list[Workload] = []
        self.outage: str | None = None
        self._refreshing = asyncio.Lock()

    def __getitem__(self, name: RuntimeName) -> Runtime:
        return self.by_name[name]

    @property
    def offered(self) -> list[RuntimeName]:
        return [name for name in self.enabled if self[name].is_present or self._is_only_away(name)]

    def _is_only_away(self, name: RuntimeName) -> bool:
        """A node may serve Pods with no Docker. Elsewhere, or while a job of ours may live, its absence is a fault."""
        is_in_use = any(claim.runtime is name for claim in self._ledger)
        return name is not RuntimeName.POD and (is_in_use or RuntimeName.POD not in self.enabled)

    @property
    def health_problem(self) -> str | None:
        return next(filter(None, (self[name].health_problem for name in self.offered)), None)

    async def inspect(self, uid: str | None, name: RuntimeName | None = None) -> list[Workload]:
        """Where the runtime is known, another one's outage does not get in the way."""
        found = []
        for each in [name] if name else self.by_name:
            try:
                found += await self[each].inspect(uid)
            except RuntimeUnavailable:
                if name or each in self.offered:
                    raise
        return [_in_cluster_time(each, skew) for each in found] if (skew := clock.skew) else found

    async def refresh(self) -> None:
        async with self._refreshing:
            try:
                self.snapshot, self.outage = await self.inspect(None), None
            except RuntimeUnavailable as error:
                self.outage = str(error)
                raise
