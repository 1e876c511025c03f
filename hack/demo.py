"""The walk-through behind hack/demo. Everything that it shows comes from the commands that it prints."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from image import ensure_image
from yarn_operator.plugins import PluginError
from yarn_operator.plugins.nvidia import NvidiaPlugin

NODE = "demo"


def say(text: str) -> None:
    print(f"\n# {text}", flush=True)


def show(*command: str) -> None:
    print(f"$ {shlex.join(command)}", flush=True)
    subprocess.run(command, check=True)


def quietly(*command: str) -> str:
    return subprocess.check_output(command, text=True)


def allocations() -> list[Any]:
    return list(json.loads(quietly("kubectl", "get", "deviceallocations", "-o", "json"))["items"])


def has_real_gpus() -> bool:
    try:
        return bool(NvidiaPlugin().get_devices())
    except PluginError as error:
        say(f"This machine's GPUs cannot be used: {error}")
        return False


@contextmanager
def cluster(folder: Path, flags: list[str]) -> Iterator[None]:
    command = ["yarn-operator", "up", "--node-name", NODE, "--state-dir", str(folder), *flags]
    print(f"$ {shlex.join(command)}", flush=True)
    os.environ.update(KUBECONFIG=str(folder / "kubeconfig"), PATH=f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}")
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as up:
        identity = None
        try:
            for line in up.stdout or ():
                if line.startswith("Ready"):
                    break
                print(line, end="", flush=True)
            else:
                sys.exit(1)
            identity = quietly("kubectl", "get", "-n=yarn-system", "cm/yarn-cluster", "-o=jsonpath={.metadata.uid}")
            yield
        finally:
            up.terminate()
            up.wait()
            ours = f"--filter=label=yarn-operator.dev/cluster={identity}"
            if containers := quietly("docker", "ps", "--all", "--quiet", ours).split():
                quietly("docker", "rm", "--force", *containers)
            quietly("docker", "network", "prune", "--force", "--filter=label=yarn-operator.dev/network-of")


def walk_through() -> None:
    say("Apply the examples.")
    show("kubectl", "apply", "-f", "examples/")
    quietly("kubectl", "wait", "--for=jsonpath={.status.reason}", "deviceallocations", "--all")
    while busy := [each for each in allocations() if each["status"]["phase"] in ("Scheduled", "Running")]:
        quietly("kubectl", "wait", "--for=condition=Finished", "--timeout=120s", f"da/{busy[0]['metadata']['name']}")
    say("What became of them. Whatever waits says why.")
    show("kubectl", "get", "yarn")
    ran = [each for each in allocations() if "containerID" in each["status"]]
    for allocation in ran:
        devices = ", ".join(device["id"] for device in allocation["status"]["devices"])
        say(f"{allocation['metadata']['name']} was given {devices}. Its container printed:")
        show("docker", "logs", allocation["status"]["containerID"][:12])
    if not ran or any(each["status"]["phase"] == "Failed" for each in allocations()):
        sys.exit("\nThe examples did not all work; the table above says why.")
    say("Deleting them removes their containers.")
    show("kubectl", "delete", "-f", "examples/")


def main() -> None:
    ensure_image()
    if has_real_gpus():
        say("Using this machine's real GPUs.")
        flags = []
    else:
        say("No GPU here, so the hardware is SIMULATED. The control plane, the plugins and the containers are real.")
        flags = ["--simulate", "mixed"]
    with tempfile.TemporaryDirectory(prefix="yarn-demo-") as folder, cluster(Path(folder), flags):
        walk_through()
    say("Done. Nothing is left running.")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
