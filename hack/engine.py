"""Runs a command with a Docker engine: the one that answers or, as root on Debian, a private one for its duration."""

import fcntl
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from yarn_operator.embedded.programs import cache_folder

PACKAGES = ["docker.io", "containerd", "runc"]
START_SECONDS = 60
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
SIOCBRADDBR, SIOCBRDELBR, SIOCSIFFLAGS = 0x89A0, 0x89A1, 0x8914


def engine_host(env: dict[str, str]) -> str | None:
    """The address of the engine that answers, if one does."""
    ask = ["docker", "context", "inspect", "--format", "{{.Endpoints.docker.Host}}"]
    try:
        subprocess.run(["docker", "version"], env=env, capture_output=True, check=True)
        return env.get("DOCKER_HOST") or subprocess.check_output(ask, env=env, text=True).strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def can_run_private_engine() -> bool:
    return os.geteuid() == 0 and Path("/etc/debian_version").exists()


def unpack_packages() -> Path:
    """Debian's packages, in the cache folder. Nothing is installed, and apt's own lists stay as they are."""
    folder = cache_folder() / "docker"
    if not (folder / "complete").exists():
        print(f"Unpacking {', '.join(PACKAGES)} into {folder}", file=sys.stderr, flush=True)
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as work:
            private = [f"-oDir::State::Lists={work}", f"-oDir::Cache={work}", "-oAPT::Sandbox::User=root", "-qq"]
            subprocess.run(["apt-get", *private, "update"], check=True)
            # From Debian 13, the client is a package of its own.
            client = subprocess.run(["apt-cache", *private, "show", "docker-cli"], capture_output=True).stdout
            wanted = [*PACKAGES, *(["docker-cli"] if client else [])]
            subprocess.run(["apt-get", *private, "download", *wanted], cwd=work, check=True)
            for package in Path(work).glob("*.deb"):
                subprocess.run(["dpkg-deb", "--extract", package, folder], check=True)
        (folder / "complete").touch()
    return folder


@contextmanager
def own_bridge() -> Iterator[str]:
    """Without one, dockerd would take over or delete the host's docker0."""
    name = f"yarn{os.getpid()}"
    request = struct.pack("16s24x", name.encode())
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCBRADDBR, request)
        try:
            yield name
        finally:
            fcntl.ioctl(control, SIOCSIFFLAGS, request)  # down, or it cannot be deleted
            fcntl.ioctl(control, SIOCBRDELBR, request)


@contextmanager
def private_engine(flags: Sequence[str] = ()) -> Iterator[dict[str, str]]:
    """The environment that leads to the engine. It leaves the firewall alone, so its containers have no way out."""
    programs = unpack_packages()
    work = Path(tempfile.mkdtemp(prefix="yarn-docker-"))
    path = [*(str(programs / each) for each in ("usr/bin", "usr/sbin")), os.environ["PATH"], "/usr/sbin"]
    env = {**os.environ, "PATH": os.pathsep.join(path), "DOCKER_HOST": f"unix://{work}/docker.sock"}
    (work / "daemon.json").write_text("{}")
    with own_bridge() as bridge, (work / "log").open("w") as log:
        command = [
            "dockerd",
            f"--host={env['DOCKER_HOST']}",
            f"--config-file={work}/daemon.json",
            f"--data-root={work}/data",
            f"--exec-root={work}/run",
            f"--pidfile={work}/pid",
            f"--containerd-namespace={bridge}",
            f"--containerd-plugins-namespace={bridge}-plugins",
            f"--bridge={bridge}",
            "--iptables=false",
            "--ip-forward=false",
            *flags,
        ]
        daemon = subprocess.Popen(command, env=env, stdout=log, stderr=log, start_new_session=True)
        try:
            deadline = time.monotonic() + START_SECONDS
            while not engine_host(env):
                if daemon.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"The private Docker engine did not start:\n{(work / 'log').read_text()[-2000:]}")
                time.sleep(0.2)
            yield env
        finally:
            if daemon.poll() is None:  # the bridges of its networks would outlive it
                listed = subprocess.run(["docker", "ps", "--all", "--quiet"], env=env, capture_output=True, text=True)
                for words in (["rm", "--force", *listed.stdout.split()], ["network", "prune", "--force"]):
                    subprocess.run(["docker", *words], env=env, capture_output=True)
            daemon.terminate()
            daemon.wait()
            for line in reversed(Path("/proc/mounts").read_text().splitlines()):
                if (point := line.split()[1]).startswith(f"{work}/"):
                    subprocess.run(["umount", point], check=True)
            shutil.rmtree(work)


def run(command: Sequence[str], env: dict[str, str]) -> int:
    """Lets the command clean up after itself when we are told to stop."""
    child = subprocess.Popen(command, env=env, start_new_session=True)
    for each in STOP_SIGNALS:
        signal.signal(each, lambda *_: child.send_signal(signal.SIGINT))
    return child.wait()


def main(command: Sequence[str]) -> int:
    for each in STOP_SIGNALS:
        signal.signal(each, lambda number, _: sys.exit(128 + number))
    if host := engine_host(dict(os.environ)):
        return run(command, {**os.environ, "DOCKER_HOST": host})
    if not can_run_private_engine():
        sys.exit(
            "No Docker engine answers: install one (https://docs.docker.com/engine/install/) and let this user use it."
        )
    print("No Docker engine answers, so a private one runs for as long as this command does.", file=sys.stderr)
    with private_engine() as env:
        return run(command, env)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
