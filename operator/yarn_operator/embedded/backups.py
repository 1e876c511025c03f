"""A backup of `up` is a gzipped tar of etcd's snapshot, the keys, and up.json, whose version is the backup's."""

import gzip
import os
import re
import shutil
import tarfile
import tempfile
import zlib
from datetime import UTC, datetime
from pathlib import Path

from yarn_operator.embedded.control_plane import etcdctl_flags
from yarn_operator.embedded.etcd import COMMAND_SECONDS, run_tool
from yarn_operator.embedded.lab_file import LAB_FILE, LabFile, read_lab_file
from yarn_operator.embedded.programs import kubernetes_programs
from yarn_operator.support.errors import UserError
from yarn_operator.support.state_folder import is_in_use

SNAPSHOT = "snapshot.db"
CONTENTS = re.compile(r"snapshot\.db|up\.json|pki/[a-z][-a-z]*\.(crt|key)")
NEEDED = {SNAPSHOT, LAB_FILE, "pki/cluster-ca.key", "pki/service-accounts.key"}
DAMAGED = (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile)


def _may_be_replaced(file: Path) -> bool:
    """Only an earlier backup may, or an empty file such as mktemp makes."""
    if not file.is_file():
        return not file.exists()
    try:
        with tarfile.open(file, "r:gz") as tar:
            names = tar.getnames()
    except DAMAGED:
        return file.stat().st_size == 0
    return NEEDED.issubset(names) and all(map(CONTENTS.fullmatch, names))


async def back_up(folder: Path, file: Path) -> None:
    lab, file = read_lab_file(folder), file.resolve()
    if not (lab and lab.etcd_port and is_in_use(folder)):
        raise UserError(f"no `up` runs in {folder}: start it, or give its --state-dir")
    if file.is_dir() or not file.parent.is_dir():
        raise UserError(f"cannot write {file}: name a file in a folder that exists")
    if not _may_be_replaced(file):
        raise UserError(f"{file} is not an earlier backup, so it stays: name another file, or remove it")
    programs = lab.programs or await kubernetes_programs(lab.versions.kubernetes, [lab.versions.etcd])
    with tempfile.TemporaryDirectory(dir=file.parent, prefix=".yarn-backup-") as scratch:
        snapshot, draft = Path(scratch, SNAPSHOT), Path(scratch, "draft")
        flags = [*etcdctl_flags(folder, lab), f"--command-timeout={COMMAND_SECONDS}s"]
        await run_tool(programs / "etcdctl", "snapshot", "save", snapshot, *flags)
        draft.touch(mode=0o600)
        with draft.open("wb") as output:
            with tarfile.open(fileobj=output, mode="w:gz") as tar:
                tar.add(snapshot, SNAPSHOT)
                for path in (folder / LAB_FILE, *sorted(folder.glob("pki/*"))):
                    if CONTENTS.fullmatch(name := str(path.relative_to(folder))):
                        tar.add(path, name)
            output.flush()
            os.fsync(output.fileno())
        draft.replace(file)


def unpack(file: Path, into: Path) -> tuple[LabFile, datetime]:
    """Returns the backup's up.json, and when its snapshot was taken."""
    (into / "pki").mkdir(mode=0o700)
    times = {}
    try:
        with tarfile.open(file) as tar:
            for member in tar:
                if member.isfile() and CONTENTS.fullmatch(member.name) and (source := tar.extractfile(member)):
                    (into / member.name).touch(mode=0o600)
                    with (into / member.name).open("wb") as target:
                        shutil.copyfileobj(source, target)
                    times[member.name] = member.mtime
    except DAMAGED:
        raise UserError(f"{file} is damaged, or is not from `yarn-operator backup`") from None
    if not (NEEDED.issubset(times) and (lab := read_lab_file(into))):
        raise UserError(f"{file} is not whole, or is not from `yarn-operator backup`")
    return lab, datetime.fromtimestamp(times[SNAPSHOT], UTC)
