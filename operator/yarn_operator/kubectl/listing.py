"""nodes, queues, apps and attributes."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Annotated

import typer

from yarn_operator.kubectl.allocations import granted
from yarn_operator.kubectl.amounts import devices, show, summary
from yarn_operator.kubectl.cluster import Cluster, KubectlError, path
from yarn_operator.kubectl.options import Output
from yarn_operator.kubectl.output import Json, age, condition, node_state, print_list

MAX_STOPPING_SHOWN = 3


def _workloads(node: Json) -> list[Json]:
    """What runs on a node. The list of a node that was given up is out of date."""
    status = node.get("status", {})
    return [] if status.get("state") in ("Lost", "Decommissioned") else status.get("workloads", [])


def _stopping_on(node: Json) -> str:
    stopping = [each for each in _workloads(node) if "stopping" in each]
    names = [f"{each['namespace']}/{each['name']} ({each['stopping']['reason']})" for each in stopping]
    hidden = len(names) - MAX_STOPPING_SHOWN
    return ", ".join(names[:MAX_STOPPING_SHOWN]) + (f" and {hidden} more" if hidden > 0 else "")


def _node_row(node: Json) -> Json:
    status = node.get("status", {})
    used, capability = status.get("used", {}), status.get("capability", {})

    def use(resource: str) -> str:
        return f"{show(resource, used.get(resource, 0))}/{show(resource, capability.get(resource, 0))}"

    return {
        "NAME": node["metadata"]["name"],
        "STATE": node_state(node),
        "DEVICES": ", ".join(f"{use(name)} {name}" for name in devices(capability | used)),
        "CPU": use("cpu"),
        "MEMORY": use("memory"),
        "PARTITION": node.get("spec", {}).get("partition"),
        "AGE": age(node),
        "STOPPING": _stopping_on(node),
        "ADDRESS": status.get("endpoint", {}).get("address"),
        "POOLS": ",".join(sorted({each.get("pool", "") for each in status.get("devices", [])})),
        "SIMULATED": "yes" if status.get("simulated") else "no",
        "MESSAGE": condition(node, "Ready").get("message"),
    }


def nodes(context: typer.Context, output: Output = None) -> None:
    """List the nodes, with used and usable amounts."""
    items = context.obj.items(path("yarnnodes"))
    rows, wide = list(map(_node_row, items)), ["ADDRESS", "POOLS", "SIMULATED", "MESSAGE"]
    print_list(items, rows, output, wide if any(row["STOPPING"] for row in rows) else [*wide, "STOPPING"])


def queue_tree(queues: list[Json]) -> Iterator[tuple[str, Json]]:
    """Each queue after its parent, with the lines that lead to it. Orphans and cycles come last, as roots."""
    unseen = {each["metadata"]["name"]: each for each in queues}

    def parent(name: str) -> str:
        return str(unseen[name].get("spec", {}).get("parent", ""))

    def branch(name: str, lead: str, indent: str) -> Iterator[tuple[str, Json]]:
        yield lead + name, unseen.pop(name)
        children = [each for each in unseen if parent(each) == name]
        for child in children:
            joint, below = ("└─", "  ") if child == children[-1] else ("├─", "│ ")
            yield from branch(child, indent + joint, indent + below)

    while unseen:
        yield from branch(min(unseen, key=lambda name: (parent(name) in unseen, parent(name) != "")), "", "")


def _queue_row(label: str, queue: Json) -> Json:
    status, valid = queue.get("status", {}), condition(queue, "Valid")

    def by_partition(field: str) -> str:
        parts = [(summary(each[field]), each["partition"]) for each in status.get("partitions", []) if each.get(field)]
        return "; ".join(f"{amounts} in {partition}" if partition else amounts for amounts, partition in parts)

    return {
        "NAME": label,
        "STATUS": valid.get("reason"),
        "USED": summary(status.get("used", {})),
        "GUARANTEED": by_partition("guaranteed"),
        "MAXIMUM": by_partition("maximum"),
        "RUNNING": status.get("runningCount", 0),
        "PENDING": status.get("pendingCount", 0),
        "WANTED": summary(status.get("pending", {})),
        "USERS": ",".join(queue.get("spec", {}).get("namespaces", [])) or "everyone",
        "MESSAGE": valid.get("message"),
    }


def queues(context: typer.Context, output: Output = None) -> None:
    """Show the tree of queues, with their shares and use."""
    items = context.obj.items(path("yarnqueues"))
    rows = [_queue_row(label, queue) for label, queue in queue_tree(items)]
    print_list(items, rows, output, wide=("MAXIMUM", "WANTED", "USERS", "MESSAGE"))


def _app_row(item: Json, members: list[Json], causes: dict[str, str]) -> Json:
    """`causes` has the reason for each stop that is under way, by the allocation's UID."""
    spec, status = item.get("spec", {}), item.get("status", {})
    statuses = [each.get("status", {}) for each in members]
    phases = [each.get("phase", "Pending") for each in statuses]
    running = sum(phase in ("Scheduled", "Allocated", "Running") for phase in phases)
    succeeded, failed = phases.count("Succeeded"), phases.count("Failed")
    if "template" in spec:  # its finished members may be gone
        succeeded, failed = status.get("succeeded", 0), status.get("failed", 0)
    if item["kind"] == "DeviceAllocation":
        kind, state, used = "allocation", phases[0], granted(item) if running else {}
    else:
        kind = "gang" if spec.get("minMembers", 1) > 1 else "sweep" if "template" in spec else "application"
        ends = [each for each in ("Failed", "Complete") if condition(item, each).get("status") == "True"]
        state = ends[0] if ends else "Running" if running else "Pending" if "Pending" in phases else "Idle"
        used = status.get("used", {})
    stopping = [each for each in members if each.get("status", {}).get("reason") == "Stopping"]
    if stopping and len(stopping) == running:
        state = ",".join(filter(None, ["Stopping", causes.get(stopping[0]["metadata"].get("uid"))]))
    if any(each.get("reason") == "NodeLost" and "nodeName" in each for each in statuses):
        state += ",NodeLost"
    return {
        "NAMESPACE": item["metadata"]["namespace"],
        "NAME": item["metadata"]["name"],
        "KIND": kind,
        "QUEUE": next((each["queue"] for each in (status, *statuses) if "queue" in each), None),
        "STATE": state,
        "RUNNING": running,
        "PENDING": phases.count("Pending"),
        "SUCCEEDED": f"{succeeded}/{spec['completions']}" if spec.get("completions") else succeeded,
        "FAILED": failed,
        "USED": summary(used),
        "AGE": age(item),
        "NODES": ",".join(sorted({each["nodeName"] for each in statuses if "nodeName" in each})),
        "MESSAGE": status.get("message") or condition(item, "Scheduled").get("message"),
    }


def _deleted_row(node: Json, workload: Json) -> Json:
    """The row of an allocation that was deleted, and whose container is not gone yet."""
    stopping = workload.get("stopping", {"message": "its agent has yet to stop it"})
    metadata = {
        "namespace": workload["namespace"],
        "name": workload["name"],
        "creationTimestamp": workload["startTime"],
    }
    status = {
        "phase": "Running",
        "queue": workload.get("queue"),
        "nodeName": node["metadata"]["name"],
        "message": stopping.get("message"),
    }
    spec = {"resources": workload.get("resources", {})}
    item = {"kind": "DeviceAllocation", "metadata": metadata, "spec": spec, "status": status}
    return _app_row(item, [item], {}) | {"STATE": "Stopping,Deleted"}


def _visible_nodes(cluster: Cluster) -> list[Json]:
    """A user whose rights end at a namespace can list no nodes."""
    try:
        return cluster.items(path("yarnnodes"))
    except KubectlError as error:
        if error.reason != "Forbidden":
            raise
        return []


def apps(
    context: typer.Context,
    all_namespaces: Annotated[bool, typer.Option("--all-namespaces", "-A", help="List everyone's.")] = False,
    output: Output = None,
) -> None:
    """List applications, and the allocations that belong to none."""
    cluster: Cluster = context.obj
    namespace = "" if all_namespaces else cluster.namespace
    groups: dict[tuple[str, str], tuple[Json, list[Json]]] = {
        (each["metadata"]["namespace"], each["metadata"]["name"]): (each, [])
        for each in cluster.items(path("yarnapplications", namespace))
    }
    listed = list(groups.values())
    # The nodes are read first, so that a job that starts meanwhile is not taken for a deleted one.
    workloads = [(node, each) for node in _visible_nodes(cluster) for each in _workloads(node)]
    allocations = cluster.items(path("deviceallocations", namespace))
    for each in allocations:
        if group := groups.get((each["metadata"]["namespace"], each["spec"].get("application"))):
            group[1].append(each)
        else:
            listed.append((each, [each]))
    listed.sort(key=lambda group: (group[0]["metadata"]["namespace"], group[0]["metadata"]["creationTimestamp"]))
    causes = {each["uid"]: each["stopping"]["reason"] for _, each in workloads if "stopping" in each}
    rows = [_app_row(*group, causes) for group in listed]
    uids = {each["metadata"].get("uid") for each in allocations}
    for node, each in workloads:
        if each["uid"] not in uids and (all_namespaces or each["namespace"] == namespace):
            rows.append(_deleted_row(node, each))
    if not all_namespaces:
        for row in rows:
            del row["NAMESPACE"]
    print_list([item for item, _ in listed], rows, output, wide=("NODES", "MESSAGE"))


def attributes(context: typer.Context, output: Output = None) -> None:
    """List the node attributes that allocations can ask for."""
    holders = defaultdict(list)
    for node in context.obj.items(path("yarnnodes")):
        for attribute in node.get("status", {}).get("attributes", {}).items():
            holders[attribute].append(node["metadata"]["name"])
    items = [{"key": key, "value": value, "nodes": names} for (key, value), names in sorted(holders.items())]
    rows = [{"KEY": each["key"], "VALUE": each["value"], "NODES": ",".join(each["nodes"])} for each in items]
    print_list(items, rows, output)
