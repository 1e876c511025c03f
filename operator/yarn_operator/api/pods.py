"""The parts of Kubernetes' own resources that we read in order to give Pods their devices."""

import hashlib
import re
from collections import Counter
from functools import cached_property

from yarn_operator.api.allocation import DeviceRef
from yarn_operator.api.base import GROUP, Json, Model, Resource
from yarn_operator.api.quantity import Amounts, to_amounts

DRIVER = GROUP
DRA = "resource.k8s.io"
RESOURCE_ANNOTATION = f"{GROUP}/resource"
POD_UID_LABEL = f"{GROUP}/pod-uid"
CLAIM_FINALIZER = "resource.kubernetes.io/delete-protection"


def device_name(ref: DeviceRef) -> str:
    """In a claim it must be a DNS label, which an id need not be."""
    readable = "-".join(re.findall("[a-z0-9]+", ref.id.lower()))[:50].strip("-") or "device"
    return f"{readable}-{hashlib.sha256(f'{ref.resource}={ref.id}'.encode()).hexdigest()[:8]}"


class _Resources(Model):
    requests: dict[str, int | str] = {}


class PodContainer(Model):
    resources: _Resources = _Resources()
    restart_policy: str = ""


class PodSpec(Model):
    node_name: str = ""
    node_selector: dict[str, str] = {}
    affinity: Json = {}
    tolerations: list[Json] = []
    scheduling_gates: list[Json] = []
    containers: list[PodContainer] = []
    init_containers: list[PodContainer] = []
    resources: _Resources = _Resources()
    overhead: dict[str, int | str] = {}
    resource_claims: list[Json] = []
    priority: int = 0
    termination_grace_period_seconds: int = 30


class _PodStatus(Model):
    phase: str = ""
    resource_claim_statuses: list[Json] = []


class Pod(Resource):
    api_version = "v1"
    plural = "pods"
    namespaced = True

    spec: PodSpec = PodSpec()
    status: _PodStatus = _PodStatus()

    @property
    def finished(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @cached_property
    def requests(self) -> Amounts:
        """Init containers run one at a time, each beside the sidecars before it."""
        spec, running, peak = self.spec, Counter[str](), Counter[str]()
        for container in spec.init_containers:
            own = Counter(to_amounts(container.resources.requests))
            peak |= running + own
            running += own if container.restart_policy == "Always" else Counter()
        for container in spec.containers:
            running += Counter(to_amounts(container.resources.requests))
        whole = Counter(dict(peak | running) | to_amounts(spec.resources.requests))
        return dict(whole + Counter(to_amounts(spec.overhead)), pods=1)

    @property
    def claim_names(self) -> list[str | None]:
        """None for one that has yet to be made from its template."""
        made = {each["name"]: each.get("resourceClaimName", "") for each in self.status.resource_claim_statuses}
        names = (each.get("resourceClaimName") or made.get(each["name"]) for each in self.spec.resource_claims)
        return [name for name in dict.fromkeys(names) if name != ""]


class _NodeSpec(Model):
    unschedulable: bool = False
    taints: list[Json] = []


class _NodeStatus(Model):
    capacity: dict[str, int | str] = {}
    allocatable: dict[str, int | str] = {}


class Node(Resource):
    api_version = "v1"
    plural = "nodes"

    spec: _NodeSpec = _NodeSpec()
    status: _NodeStatus = _NodeStatus()


class _ClaimStatus(Model):
    allocation: Json | None = None
    reserved_for: list[Json] = []


class ResourceClaim(Resource):
    api_version = f"{DRA}/v1"
    plural = "resourceclaims"
    namespaced = True

    spec: Json = {}
    status: _ClaimStatus = _ClaimStatus()

    @property
    def our_results(self) -> list[Json]:
        results = (self.status.allocation or {}).get("devices", {}).get("results", [])
        return [each for each in results if each["driver"] == DRIVER]


class DeviceClass(Resource):
    api_version = f"{DRA}/v1"
    plural = "deviceclasses"


class PodDisruptionBudget(Resource):
    api_version = "policy/v1"
    plural = "poddisruptionbudgets"
    namespaced = True

    spec: Json = {}
    status: Json = {}


POD_KINDS: list[type[Resource]] = [DeviceClass, ResourceClaim, Pod, Node, PodDisruptionBudget]
