"""Adds a person to the `namespaces` of a queue and of those above it, and takes them out again."""

from yarn_operator.kubectl.cluster import GROUP, Cluster, manifest, path
from yarn_operator.kubectl.output import Json

# An empty list admits everyone, and no namespace can have this name.
NOBODY = "(nobody)"


def _queues(cluster: Cluster) -> dict[str, Json]:
    return {each["metadata"]["name"]: each for each in cluster.items(path("yarnqueues"))}


def _members(queue: Json) -> list[str]:
    return list(queue.get("spec", {}).get("namespaces", []))


def _lineage(queues: dict[str, Json], name: str) -> list[str]:
    """The queue, and each one above it."""
    names: list[str] = []
    while name in queues and name not in names:
        names.append(name)
        name = queues[name].get("spec", {}).get("parent", "")
    return names


def _set_members(cluster: Cluster, queue: Json, members: list[str]) -> None:
    name, listed = queue["metadata"]["name"], [each for each in members if each != NOBODY] or [NOBODY]
    unchanged = {"op": "test", "path": "/spec/namespaces", "value": _members(queue)}
    cluster.patch(f"yarnqueues.{GROUP}", name, [unchanged, unchanged | {"op": "replace", "value": listed}])


def admit(cluster: Cluster, user: str, name: str) -> None:
    queues = _queues(cluster)
    if name not in queues and name != "default":  # made with a list, that one would shut everyone else out
        cluster.create(path("yarnqueues"), manifest("YarnQueue", name) | {"spec": {"namespaces": [user]}})
        print(f"yarnqueue/{name} created, with no guarantee")
    for each in _lineage(queues, name):
        if (members := _members(queues[each])) == [NOBODY]:
            _set_members(cluster, queues[each], [user])
        elif members and user not in members:  # appended, so that several add-user commands can run at once
            cluster.patch(f"yarnqueues.{GROUP}", each, [{"op": "add", "path": "/spec/namespaces/-", "value": user}])
        else:
            continue
        print(f"yarnqueue/{each} now lists {user}")


def dismiss(cluster: Cluster, user: str, old: str, new: str) -> None:
    """A queue above the old one keeps them if it is also above the new one, or above another that lists them."""
    queues = _queues(cluster)
    left = _lineage(queues, old)
    kept = [new, *(name for name, queue in queues.items() if name not in left and user in _members(queue))]
    needed = {each for name in kept for each in _lineage(queues, name)}
    for name in left:
        if name not in needed and user in (members := _members(queues[name])):
            _set_members(cluster, queues[name], [each for each in members if each != user])
            print(f"yarnqueue/{name} no longer lists {user}")
