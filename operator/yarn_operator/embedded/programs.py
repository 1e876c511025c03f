"""Finds etcd and the Kubernetes programs: in the admin's folder, or from conda-forge, once, into the user's cache."""

import fcntl
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import rattler
from rattler.install import InstallerReporter

from yarn_operator.embedded import proxies
from yarn_operator.embedded.versions import (
    KUBERNETES_VERSION,
    NEW_LAB_ETCD,
    Versions,
    check_can_open,
    etcd_for,
    kubernetes_for,
)
from yarn_operator.support.errors import UserError
from yarn_operator.support.state_folder import write_private

CHANNEL = "conda-forge"
NEEDED = ("etcd", "etcdctl", "kube-apiserver", "kube-controller-manager", "kubectl")
_ADVICE = "set HTTPS_PROXY, name a --mirror, or bring the programs with --programs DIR"


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "yarn-operator")


def _without_passwords(text: str) -> str:
    return re.sub(r"(?<=://)[^/@\s]+@", "", text)


@contextmanager
def _downloading(channel: str) -> Iterator[None]:
    os.environ.update(proxies.bypassing())  # for a mirror on loopback; rattler reads no other proxy settings
    try:
        yield
    except Exception as error:  # rattler's errors share no base class
        raise UserError(_without_passwords(f"cannot download from {channel} ({error}): {_ADVICE}")) from None


async def fetch(name: str, packages: Sequence[str], channel: str = CHANNEL) -> Path:
    """The folder that holds the installed packages."""
    prefix = cache_folder() / name
    prefix.mkdir(parents=True, exist_ok=True)
    with (prefix / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / "complete").exists():
            print(f"Downloading {', '.join(packages)} into {prefix}; this happens once.", file=sys.stderr, flush=True)
            with _downloading(channel):
                records = await rattler.solve([channel], packages, virtual_packages=rattler.VirtualPackage.detect())
                progress = _Progress(records)  # type: ignore[abstract]  # the other callbacks may be left out
                await rattler.install(records, prefix, execute_link_scripts=False, reporter=progress)
            (prefix / "complete").touch()
    return prefix


class _Progress(InstallerReporter):
    """A line for each tenth, which reads as well in a log as on a terminal."""

    def __init__(self, records: Sequence[rattler.RepoDataRecord]) -> None:
        self._total = sum(record.size or 0 for record in records) or 1
        self._received: dict[int, int] = {}
        self._tenths = 0

    def on_populate_cache_start(self, operation: int, package_name: str) -> int:
        return operation

    def on_download_start(self, cache_entry: int) -> int:
        return cache_entry

    def on_download_progress(self, download_idx: int, progress: int, total: int | None) -> None:
        self._received[download_idx] = progress
        done = sum(self._received.values())
        if (tenths := 10 * done // self._total) > self._tenths:
            self._tenths = tenths
            print(f"  {done / 2**20:.0f} of {self._total / 2**20:.0f} MiB", file=sys.stderr, flush=True)


def _cache_name(kubernetes: str, etcd: str) -> str:
    """Labs from before there was a choice of etcd have their programs under the short name."""
    return f"kubernetes-{kubernetes}" + ("" if etcd == Versions().etcd else f"-etcd-{etcd}")


async def _first_built(kubernetes: str, choices: Sequence[str], channel: str) -> str:
    """The first of these series of etcd that the channel has for this processor. The answer is kept in the cache."""
    if len(choices) == 1 or (cache_folder() / _cache_name(kubernetes, choices[0]) / "complete").exists():
        return choices[0]
    if (answer := cache_folder() / f"etcd-among-{'-'.join(choices)}").exists():
        return answer.read_text()
    with _downloading(channel):
        found = await rattler.Gateway().query([channel], [rattler.Subdir.current()], ["etcd"], recursive=False)
    built = {".".join(str(record.version).split(".")[:2]) for records in found for record in records}
    if not (series := next((each for each in choices if each in built), None)):
        missing = f"{_without_passwords(channel)} has no etcd {' or '.join(choices)} for {rattler.Subdir.current()}"
        raise UserError(f"{missing}: name another --mirror, or bring the programs with --programs DIR")
    answer.parent.mkdir(parents=True, exist_ok=True)
    write_private(answer, series.encode())
    return series


async def kubernetes_programs(
    version: str = KUBERNETES_VERSION, etcd_choices: Sequence[str] = NEW_LAB_ETCD, channel: str = CHANNEL
) -> Path:
    """The folder that holds etcd, kube-apiserver, kube-controller-manager and kubectl."""
    etcd = await _first_built(version, etcd_choices, channel)
    packages = [f"etcd {etcd}.*", f"kubernetes-server {version}.*", f"kubernetes-client {version}.*"]
    return await fetch(_cache_name(version, etcd), packages, channel) / "bin"


def _series_of(program: Path) -> str:
    try:
        done = subprocess.run([program, "--version"], env={}, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise UserError(f"cannot run {program} ({error.strerror}): it must be built for this host") from None
    if not (match := re.search(r"^(?:etcd Version: |Kubernetes v)([0-9]+\.[0-9]+)", done.stdout, re.MULTILINE)):
        raise UserError(f"`{program} --version` names no version: {(done.stdout + done.stderr).strip()[:200]}")
    return match[1]


def versions_in(programs: Path) -> Versions:
    return Versions(etcd=_series_of(programs / "etcd"), kubernetes=_series_of(programs / "kube-apiserver"))


def snapshot_tool(programs: Path, versions: Versions) -> Path:
    """The program that restores a snapshot."""
    return programs / ("etcdctl" if versions.etcd == "3.4" else "etcdutl")


def _require(*programs: Path) -> None:
    if missing := [each.name for each in programs if not (each.is_file() and os.access(each, os.X_OK))]:
        raise UserError(f"{programs[0].parent} lacks these programs, or they are not executable: {', '.join(missing)}")


@dataclass(frozen=True)
class Source:
    """Where programs come from: --programs, else --mirror, else conda-forge."""

    folder: Path | None = None
    mirror: str | None = None

    async def programs_for(self, data: Versions | None, is_snapshot: bool = False) -> Path:
        """A folder of programs that can open data of these versions. A new lab has none."""
        if self.folder:
            programs = self.folder.resolve()
        else:
            etcd_choices = etcd_for(data, is_snapshot)
            programs = await kubernetes_programs(kubernetes_for(data), etcd_choices, self.mirror or CHANNEL)
        _require(*(programs / name for name in NEEDED))
        check_can_open(versions := versions_in(programs), data, is_snapshot)
        _require(snapshot_tool(programs, versions))
        return programs
