"""The stream of work: users who each submit, wait for the end or delete, and submit again."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from math import inf
from random import Random

from fault_run.history import GPU, History, Job, Json
from fault_run.recorder import Recorder
from fault_run.rig import NODES, Rig
from fault_run.waiting import Stuck, until
from image import IMAGE

VERSION = "yarn-operator.dev/v1alpha1"
API = f"/apis/{VERSION}"
GUARANTEES = {"vision": 6, "speech": 4, "urgent": 4, "resident": len(NODES)}
FOR_EVER = 10**6


class Load:
    def __init__(self, rig: Rig, recorder: Recorder, history: History, seed: int) -> None:
        self.ending = False
        self.residents: dict[str, str] = {}  # by node
        self._rig = rig
        self._recorder = recorder
        self._jobs = history.jobs
        self._seed = seed
        self._home = f"{API}/namespaces/{rig.namespace}"

    async def run(self) -> None:
        """Returns once `ending` is set and all the work has ended."""
        await until("a namespace", partial(self._create, "/api/v1", "Namespace", self._rig.namespace))
        for queue, gpus in GUARANTEES.items():
            spec: Json = {"capacity": [{"guaranteed": {GPU: gpus}}], "preemption": {"protected": queue == "resident"}}
            spec["requeueWhenNodeLost"] = True  # the checker excuses a second copy only where a node was Lost
            await until("a queue", partial(self._create, API, "YarnQueue", queue, spec))
        async with asyncio.TaskGroup() as group:
            for node in NODES:
                group.create_task(self._keep_resident(node))
            await until("the first jobs", lambda: all(map(self.running_resident, NODES)))
            for turn, users in ((self._short, 13), (self._long, 2), (self._gang, 2), (self._urgent, 1)):
                for user in range(users):
                    group.create_task(self._repeat(f"{turn.__name__.strip('_')}{user}", turn))

    def running_resident(self, node: str) -> Json | None:
        name = self.residents.get(node, "")
        status = self._recorder.statuses.get(name, {})
        return status if status.get("phase") == "Running" and self._jobs[name].deleted_at is None else None

    async def delete(self, *names: str) -> None:
        for name in names:
            self._jobs[name].deleted_at = self._jobs[name].deleted_at or time.time()
        for name in names:
            await until("a delete", partial(self._rig.ask, "DELETE", f"{self._home}/deviceallocations/{name}"))

    async def _keep_resident(self, node: str) -> None:
        """The week-long job of each node, which every fault finds running."""
        here = [{"key": "node", "operator": "In", "values": [node]}]
        for number in itertools.takewhile(lambda _: not self.ending, itertools.count()):
            name = self.residents[node] = f"{node}-{number}"
            await self._submit(name, Job("resident", 1), FOR_EVER, nodeAttributes=here)
            await until("the end", lambda: self.ending or self._ended(self.residents[node]), inf)
            await self.delete(name)

    async def _repeat(self, user: str, turn: Callable[[str, Random], Awaitable[None]]) -> None:
        chance = Random(f"{self._seed} {user}")
        for number in itertools.takewhile(lambda _: not self.ending, itertools.count()):
            await turn(f"{user}-{number}", chance)

    async def _short(self, name: str, chance: Random) -> None:
        job = Job(chance.choice(["vision", "speech"]), chance.choice([1, 1, 1, 2]))
        await self._submit(name, job, chance.uniform(0, 0.5))
        await self._finish([name], patience=chance.uniform(0, 4) if chance.random() < 0.1 else inf)

    async def _long(self, name: str, chance: Random) -> None:
        await self._submit(name, Job(chance.choice(["vision", "speech"]), 2), FOR_EVER, deaf=chance.random() < 0.5)
        deadline = time.monotonic() + chance.uniform(5, 20)
        await until("its time", lambda: self.ending or time.monotonic() > deadline)
        await self.delete(name)

    async def _urgent(self, name: str, chance: Random) -> None:
        """Its queue is otherwise idle, so it finds its share lent out."""
        await self._submit(name, Job("urgent", chance.randint(3, 4)), 0)
        await self._finish([name])
        with suppress(Stuck):
            await until("the end", lambda: self.ending, chance.uniform(2, 10))

    async def _gang(self, gang: str, chance: Random) -> None:
        queue, members = chance.choice(["vision", "speech"]), [f"{gang}-{i}" for i in range(chance.randint(2, 3))]
        spec = {"queue": queue, "minMembers": len(members), "maxPerNode": chance.choice([1, 3])}
        await until("an application", partial(self._create, self._home, "YarnApplication", gang, spec))
        for name in members:
            await self._submit(name, Job(queue, 1, gang), chance.uniform(2, 5), application=gang)
        await self._finish(members, patience=chance.uniform(0, 4) if chance.random() < 0.1 else inf)
        await until("a delete", partial(self._rig.ask, "DELETE", f"{self._home}/yarnapplications/{gang}"))

    def _ended(self, name: str) -> bool:
        phase = self._recorder.statuses.get(name, {}).get("phase")
        return name in self._recorder.removed or phase in ("Succeeded", "Failed")

    async def _finish(self, names: list[str], patience: float = inf) -> None:
        try:
            await until("its end", lambda: all(map(self._ended, names)), patience)
        except Stuck:
            await self.delete(*names)

    async def _submit(self, name: str, job: Job, seconds: float, deaf: bool = False, **more: object) -> None:
        # It exits with 0 on SIGTERM, which must not pass for success; or it is deaf, and has to be killed.
        script = f"trap '{'' if deaf else 'exit 0'}' TERM; sleep {seconds:.2f} & wait"
        # The host's network, as making one takes most of a container's start.
        container = {"image": IMAGE, "command": ["sh", "-c", script], "hostNetwork": True}
        container |= {"imagePullPolicy": "Never", "terminationGracePeriodSeconds": 1}
        spec = {"resources": {GPU: job.gpus}, "queue": job.queue, "container": container, "ttlSecondsAfterFinished": 1}
        self._jobs[name], job.seconds = job, round(seconds, 2)
        create = partial(self._create, self._home, "DeviceAllocation", name, spec | more)
        await until("a submission", lambda: name in self._recorder.statuses or create())

    async def _create(self, scope: str, kind: str, name: str, spec: Json | None = None) -> Json | None:
        body = {"apiVersion": VERSION if spec else "v1", "kind": kind, "metadata": {"name": name}, "spec": spec or {}}
        return await self._rig.ask("POST", f"{scope}/{kind.lower()}s", body)
