"""Writes the history, from Docker's events and from etcd, where the API server's restarts leave no gap in it."""

import asyncio
import json
import re
import time
from base64 import b64decode
from collections.abc import Sequence
from pathlib import Path
from subprocess import DEVNULL, PIPE

import aiohttp

from fault_run.history import Change, Container, History, Json, Remains

LABEL = "yarn-operator.dev/"
PREFIX = "/registry/yarn-operator.dev/"
EVENTS = {"type": ["container"], "event": ["create", "start", "kill", "die", "destroy"]}


class Recorder:
    def __init__(self, history: History, docker: aiohttp.ClientSession, namespace: str, folder: Path) -> None:
        self.revision = 0
        self.statuses: dict[str, Json] = {}
        self.removed: set[str] = set()
        self.nodes: dict[str, Json] = {}
        self._history = history
        self._docker = docker
        self._namespace = namespace
        self._folder = folder
        self._since = time.time()

    async def follow_etcd(self, etcdctl: Sequence[str]) -> None:
        while True:
            watch = [*etcdctl, "watch", "--prefix", PREFIX, f"--rev={self.revision + 1}", "--write-out=json"]
            process = await asyncio.create_subprocess_exec(*watch, stdout=PIPE, stderr=DEVNULL, limit=2**28)
            try:
                while process.stdout and (line := await process.stdout.readline()):
                    answer = json.loads(line)
                    if answer["CompactRevision"]:
                        self._history.broken_streams.append(f"etcd was compacted past revision {self.revision}")
                        self.revision = answer["CompactRevision"]
                    for event in answer["Events"] or ():
                        self._note_write(event["kv"])
            finally:
                if process.returncode is None and not (process.stdout and process.stdout.at_eof()):
                    process.kill()
                await process.wait()

    def _note_write(self, entry: Json) -> None:
        self.revision = entry["mod_revision"]
        plural, *_, name = b64decode(entry["key"]).decode().removeprefix(PREFIX).split("/")
        status = json.loads(b64decode(entry["value"])).get("status", {}) if "value" in entry else {}
        if plural == "yarnnodes":
            self.nodes[name] = status
        elif plural == "deviceallocations":
            self.statuses[name] = status = {k: v for k, v in status.items() if k not in ("conditions", "runtimeSpec")}
            self._history.changes.append(Change(name, entry.get("version", 0), time.time(), status))
            if "value" not in entry:
                self.removed.add(name)

    async def follow_docker(self) -> None:
        query = {"since": f"{self._since:.9f}", "filters": json.dumps(EVENTS)}
        async with asyncio.TaskGroup() as inspections, self._docker.get("/events", params=query) as stream:
            async for line in stream.content:
                event = json.loads(line)
                key, labels = event["Actor"]["ID"], event["Actor"]["Attributes"]
                container = self._history.containers.setdefault(key, Container())
                container.events.append((event["Action"], event["timeNano"] / 1e9))
                if labels.get(f"{LABEL}namespace") == self._namespace:
                    container.job, container.attempt = labels[f"{LABEL}name"], int(labels[f"{LABEL}attempt"])
                if event["Action"] == "create":
                    inspections.create_task(self._inspect(key, container))
        self._history.broken_streams.append("Docker ended its stream of events")

    async def _inspect(self, key: str, container: Container) -> None:
        async with self._docker.get(f"/containers/{key}/json") as answer:
            if answer.ok:
                paths = (each["PathOnHost"] for each in (await answer.json())["HostConfig"]["Devices"] or ())
                ours = re.compile(rf"{re.escape(str(self._folder))}/.*/nvidia\d+")
                container.devices = list(filter(ours.fullmatch, paths))

    def forget_bystanders(self) -> None:
        """Others may use the engine too. Their containers matter only if they had a device of ours."""
        self._history.containers = {key: it for key, it in self._history.containers.items() if it.job or it.devices}

    async def remains(self) -> Remains:
        ours = json.dumps({"label": [f"{LABEL}namespace={self._namespace}"]})
        async with self._docker.get("/containers/json", params={"all": "1", "filters": ours}) as answer:
            containers = [each["Id"] for each in await answer.json()]
        ledgers = {each.parent.name: json.loads(each.read_text()) for each in self._folder.glob("*/ledger.json")}
        return Remains(containers, ledgers, dict(self.nodes))
