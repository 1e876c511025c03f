"""The OCI config of a host process: it shares all of the host but its devices and IPC, and has no privileges."""

import os
import pwd
import stat
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from yarn_operator.agent.admission.policy import Permitted
from yarn_operator.agent.errors import LaunchError
from yarn_operator.agent.runtimes.base import Launch
from yarn_operator.agent.runtimes.init import job_folder
from yarn_operator.agent.runtimes.limits import CPU_PERIOD, cpu_quota, memory_limit, oom_score_adjustment, process_limit
from yarn_operator.agent.runtimes.process.supervisor import INIT_FOLDER, SHM_FOLDER, SPARE_MOUNT_POINT, SPARE_ROOT
from yarn_operator.api.base import Json
from yarn_operator.api.quantity import CPU, MEMORY
from yarn_operator.api.runtime_spec import DeviceRuntimeSpec, MountVolumeSpec

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
HOST_DEV = "/dev"
# For a uid with no home. Were that /tmp, a colleague could plant dotfiles and Python packages in it.
SCRATCH_HOME = f"{INIT_FOLDER}/home"
Number = tuple[str, int, int]


def _number(path: str) -> Number | None:
    with suppress(OSError):
        info = Path(path).stat()
        if stat.S_ISCHR(info.st_mode) or stat.S_ISBLK(info.st_mode):
            return "c" if stat.S_ISCHR(info.st_mode) else "b", os.major(info.st_rdev), os.minor(info.st_rdev)
    return None


def _host_nodes() -> Iterator[str]:
    for folder, subfolders, files in os.walk(HOST_DEV):
        subfolders[:] = [name for name in subfolders if name not in ("shm", "mqueue", "hugepages", "pts")]
        yield from (str(path) for name in files if not (path := Path(folder, name)).is_symlink())


def _device_rules(spec: DeviceRuntimeSpec, managed_paths: Collection[str]) -> list[Json]:
    """A list of what is allowed, not of what is denied, so that a device that appears later is denied too."""
    managed = set(map(_number, managed_paths))
    allowed = {number: "rw" for path in _host_nodes() if (number := _number(path)) and number not in managed}
    for mount in spec.device_mounts:
        if (number := _number(mount.host_path)) is None:
            raise LaunchError("StartFailed", f"{mount.host_path} is not a device node")
        allowed[number] = mount.permission
    rules = [{"allow": True, "type": k, "major": a, "minor": b, "access": how} for (k, a, b), how in allowed.items()]
    return [{"allow": False, "access": "rwm"}, *rules]


def _mounts(shm_bytes: int, init_mounts: Sequence[MountVolumeSpec]) -> list[Json]:
    """The root is the host's own, which the supervisor binds. Without a mount at /dev, runc would fill that anew."""
    shm = ["nosuid", "nodev", "mode=1777", f"size={shm_bytes}"]
    mounts: list[Json] = [
        {"destination": HOST_DEV, "type": "bind", "source": HOST_DEV, "options": ["rbind", "rslave"]},
        {"destination": SHM_FOLDER, "type": "tmpfs", "source": "shm", "options": shm},
        {"destination": INIT_FOLDER, "type": "tmpfs", "source": "init", "options": ["mode=755"]},
        {"destination": SPARE_MOUNT_POINT, "type": "bind", "source": SPARE_ROOT, "options": ["rbind", "rslave"]},
    ]
    for each in init_mounts:
        options = ["bind", "ro" if each.read_only else "rw"]
        mounts.append({"destination": each.mount_path, "type": "bind", "source": each.host_path, "options": options})
    return mounts


def environment(permitted: Permitted, spec: DeviceRuntimeSpec) -> dict[str, str]:
    container = permitted.container
    env = {"PATH": DEFAULT_PATH, "HOME": "/"} | permitted.default_env
    if person := permitted.person:
        env |= {"HOME": SCRATCH_HOME, "USER": person.name}
    with suppress(KeyError):
        account = pwd.getpwuid(container.run_as_user or 0)
        env |= {"HOME": account.pw_dir, "USER": account.pw_name}
    if permitted.home:
        env["HOME"] = permitted.home
    return env | {each.name: each.value for each in container.env} | spec.envs


def oci_config(
    name: str, rootfs: Path, launch: Launch, permitted: Permitted, init_mounts: Sequence[MountVolumeSpec]
) -> Json:
    container, spec, amounts, managed = permitted.container, launch.spec, launch.amounts, launch.managed_paths
    env = job_folder.hide_loader_variables(environment(permitted, spec))
    resources: Json = {"devices": _device_rules(spec, managed), "pids": {"limit": process_limit(launch.max_processes)}}
    if CPU in amounts:
        resources["cpu"] = {"period": CPU_PERIOD, "quota": cpu_quota(amounts[CPU])}
    if MEMORY in amounts:
        resources["memory"] = dict.fromkeys(("limit", "swap"), memory_limit(amounts[MEMORY]))
    return {
        "ociVersion": "1.0.2",
        "root": {"path": str(rootfs)},
        "mounts": _mounts(permitted.shm_bytes, init_mounts),
        "process": {
            "args": job_folder.command(INIT_FOLDER) + container.command + container.args,
            "cwd": "/",  # runc would make a missing folder as root, so the init enters it
            "env": [f"{key}={value}" for key, value in env.items()],
            "user": {"uid": container.run_as_user, "gid": container.run_as_group, "additionalGids": permitted.groups},
            "oomScoreAdj": oom_score_adjustment(amounts),
            "noNewPrivileges": True,
            "capabilities": {"bounding": [], "effective": [], "permitted": []},
        },
        "linux": {
            "namespaces": [{"type": "mount"}, {"type": "ipc"}],
            "rootfsPropagation": "rslave",
            "cgroupsPath": f"/{name}",
            "resources": resources,
        },
    }
