"""`yarn-operator up`: a control plane, the operator and one agent, for a lab with no Kubernetes."""

import asyncio
import shlex
import signal
import sys
import sysconfig
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from yarn_operator.api.base import find_condition
from yarn_operator.api.names import LEADER_LEASE
from yarn_operator.api.node import YarnNode
from yarn_operator.api.rights import HOSTS_NAMESPACE, OPERATOR_ACCOUNT
from yarn_operator.embedded.child import Child
from yarn_operator.embedded.control_plane import ControlPlane, control_plane
from yarn_operator.embedded.programs import kubernetes_programs
from yarn_operator.kube.leases import leases_path


@dataclass(frozen=True)
class Setup:
    folder: Path
    namespace: str
    node: str
    address: str | None
    port: int | None
    operator_flags: Sequence[str]
    agent_flags: Sequence[str]


def _say(text: str) -> None:
    print(text, flush=True)


def _link_kubectl(programs: Path, folder: Path) -> Path:
    """With our plugin beside it, so that one folder on PATH is enough."""
    (links := folder / "bin").mkdir(exist_ok=True)
    ours = Path(sysconfig.get_path("scripts"))
    for program in (programs / "kubectl", ours / "kubectl-yarn", ours / "kubectl_complete-yarn"):
        (links / program.name).unlink(missing_ok=True)
        if program.exists():
            (links / program.name).symlink_to(program)
    return links


async def _start_ours(plane: ControlPlane, running: ExitStack, setup: Setup) -> list[Child]:
    namespace, node = setup.namespace, setup.node
    leader_lease = f"{leases_path(namespace)}/{LEADER_LEASE}"
    last_runs_lease = await plane.api.find(leader_lease)
    children = []
    for name, account, flags in (
        ("operator", (namespace, OPERATOR_ACCOUNT), setup.operator_flags),
        ("agent", (HOSTS_NAMESPACE, node), ["--node-name", node, *setup.agent_flags]),
    ):
        command = [sys.executable, "-P", "-m", "yarn_operator", name, "--namespace", namespace, *flags]
        env = {"KUBECONFIG": str(await plane.kubeconfig_for(f"{name}.kubeconfig", *account))}
        children.append(Child(name, [*command, "--address", plane.listener.ip], setup.folder / "logs", env))
        running.callback(children[-1].stop)

    async def at_work() -> bool:
        children[0].check()
        # After a restart the node's status is still the last run's, until both have been heard from.
        if f"Node {node} is up" not in children[1].output() or await plane.api.find(leader_lease) == last_runs_lease:
            return False
        found = await plane.api.find(YarnNode.path(name=node))
        ready = found and find_condition(YarnNode.model_validate(found).status.conditions, "Ready")
        return bool(ready and ready.reason not in ("NoAgent", "AgentSilent", "Lost"))

    await children[1].until(at_work)
    return children


async def _run(setup: Setup) -> None:
    folder, node = setup.folder, setup.node
    programs = await kubernetes_programs()
    _say(f"Starting the control plane in {folder}")
    async with control_plane(programs, folder, setup.namespace, setup.port, setup.address) as plane:
        links = _link_kubectl(programs, folder)
        with ExitStack() as running:
            ours = await _start_ours(plane, running, setup)
            status = YarnNode.model_validate(await plane.api.request("GET", YarnNode.path(name=node))).status
            offer = ", ".join(f"{amount} {resource}" for resource, amount in status.capability.items())
            _say(f"Node {node}{' (simulated hardware)' if status.simulated else ''}: {offer}")
            for problem in status.conditions:
                if problem.status == "False" and problem.type != "Ready":
                    _say(f"Warning: {problem.message}")
            kubeconfig, path = shlex.quote(str(plane.kubeconfig)), shlex.quote(str(links))
            _say(
                "Ready. In another terminal:\n"
                f'  export KUBECONFIG={kubeconfig} PATH={path}:"$PATH"\n'
                "  kubectl get yarn\n"
                "Ctrl-C stops this; running containers go on, and are adopted at the next start."
            )
            await asyncio.gather(*(child.keep_alive() for child in (*plane.children, *ours)))


async def up(setup: Setup) -> None:
    task = asyncio.create_task(_run(setup))
    for each in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(each, task.cancel)
    with suppress(asyncio.CancelledError):
        await task
    _say("Stopped.")
