"""cordon, uncordon and drain."""

from contextlib import closing
from typing import Annotated

import typer

from yarn_operator.kubectl.amounts import seconds
from yarn_operator.kubectl.cluster import GROUP, Cluster
from yarn_operator.kubectl.options import Nodes
from yarn_operator.kubectl.output import Json, condition, say
from yarn_operator.support.errors import UserError


def _change(cluster: Cluster, node: str, spec: Json) -> Json:
    return cluster.patch(f"yarnnodes.{GROUP}", node, {"spec": spec})


def cordon(context: typer.Context, nodes: Nodes) -> None:
    """Give nodes no new work. What runs there goes on."""
    for node in nodes:
        _change(context.obj, node, {"unschedulable": True})
        print(f"yarnnode/{node} cordoned")


def uncordon(context: typer.Context, nodes: Nodes) -> None:
    """Bring nodes back after cordon or drain."""
    for node in nodes:
        _change(context.obj, node, {"unschedulable": None, "decommission": None})
        print(f"yarnnode/{node} uncordoned")


def drain(
    context: typer.Context,
    nodes: Nodes,
    timeout: Annotated[str, typer.Option(metavar="DURATION", help="When work that still runs is requeued.")] = "1h",
) -> None:
    """Give nodes no new work, and wait until they are empty."""
    cluster: Cluster = context.obj
    draining = [_change(cluster, node, {"decommission": {"timeoutSeconds": seconds(timeout)}}) for node in nodes]
    say(f"Draining; what still runs after {timeout} is requeued. Ctrl-C ends the wait, and uncordon the drain.")
    for name, node in zip(nodes, draining, strict=True):
        last_said = None
        with closing(cluster.versions("yarnnodes", node["metadata"])) as versions:
            for version in versions:
                if "decommission" not in version["spec"]:
                    raise UserError(f"{name} was uncordoned before it was empty")
                if version.get("status", {}).get("state") == "Decommissioned":
                    break
                ready = condition(version, "Ready")
                if ready.get("reason") in ("Decommissioning", "Lost") and ready.get("message") != last_said:
                    say(f"{name}: {(last_said := ready.get('message'))}")
        print(f"yarnnode/{name} drained", flush=True)
