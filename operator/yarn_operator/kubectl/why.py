"""why: what an allocation waits for, queue by queue and node by node."""

import time

import typer

from yarn_operator.kubectl.allocations import find_allocation, headline
from yarn_operator.kubectl.cluster import Cluster, path
from yarn_operator.kubectl.options import Allocation, Output
from yarn_operator.kubectl.output import Json, print_document, print_table
from yarn_operator.kubectl.tickets import create_ticket, ticket_name
from yarn_operator.support.errors import UserError
from yarn_operator.support.text import plain

ANSWER_SECONDS = 55  # nearly a ticket's life: on the largest clusters, a full pass and its rest take most of that


def _ask_operator(cluster: Cluster, name: str) -> Json:
    ticket = ticket_name(create_ticket(cluster, {"allocation": name, "action": "Why"}))
    deadline = time.monotonic() + ANSWER_SECONDS
    while time.monotonic() < deadline:
        if (answer := cluster.get(path("yarntickets", cluster.namespace, ticket)).get("status", {})).get("answered"):
            return {key: value for key, value in answer.items() if key not in ("answered", "conditions")}
        time.sleep(0.2)
    raise UserError(
        f"no operator answered in {ANSWER_SECONDS} s, and nothing starts without one: is it running? "
        "On a cluster of thousands of nodes it may only be busy, so ask again"
    )


def why(context: typer.Context, name: Allocation, output: Output = None) -> None:
    """Explain why an allocation, or a Pod, waits or has failed."""
    allocation = find_allocation(context.obj, name)
    name, status = allocation["metadata"]["name"], {"phase": "Pending"} | allocation.get("status", {})
    if output not in ("json", "yaml"):
        print(headline(name, status), flush=True)
    answer = _ask_operator(context.obj, name) if status["phase"] == "Pending" else {}
    if output in ("json", "yaml"):
        facts = {key: status[key] for key in ("phase", "reason", "message", "queue", "nodeName") if key in status}
        print_document({"name": name, **facts, **answer}, output)
        return
    if "place" in answer:
        print(plain(f"It is number {answer['place']} of {answer['waiting']} in line in queue {status.get('queue')}."))
    for heading, field in (("QUEUE", "queues"), ("NODE", "nodes")):
        if answer.get(field):
            print()
            print_table([{heading: each["name"], "VERDICT": each["verdict"]} for each in answer[field]])
