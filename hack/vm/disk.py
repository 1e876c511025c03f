"""Makes the guest's disk. The system is built once and cached; each disk gets the current source tree."""

import asyncio
import fcntl
import hashlib
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from yarn_operator.embedded.programs import cache_folder, kubernetes_programs

HERE = Path(__file__).parent
ROOT = HERE.parents[1]


def _run(*command: str | Path) -> None:
    subprocess.run(command, check=True)


def _system(cache: Path) -> Path:
    """The guest's root folder. It is built again when its script or the project's dependencies change."""
    script, constraints = HERE / "build-system", ROOT / "constraints.txt"
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    digest = hashlib.sha256("\0".join([script.read_text(), constraints.read_text(), *dependencies]).encode())
    root, made_from = cache / "root", cache / "made-from"
    if not made_from.exists() or made_from.read_text() != digest.hexdigest():
        print(f"Building the guest's system in {root}; this takes some minutes.", file=sys.stderr, flush=True)
        made_from.unlink(missing_ok=True)
        # An interrupted debootstrap can leave /proc and /sys mounted in the folder.
        _run("rm", "-rf", "--one-file-system", root)
        _run(script, root, f"--constraint={constraints}", *dependencies)
        made_from.write_text(digest.hexdigest())
    return root


def _install_product(root: Path) -> None:
    """Installs it from outside, as pip is slow under emulation. The guest cannot download `up`'s programs."""
    shutil.rmtree(wheels := root / "wheels", ignore_errors=True)
    _run("pip", "wheel", "--quiet", "--no-deps", f"--wheel-dir={wheels}", ROOT)
    (wheel,) = wheels.iterdir()
    options = ["--quiet", "--no-index", "--no-deps", "--force-reinstall"]
    _run("chroot", root, "/opt/yarn/bin/pip", "install", *options, f"/wheels/{wheel.name}")
    programs = asyncio.run(kubernetes_programs()).parent
    _run("rm", "-rf", root / "opt/programs", root / "root/.cache/yarn-operator")
    _run("cp", "--archive", programs, root / "opt/programs")


def make_disk(folder: Path) -> None:
    """Writes what `Guest` boots from into the folder: disk, kernel, initrd, key and busybox."""
    (cache := cache_folder() / "vm").mkdir(parents=True, exist_ok=True)
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        root = _system(cache)
        _install_product(root)
        _run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key")
        _run("install", "-D", "--mode=600", folder / "key.pub", root / "root/.ssh/authorized_keys")
        for name, path in {"kernel": "vmlinuz", "initrd": "initrd.img", "busybox": "usr/bin/busybox"}.items():
            shutil.copy(root / path, folder / name)
        _run("mkfs.ext4", "-q", "-d", root, folder / "disk", "8G")
