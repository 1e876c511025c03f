"""why: what an allocation waits for, queue by queue and node by node."""

import time

import typer

from yarn_operator.kubectl.cluster import Cluster, path
from yarn_operator.kubectl.options import Allocation, Output
from yarn_operator.kubectl.output import Json, plain, print_document, print_table
from yarn_operator.kubectl.tickets import create_ticket, ticket_name
from yarn_operator.support.errors import UserError

ANSWER_SECONDS = 10


def pod_of(allocation: Json) -> str | None:
    owners = allocation["metadata"].get("ownerReferences", [])
    return next((each["name"] for each in owners if each["kind"] == "Pod"), None)


def find_allocation(cluster: Cluster, name: str) -> Json:
    """By its own name, or by its Pod's."""
    if found := cluster.find(path("deviceallocations", cluster.namespace, name)):
        return found
    allocations = cluster.items(path("deviceallocations", cluster.namespace))
    if found := next((each for each in allocations if pod_of(each) == name), None):
        return found
    if members := [each["metadata"]["name"] for each in allocations if each["spec"].get("application") == name]:
        raise UserError(f"{name} is an application: name one of its members, such as {members[0]}")
    raise UserError(f"there is no allocation {name} in the namespace {cluster.namespace}")


def headline(name: str, status: Json) -> str:
    node = f" on {status['nodeName']}" if "nodeName" in status else ""
    reason = f" ({status['reason']})" if "reason" in status else ""
    message = f": {status['message']}" if status.get("message") else ""
    return plain(f"{name} is {status.get('phase', 'Pending')}{node}{reason}{message}")


def _ask_operator(cluster: Cluster, name: str) -> Json:
    ticket = ticket_name(create_ticket(cluster, {"allocation": name, "action": "Why"}))
    deadline = time.monotonic() + ANSWER_SECONDS
    while time.monotonic() < deadline:
        if (answer := cluster.get(path("yarntickets", cluster.namespace, ticket)).get("status", {})).get("answered"):
            return {key: value for key, value in answer.items() if key not in ("answered", "conditions")}
        time.sleep(0.2)
    raise UserError(f"no operator answered in {ANSWER_SECONDS} s, and nothing starts without one: is it running?")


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
