"""top: every device and its holder, asked of the agents themselves."""

import sys
import time
from typing import Annotated

import typer

from yarn_operator.kubectl.amounts import load
from yarn_operator.kubectl.cluster import Cluster, path
from yarn_operator.kubectl.options import Output
from yarn_operator.kubectl.output import Json, node_state, print_list
from yarn_operator.kubectl.tickets import DevicesTicket

REFRESH_SECONDS = 2


def _node(node: Json, devices: list[Json] | None) -> Json:
    status = node.get("status", {})
    last_known = [
        {key: each.get(key) for key in ("resource", "id", "healthy")}
        | {"model": each.get("attributes", {}).get("model")}
        for each in status.get("devices", [])
    ]
    return {
        "name": node["metadata"]["name"],
        "state": node_state(node),
        "simulated": status.get("simulated", False),
        "reachable": devices is not None,
        "devices": last_known if devices is None else devices,
    }


def survey(cluster: Cluster, ticket: DevicesTicket) -> list[Json]:
    import asyncio

    from yarn_operator.kubectl.agents import devices_at

    async def ask_all(nodes: list[Json], secret: str) -> list[Json]:
        endpoints = (each.get("status", {}).get("endpoint") for each in nodes)
        answers = await asyncio.gather(*(devices_at(each, secret) for each in endpoints))
        return list(map(_node, nodes, answers))

    return asyncio.run(ask_all(cluster.items(path("yarnnodes")), ticket.secret()))


def _row(node: Json, device: Json) -> Json:
    utilization, memory = load(device)
    health = "" if not device else "Healthy" if device.get("healthy") else "Unhealthy"
    return {
        "NODE": node["name"],
        "DEVICE": device.get("id"),
        "RESOURCE": device.get("resource"),
        "MODEL": device.get("model"),
        "STATUS": health if node["reachable"] else "Unreachable",
        "UTIL": utilization,
        "MEMORY": memory,
        "HOLDER": device.get("holder"),
        "NODE-STATE": node["state"],
    }


def top(
    context: typer.Context,
    once: Annotated[bool, typer.Option("--once", help="Print it once, as in a pipe.")] = False,
    output: Output = None,
) -> None:
    """Show a live map of devices, their holders and their load."""
    ticket = DevicesTicket(context.obj)
    nodes = survey(context.obj, ticket)
    if output or not sys.stdout.isatty():
        rows = [_row(node, device) for node in nodes for device in node["devices"] or [{}]]
        print_list(nodes, rows, output, wide=("NODE-STATE",))
        return
    from rich.console import Console
    from rich.live import Live

    from yarn_operator.kubectl.device_map import device_map

    console = Console()
    if once:
        console.print(device_map(nodes, console.width))
        return
    with Live(console=console, auto_refresh=False) as live:
        while True:
            live.update(device_map(nodes, console.width), refresh=True)
            time.sleep(REFRESH_SECONDS)
            nodes = survey(context.obj, ticket)
