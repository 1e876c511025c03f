"""Resources as the API server would send them."""

from datetime import UTC, datetime, timedelta

from yarn_operator.api.allocation import DeviceAllocation
from yarn_operator.api.base import Namespace
from yarn_operator.api.node import YarnNode
from yarn_operator.controller.liveness import Liveness
from yarn_operator.controller.picture import Picture
from yarn_operator.controller.plan import make_plan

GPU = "nvidia.com/gpu"
NOW = datetime(2030, 1, 1, tzinfo=UTC)


def allocation(name, resources=None, age=0, status=None, user="ns", **spec):
    metadata = {"name": name, "namespace": user, "uid": name, "creationTimestamp": NOW - timedelta(seconds=age)}
    spec = {"resources": resources or {GPU: 1}, **spec}
    return DeviceAllocation.model_validate({"metadata": metadata, "spec": spec, "status": status or {}})


def bound(name, node_name, count=1, devices=(), pool="h100", resources=None, **spec):
    status = {"phase": "Scheduled", "nodeName": node_name, "pools": {GPU: pool}}
    if devices:
        status |= {"phase": "Running", "devices": [{"resource": GPU, "id": each} for each in devices]}
    return allocation(name, resources or {GPU: len(devices) or count}, status=status, **spec)


def device(device_id, pool="h100", attributes=None, **fields):
    return {"resource": GPU, "id": device_id, "pool": pool, "attributes": attributes or {}, **fields}


def node(name, devices=0, cpu=64, spec=None, **status):
    devices = [device(f"{name}-{i}") for i in range(devices)] if isinstance(devices, int) else devices
    capability = {"cpu": cpu, "memory": "512Gi"} | ({GPU: len(devices)} if devices else {})
    status = {"state": "Running", "capability": capability, "devices": devices, "runtimes": ["docker"], **status}
    return YarnNode.model_validate({"metadata": {"name": name, "uid": name}, "spec": spec or {}, "status": status})


def plan(allocations, nodes, liveness=None, now=NOW, **others):
    if liveness is None:
        liveness = Liveness(40, 600)
        liveness.observe({each.name: NOW for each in nodes}, 0, NOW)
    users = sorted({each.metadata.namespace for each in allocations})
    others.setdefault("namespaces", [Namespace(metadata={"name": user}) for user in users])
    return make_plan(Picture(allocations, nodes, **others), liveness, now)


def outcomes(allocations, nodes):
    """For each waiting allocation, its node or why it has none."""
    made = plan(allocations, nodes)
    return {each.name: status.node_name or status.message for each, status in made.moves + made.explanations}
