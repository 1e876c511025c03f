"""Creates and starts the container of one attempt."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path

import aiodocker
from aiodocker.containers import DockerContainer

from yarn_operator.agent.admission import pod_security
from yarn_operator.agent.admission.mount_guard import Guarded, MountGuard
from yarn_operator.agent.admission.policy import Permitted
from yarn_operator.agent.admission.submounts import submounts
from yarn_operator.agent.config import AgentConfig
from yarn_operator.agent.errors import ImageGone, LaunchError
from yarn_operator.agent.node.host_files import HostFiles
from yarn_operator.agent.node.machine import interface_with
from yarn_operator.agent.runtimes.base import Chunk, Launch, LogRequest
from yarn_operator.agent.runtimes.docker import labels, libraries
from yarn_operator.agent.runtimes.docker.accounts import Accounts
from yarn_operator.agent.runtimes.docker.client import CONFLICT, docker_call
from yarn_operator.agent.runtimes.docker.command import INIT_FOLDER, init_job
from yarn_operator.agent.runtimes.docker.config import UNLIMITED_MEMLOCK, create_body, mount
from yarn_operator.agent.runtimes.docker.image_files import ImageFiles
from yarn_operator.agent.runtimes.docker.networks import Network, Networks
from yarn_operator.agent.runtimes.docker.private_images import PrivateImages
from yarn_operator.agent.runtimes.docker.streams import container_logs
from yarn_operator.agent.runtimes.init.job_folder import InitProgram, JobFolder
from yarn_operator.api.base import Json
from yarn_operator.api.container import Mount
from yarn_operator.support.addresses import LOOPBACK
from yarn_operator.support.threads import in_own_thread

log = logging.getLogger(__name__)

FILESYSTEM_SECONDS = 30


async def _discard(container: DockerContainer) -> None:
    async with docker_call():
        await container.delete(force=True, v=True)


class Starter:
    def __init__(
        self,
        client: aiodocker.Docker,
        node: str,
        state_dir: Path,
        config: AgentConfig,
        init: InitProgram,
        files: HostFiles,
        networks: Networks,
        private_images: PrivateImages,
    ) -> None:
        self._client, self._node, self._config, self._init = client, node, config, init
        self._files, self._networks, self._private_images = files, networks, private_images
        self._image_files = ImageFiles(client, node)
        self._accounts = Accounts(self._image_files, state_dir / "accounts")
        self._mounts = MountGuard(state_dir, config, files)
        self._may_lock_memory = True  # until Docker refuses

    async def start(self, launch: Launch, folder: JobFolder, is_live: Callable[[str], Awaitable[bool]]) -> None:
        async with docker_call("VolumeFailed"):
            for volume in launch.spec.volume_specs:
                if volume.operation == "create":
                    await self._client.volumes.create({"Name": volume.name, "Driver": volume.driver})
        if launch.permitted is None:
            return
        permitted = await self._with_submounts(launch, launch.permitted)
        async with self._networks.kept():
            with self._mounts.guarding(permitted, launch.owner.uid) as guarded:
                container_id = await self._create_and_start(launch, guarded, folder)
        if not await folder.has_started(lambda: is_live(container_id)):
            async with docker_call():
                output = [each async for each in container_logs(self._client, container_id, LogRequest(tail=3))]
            last_words = b"".join(each.data for each in output if isinstance(each, Chunk)).decode(errors="replace")
            raise LaunchError("StartFailed", f"its init ended before its program began: {last_words}", may_pass=True)

    async def _with_submounts(self, launch: Launch, permitted: Permitted) -> Permitted:
        container = permitted.container
        of_plugins = [
            Mount.model_construct(host_path=each.host_path, mount_path=each.mount_path, read_only=each.read_only)
            for each in launch.spec.volume_mounts
            if each.host_path.startswith("/") and not each.supplied_by_runtime
        ]
        try:
            async with asyncio.timeout(FILESYSTEM_SECONDS):
                below = await in_own_thread(lambda: submounts(container.mounts + of_plugins, self._files))
        except TimeoutError:
            message = "a filesystem below a read-only mount does not answer: an admin must repair or unmount it"
            raise LaunchError("MountDelayed", message, transient=True) from None
        return replace(permitted, container=container.but(mounts=container.mounts + below))

    async def _create_and_start(self, launch: Launch, guarded: Guarded, folder: JobFolder) -> str:
        lock_memory, wanted = bool(launch.devices) and self._may_lock_memory, guarded.permitted.container
        image = await self._private_images.find(wanted.image)
        if image is None or not await self._private_images.may_run(image, launch.namespace_uid):
            raise ImageGone(wanted.image)
        network = None
        if launch.namespace_uid and not wanted.host_network:
            network = await self._networks.ensure(launch.owner.namespace, launch.namespace_uid)
            if wanted.ports and not interface_with(network.gateway):
                # As under kind, Docker is outside the node's network namespace, so it lacks the node's address.
                launch = replace(launch, port_address=LOOPBACK)
        async with docker_call("StartFailed"):
            body = await self._body(launch, guarded.permitted, folder, image, network)
            body["HostConfig"]["Ulimits"] = [UNLIMITED_MEMLOCK] if lock_memory else None
            try:
                container = await self._client.containers.create(body, name=labels.name_of(self._node, launch.owner))
            except aiodocker.DockerError as error:
                if error.status != CONFLICT:
                    folder.delete()
                raise
            if (await container.show())["Image"] != image["Id"]:
                raise ImageGone(wanted.image)
        guarded.check()
        try:
            async with docker_call("StartFailed"):
                await container.start()
        except LaunchError as error:
            if lock_memory and "rlimit" in str(error):
                log.warning("This host does not let Docker lift the limit on locked memory, so jobs get its hard limit")
                self._may_lock_memory = False
            elif network is None or network == await self._networks.find(launch.namespace_uid):
                raise  # otherwise another agent of this engine has just removed the network as unused
            await _discard(container)
            return await self._create_and_start(launch, guarded, folder)
        try:
            guarded.check()
        except LaunchError:
            await _discard(container)
            raise
        return container.id

    async def _body(
        self, launch: Launch, permitted: Permitted, folder: JobFolder, image: Json, network: Network | None
    ) -> Json:
        runtimes = (await self._client.system.info())["Runtimes"] if launch.spec.container_runtime else ()
        if permitted.person:
            permitted = await self._accounts.add_to(permitted, permitted.person, image["Id"])
        settings = image.get("Config") or {}
        job = init_job(permitted, settings, bool(launch.devices), self._config.max_log_bytes)
        init_mounts = await folder.create(job, self._init, INIT_FOLDER)
        body = create_body(self._node, launch, permitted, settings, runtimes, job, init_mounts, network)
        user = body["User"] or settings.get("User") or "0"
        pod_security.check_user(user, permitted.level)
        mounts = body["HostConfig"]["Mounts"]
        # Root's init copies these in, as ldconfig could not replace a mount. No other user can run ldconfig.
        is_root = user.partition(":")[0] in ("0", "root")
        for path, content in (
            await libraries.loader_files(self._image_files, image["Id"], mounts, launch.spec)
        ).items():
            file = folder.add_file(path, content)
            if not is_root:
                mounts.append(mount(str(file), path, read_only=True))
        return body
