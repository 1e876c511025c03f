"""A backup of `up` is a gzipped tar of etcd's snapshot, the keys, and up.json, whose version is the backup's."""

import os
import re
import shutil
import subprocess
import tarfile
import tempfile
import zlib
from datetime import datetime
from pathlib import Path

from yarn_operator.api.names import IDENTITY_CONFIG_MAP
from yarn_operator.embedded.control_plane import Listener, control_plane, etcdctl_flags
from yarn_operator.embedded.programs import kubernetes_programs
from yarn_operator.kube.identity import cluster_identity
from yarn_operator.kube.leases import leases_path
from yarn_operator.support.errors import UserError
from yarn_operator.support.state_folder import is_in_use, read_versioned

SNAPSHOT = "snapshot.db"
CONTENTS = re.compile(r"snapshot\.db|up\.json|pki/[a-z][-a-z]*\.(crt|key)")
SNAPSHOT_SECONDS = 600


def _etcdctl(programs: Path, *arguments: str | Path) -> None:
    command = [programs / "etcdctl", f"--command-timeout={SNAPSHOT_SECONDS}s", "snapshot", *arguments]
    done = subprocess.run(command, env={"ETCDCTL_API": "3"}, capture_output=True, text=True)
    if done.returncode:
        raise UserError(f"etcd's snapshot cannot be used: {done.stderr.strip().splitlines()[-1]}")


async def back_up(folder: Path, file: Path) -> None:
    listener = read_versioned(Listener, folder / "up.json")
    if not (listener and listener.etcd_port and is_in_use(folder)):
        raise UserError(f"no `up` runs in {folder}: start it, or give its --state-dir")
    if file.is_dir() or not file.parent.is_dir():
        raise UserError(f"cannot write {file}: name a file in a folder that exists")
    with tempfile.TemporaryDirectory(dir=file.parent, prefix=".yarn-backup-") as scratch:
        snapshot, draft = Path(scratch, SNAPSHOT), Path(scratch, "draft")
        _etcdctl(await kubernetes_programs(), "save", snapshot, *etcdctl_flags(folder, listener))
        draft.touch(mode=0o600)
        with draft.open("wb") as output:
            with tarfile.open(fileobj=output, mode="w:gz") as tar:
                tar.add(snapshot, SNAPSHOT)
                for path in (folder / "up.json", *sorted(folder.glob("pki/*"))):
                    if CONTENTS.fullmatch(name := str(path.relative_to(folder))):
                        tar.add(path, name)
            output.flush()
            os.fsync(output.fileno())
        draft.replace(file)


def _unpack(file: Path, into: Path) -> None:
    (into / "pki").mkdir(mode=0o700)
    try:
        with tarfile.open(file) as tar:
            for member in tar:
                if member.isfile() and CONTENTS.fullmatch(member.name) and (source := tar.extractfile(member)):
                    (into / member.name).touch(mode=0o600)
                    with (into / member.name).open("wb") as target:
                        shutil.copyfileobj(source, target)
    except (tarfile.TarError, EOFError, zlib.error):
        raise UserError(f"{file} is damaged, or is not from `yarn-operator backup`") from None
    needed = (SNAPSHOT, "pki/cluster-ca.key", "pki/service-accounts.key")
    if not (all((into / name).exists() for name in needed) and read_versioned(Listener, into / "up.json")):
        raise UserError(f"{file} is not whole, or is not from `yarn-operator backup`")


async def restore(file: Path, folder: Path, namespace: str) -> Path | None:
    """Returns where the data that it replaced has gone."""
    with tempfile.TemporaryDirectory(dir=folder, prefix="restoring-") as scratch:
        _unpack(file, new := Path(scratch))
        programs = await kubernetes_programs()
        _etcdctl(programs, "restore", new / SNAPSHOT, f"--data-dir={new / 'etcd'}")
        # On a port that no agent knows, or one would see the old identity, and stop what the backup lacks.
        (new / "up.json").rename(new / "as-saved.json")
        async with control_plane(programs, new, namespace) as plane:
            if await plane.api.find(identity := f"/api/v1/namespaces/{namespace}/configmaps/{IDENTITY_CONFIG_MAP}"):
                await plane.api.request("DELETE", identity)
            await cluster_identity(plane.api, namespace)
            await plane.api.request("DELETE", leases_path(namespace))  # no node gets work until it is heard from
        (new / "as-saved.json").replace(new / "up.json")

        aside, parts = folder / f"replaced-{datetime.now():%Y-%m-%d-%H%M%S}", ("etcd", "pki", "up.json")
        for name in parts:
            if (folder / name).exists():
                aside.mkdir(mode=0o700, exist_ok=True)
                (folder / name).rename(aside / name)
        for name in reversed(parts):
            (new / name).rename(folder / name)
    return aside if aside.exists() else None
