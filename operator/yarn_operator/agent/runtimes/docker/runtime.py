"""The Docker engine: our own containers to run, and everyone else's to know which devices they hold."""

import asyncio
import json
import logging
import shutil
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import replace
from datetime import datetime
from functools import partial
from pathlib import Path
from signal import Signals

import aiodocker
import aiohttp
from aiodocker.containers import DockerContainer

from yarn_operator.agent.admission.registries import node_logins
from yarn_operator.agent.config import AgentConfig
from yarn_operator.agent.devices.ledger import Owner
from yarn_operator.agent.node.host_files import OWN_FILES, HostFiles
from yarn_operator.agent.runtimes.base import (
    Channel,
    ExitCause,
    Launch,
    Logins,
    LogRequest,
    Notify,
    Output,
    Runtime,
    RuntimeUnavailable,
    Workload,
    WorkloadState,
)
from yarn_operator.agent.runtimes.docker import labels
from yarn_operator.agent.runtimes.docker.client import NOT_FOUND, docker_call
from yarn_operator.agent.runtimes.docker.image_pull import ensure_image
from yarn_operator.agent.runtimes.docker.networks import Networks
from yarn_operator.agent.runtimes.docker.private_images import PrivateImages
from yarn_operator.agent.runtimes.docker.starter import Starter
from yarn_operator.agent.runtimes.docker.streams import attach_to, connect_inside, container_logs, exec_in
from yarn_operator.agent.runtimes.init.job_folder import InitProgram, JobFolder
from yarn_operator.agent.runtimes.init.output import read_output
from yarn_operator.agent.runtimes.init.state import NO_RECORD, exit_of
from yarn_operator.agent.runtimes.own_sockets import connect_to_own
from yarn_operator.agent.runtimes.plain_logs import skipping
from yarn_operator.api.base import Json
from yarn_operator.api.container import Container
from yarn_operator.api.runtime_spec import RuntimeName

log = logging.getLogger(__name__)

LIVE_STATES = ("running", "paused", "restarting")
LIST_SECONDS = 20
CREATE_SECONDS = 600  # a younger folder may be that of a container that is being created
LOST_TRACK = 255  # the exit code that Docker makes up for a container that ended while it was down
MIN_FREE_BYTES = 64 * 2**20


class DockerRuntime(Runtime):
    def __init__(
        self,
        client: aiodocker.Docker,
        node: str,
        state_dir: Path,
        config: AgentConfig,
        init: InitProgram,
        files: HostFiles = OWN_FILES,
    ) -> None:
        self._client, self._node, self._config, self._files = client, node, config, files
        self._folder = state_dir / "containers"
        self._networks, self._private_images = Networks(client, files), PrivateImages(client, state_dir / "pulls")
        self._starter = Starter(client, node, state_dir, config, init, files, self._networks, self._private_images)
        self._known: dict[tuple[str, str], Workload] = {}  # by id, and Docker's word for its state
        self._data_root: str | None = None

    @property
    def is_present(self) -> bool:
        connector = self._client.connector
        return not isinstance(connector, aiohttp.UnixConnector) or Path(connector.path).exists()

    @property
    def health_problem(self) -> str | None:
        with suppress(OSError):
            root = self._data_root
            if root and shutil.disk_usage(self._files.here(self._files.resolve(root))).free < MIN_FREE_BYTES:
                return f"Docker's disk, {root}, is full: free some space, as with `docker image prune`"
        return None

    def _container(self, container_id: str) -> DockerContainer:
        return self._client.containers.container(container_id)

    def _job_folder(self, owner: Owner) -> JobFolder:
        return JobFolder(self._folder / f"{owner.uid}-{owner.attempt}")

    # Looking

    async def _show(self, container_id: str) -> Json | None:
        async with docker_call():
            try:
                return await self._container(container_id).show()
            except aiodocker.DockerError as error:
                if error.status == NOT_FOUND:
                    return None
                raise

    async def _is_live(self, container_id: str) -> bool:
        found = await self._show(container_id)
        return found is not None and found["State"]["Status"] in LIVE_STATES

    async def _inspect(self, container_id: str) -> Workload | None:
        if (found := await self._show(container_id)) is None:
            return None
        state, settings, name = found["State"], found["HostConfig"], found["Name"].removeprefix("/")
        requested = [each for request in settings.get("DeviceRequests") or [] for each in request["DeviceIDs"] or []]
        owner, devices, volumes = labels.read(self._node, name, found["Config"].get("Labels") or {}) or (None, [], [])
        folder = self._job_folder(owner) if owner else None
        record, finished = folder.state if folder else NO_RECORD, datetime.fromisoformat(state["FinishedAt"])
        folder = folder if folder and folder.has_output else None
        ended = exit_of(record, finished, state["ExitCode"], state["OOMKilled"])
        if folder and (ended.cause, ended.code) == (ExitCause.UNRECORDED, LOST_TRACK):
            ended = replace(ended, cause=ExitCause.STOPPED, code=None)
        if state["Status"] in LIVE_STATES:
            stage = WorkloadState.LIVE
        else:  # one that is being removed has the exit code 0 if it never ran
            has_run = record.started and not state["StartedAt"].startswith("0001")
            stage = WorkloadState.ENDED if has_run else WorkloadState.CREATED
        return Workload(
            runtime=RuntimeName.DOCKER,
            id=found["Id"],
            name=name,
            state=stage,
            started=datetime.fromisoformat(state["StartedAt"]),
            finished=finished,
            exit=ended,
            grace_seconds=found["Config"].get("StopTimeout") or 0,
            device_paths=[each["PathOnHost"] for each in settings.get("Devices") or []],
            requested_ids=[each.rpartition("=")[2] for each in requested],
            output_folder=folder.output if folder else None,
            remark=folder.remark if folder else "",
            owner=owner,
            devices=devices,
            volumes_to_delete=volumes,
        )

    async def inspect(self, uid: str | None = None) -> list[Workload]:
        async with docker_call(seconds=LIST_SECONDS):
            filters = json.dumps({"label": [f"{labels.UID}={uid}"]} if uid else {})
            listed = await self._client.containers.list(all=True, filters=filters)
            if self._data_root is None and uid is None:
                self._data_root = (await self._client.system.info())["DockerRootDir"]
                self._sweep({(each["Labels"] or {}).get(labels.UID) for each in listed})
        if uid:
            return [found for each in listed if (found := await self._inspect(each.id)) and found.owner]
        # An ended container may have been started and ended again, but only its being live matters here.
        self._known = {
            key: found
            for each in listed
            if each["State"] in LIVE_STATES or (each["Labels"] or {}).get(labels.NODE) == self._node
            if (found := self._known.get(key := (each.id, each["State"])) or await self._inspect(each.id))
        }
        return list(self._known.values())

    def _sweep(self, uids: set[str | None]) -> None:
        """A container may have been removed by hand, and its allocation deleted, while the agent was down."""
        for folder in self._folder.glob("*-*"):
            with suppress(OSError):
                if folder.name.rpartition("-")[0] not in uids and time.time() - folder.stat().st_mtime > CREATE_SECONDS:
                    JobFolder(folder).delete()

    async def watch(self, notify: Notify) -> None:
        filters = json.dumps({"type": ["container"], "event": ["start", "die", "destroy"]})
        events = self._client.events.subscribe(filters=filters)
        try:
            while event := await events.get():
                notify(event["Actor"]["Attributes"].get(labels.UID))
        finally:
            self._data_root = None
            with suppress(RuntimeUnavailable):
                async with docker_call():
                    await self._client.events.stop()

    # Starting and stopping

    async def prepare(
        self, container: Container, namespace_uid: str, logins: Logins, report: Callable[[str], None]
    ) -> None:
        shared = partial(asyncio.to_thread, node_logins, self._config, self._files, container.image)
        await ensure_image(self._client, self._private_images, container, namespace_uid, logins, shared, report)

    async def start(self, launch: Launch) -> None:
        await self._starter.start(launch, self._job_folder(launch.owner), self._is_live)

    async def signal(self, workload: Workload, number: Signals) -> None:
        job = self._job_folder(workload.owner).job if workload.owner else None
        name = str(job.stop_signal) if job and job.hand_over and number is Signals.SIGTERM else number.name
        async with docker_call():
            try:
                await self._container(workload.id).kill(signal=name)
            except aiodocker.DockerError:
                if await self._is_live(workload.id):
                    raise

    async def destroy(self, workload: Workload) -> None:
        async with docker_call():
            # Not by force: if a start that was cut short has just gone through, Docker refuses, and we look again.
            await self._container(workload.id).delete(v=True)
        if workload.owner:
            self._job_folder(workload.owner).delete()
        for name in workload.volumes_to_delete:
            try:
                async with docker_call():
                    await (await self._client.volumes.get(name)).delete()
            except RuntimeUnavailable as error:
                log.warning("Leaving the volume %s: %s", name, error)

    async def forget(self, uid: str) -> None:
        for folder in self._folder.glob(f"{uid}-*"):
            JobFolder(folder).delete()

    async def tidy(self) -> None:
        await self._private_images.tidy()
        await self._networks.remove_unused()

    # Streams

    def logs(self, workload: Workload, request: LogRequest) -> Output:
        if workload.output_folder:
            return read_output(workload.output_folder, request, partial(self._is_live, workload.id))
        return skipping(container_logs(self._client, workload.id, request), request.offset)

    def exec(
        self, workload: Workload, command: list[str], stdin: bool, tty: bool
    ) -> AbstractAsyncContextManager[Channel]:
        folder = self._job_folder(workload.owner).working_dir if workload.owner and workload.output_folder else None
        return exec_in(self._container(workload.id), command, stdin, tty, folder)

    def attach(self, workload: Workload, offset: int, input_offset: int) -> AbstractAsyncContextManager[Channel]:
        assert workload.owner
        output = self.logs(workload, LogRequest(offset, follow=True, blocking=True))
        return attach_to(self._container(workload.id), self._job_folder(workload.owner), output, input_offset)

    async def connect(self, workload: Workload, port: int) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        network = (await self._container(workload.id).show())["NetworkSettings"]
        if "host" in network["Networks"]:
            return await connect_to_own(workload.id, port)
        return await connect_inside(network, port, self._files)
