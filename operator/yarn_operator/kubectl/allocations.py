"""Finds an allocation, and reads it."""

from yarn_operator.kubectl.cluster import Cluster, path
from yarn_operator.kubectl.output import Json
from yarn_operator.support.errors import UserError
from yarn_operator.support.text import plain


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


def granted(allocation: Json) -> Json:
    """Its resources, which a minimumAllocation may have raised."""
    return dict(allocation.get("status", {}).get("grant", {}).get("resources") or allocation["spec"]["resources"])
