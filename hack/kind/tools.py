"""Helm, kind and the Kubernetes programs, from conda-forge."""

import asyncio
import subprocess
from collections.abc import Mapping
from pathlib import Path

from yarn_operator.embedded.programs import fetch
from yarn_operator.embedded.versions import KUBERNETES_VERSION


def _program_folder(package: str, version: str) -> Path:
    return asyncio.run(fetch(f"e2e/{package}-{version}", [f"{package} {version}.*"])) / "bin"


def helm() -> Path:
    return _program_folder("kubernetes-helm", "4") / "helm"


def kind() -> Path:
    return _program_folder("kubernetes-kind", "0.31") / "kind"


def kubernetes_folder() -> Path:
    """It holds kubectl and all that a node runs."""
    return _program_folder("kubernetes", KUBERNETES_VERSION)


def run(*command: str | Path, env: Mapping[str, str] | None = None) -> str:
    """The command's output. A failure carries it, as a test's report shows nothing else."""
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{done.stdout[-4000:]}{done.stderr[-4000:]}")
    return done.stdout.strip()
