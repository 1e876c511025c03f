"""The admission policies: an agent writes only what is its own, and nobody gets more through a ticket or a Pod."""

from collections.abc import Mapping

from yarn_operator.api.base import GROUP, VERSION, Json
from yarn_operator.api.rights import AGENT_ACCOUNT, HOSTS_NAMESPACE, LEASES

ADMISSION = "admissionregistration.k8s.io/v1"
_NODE_CLAIM = "authentication.kubernetes.io/node-name"
_HOST_PREFIX = f"system:serviceaccount:{HOSTS_NAMESPACE}:"

# By the resource that is written: what must hold, and what the agent is told if it does not.
_AGENT_CHECKS = [
    ("yarnnodes", "object.metadata.name == variables.node", "an agent can write only its own YarnNode"),
    (
        "yarnnodes",
        "oldObject == null ? !has(object.metadata.labels) && object.spec == {'unschedulable': false}"
        " : object.spec == oldObject.spec && object.metadata.?labels == oldObject.metadata.?labels",
        "an agent cannot set its YarnNode's spec or labels",
    ),
    (
        "yarnnodes",
        "object.metadata.?finalizers == (oldObject == null ? optional.none() : oldObject.metadata.?finalizers)",
        "an agent cannot set finalizers",
    ),
    ("leases", "object.metadata.name == variables.node", "an agent can write only its own Lease"),
    (
        "deviceallocations",
        "oldObject.status.?nodeName.orValue('') == variables.node"
        " && object.status.?nodeName.orValue(variables.node) == variables.node",
        "an agent can write only the allocations that are bound to its node",
    ),
    (
        "deviceallocations",
        "object.status.?queue == oldObject.status.?queue"
        " && (!has(object.status.grant) || object.status.?grant == oldObject.status.?grant)",
        "an agent cannot change an allocation's queue or grant",
    ),
    (
        "deviceallocations",
        "!has(object.status.reservation) && (object.status.phase != 'Pending' || !has(object.status.nodeName))",
        "an agent cannot reserve room, or keep an allocation that it requeues",
    ),
    ("yarntickets", "oldObject.spec.?node.orValue('') == variables.node", "an agent can take only its own tickets"),
    (
        "events",
        "object.?source.?host.orValue('') == variables.node && (object.involvedObject.kind == 'DeviceAllocation'"
        " || object.involvedObject.kind == 'YarnNode' && object.involvedObject.name == variables.node)",
        "an agent can post Events only in its own name, on allocations and on its own YarnNode",
    ),
]
_TICKET_RIGHTS = {
    "Logs": ("get", "log"),
    "Exec": ("create", "exec"),
    "PortForward": ("create", "portforward"),
    "Why": ("get", ""),
}


def _policy(name: str, operations: list[str], resources: Mapping[str, list[str]], **spec: object) -> list[Json]:
    rules = [
        {
            "apiGroups": [group],
            "apiVersions": [VERSION if group == GROUP else "v1"],
            "operations": operations,
            "resources": plurals,
        }
        for group, plurals in resources.items()
    ]
    specs = {
        "ValidatingAdmissionPolicy": {"failurePolicy": "Fail", "matchConstraints": {"resourceRules": rules}, **spec},
        "ValidatingAdmissionPolicyBinding": {"policyName": name, "validationActions": ["Deny"]},
    }
    return [
        {"apiVersion": ADMISSION, "kind": kind, "metadata": {"name": name}, "spec": it} for kind, it in specs.items()
    ]


def _check(expression: str, message: str) -> Json:
    return {"expression": expression, "message": message, "reason": "Forbidden"}


def _agents(namespace: str) -> list[Json]:
    user = "request.userInfo.username"
    is_host = f"{user}.startsWith('{_HOST_PREFIX}')"
    claimed = f"request.userInfo.?extra[?'{_NODE_CLAIM}'].orValue([''])[0]"
    ours = ["yarnnodes", "yarnnodes/status", "deviceallocations/status", "yarntickets"]
    return _policy(
        f"agents.{GROUP}",
        ["CREATE", "UPDATE", "DELETE"],
        {GROUP: ours, LEASES: ["leases"], "": ["events"]},
        matchConditions=[
            {
                "name": "agent",
                "expression": f"{user} == 'system:serviceaccount:{namespace}:{AGENT_ACCOUNT}' || {is_host}",
            }
        ],
        variables=[{"name": "node", "expression": f"{is_host} ? {user}.substring({len(_HOST_PREFIX)}) : {claimed}"}],
        validations=[
            _check("variables.node != ''", "this agent's token names no node: it must be that of a Pod"),
            *(_check(f"request.resource.resource != '{kind}' || ({rule})", text) for kind, rule, text in _AGENT_CHECKS),
        ],
    )


def _tickets() -> list[Json]:
    allocation = (
        f"authorizer.group('{GROUP}').resource('deviceallocations')"
        ".namespace(request.namespace).name(object.spec.allocation)"
    )
    checks = [
        _check(
            f"object.spec.action != '{action}' || {allocation}.subresource('{part}').check('{verb}').allowed()",
            f"you need the right to {verb} {f'deviceallocations/{part}'.rstrip('/')} in this namespace",
        )
        for action, (verb, part) in _TICKET_RIGHTS.items()
    ]
    # With one, a ticket would outlive its use.
    lasting = _check("!has(object.metadata.finalizers)", "a ticket cannot have finalizers")
    return _policy(f"tickets.{GROUP}", ["CREATE"], {GROUP: ["yarntickets"]}, validations=[*checks, lasting])


def _pods() -> list[Json]:
    right = f"authorizer.group('{GROUP}').resource('deviceallocations').subresource('pod').check('create').allowed()"
    controller = "request.userInfo.username.startsWith('system:serviceaccount:kube-system:')"  # such as the collector
    keeps_owner = (
        "object != null && oldObject != null && object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences"
    )
    # Without its allocation, a Pod that a budget protects would run on outside its queue.
    check = _check(
        f"{keeps_owner} || {controller} || request.userInfo.username == 'system:kube-controller-manager' || {right}",
        "only the operator makes or deletes the allocation of a Pod: create or delete the Pod instead",
    )
    of_a_pod = {"name": "pod", "expression": "(object == null ? oldObject : object).spec.runtime == 'pod'"}
    resources = {GROUP: ["deviceallocations"]}
    return _policy(
        f"pods.{GROUP}", ["CREATE", "UPDATE", "DELETE"], resources, matchConditions=[of_a_pod], validations=[check]
    )


def policies(namespace: str) -> list[Json]:
    return _agents(namespace) + _tickets() + _pods()
