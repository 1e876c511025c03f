"""The admission policies: an agent writes only what is its own, and nobody gets more through a ticket or a Pod."""

from collections.abc import Mapping

from yarn_operator.api.base import GROUP, VERSION, Json
from yarn_operator.api.rights import (
    AGENT_ACCOUNT,
    HOSTS_NAMESPACE,
    LEASES,
    NOT_OPTED_IN,
    OPERATOR_ACCOUNT,
    RBAC,
    SECRETS_READER_ROLE,
)
from yarn_operator.api.ticket import DEVICES_NAMESPACE, STREAM_RIGHTS, Action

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
    (
        "yarntickets",
        "(oldObject == null ? object : oldObject).spec.?node.orValue('') == variables.node",
        "an agent can make and take only its own tickets",
    ),
    ("yarntickets", "oldObject != null || object.spec.action == 'Secrets'", "an agent can ask only for Secrets"),
    (
        "events",
        "object.?source.?host.orValue('') == variables.node && (object.involvedObject.kind == 'DeviceAllocation'"
        " || object.involvedObject.kind == 'YarnNode' && object.involvedObject.name == variables.node)",
        "an agent can post Events only in its own name, on allocations and on its own YarnNode",
    ),
]
_TICKET_RIGHTS = STREAM_RIGHTS | {Action.WHY: ("get", ""), Action.SECRETS: ("get", "secrets")}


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
        ".namespace(request.namespace).name(object.spec.?allocation.orValue(''))"
    )
    checks = [
        _check(
            f"object.spec.action != '{action}' || {allocation}.subresource('{part}').check('{verb}').allowed()",
            f"you need the right to {verb} {f'deviceallocations/{part}'.rstrip('/')} in this namespace",
        )
        for action, (verb, part) in _TICKET_RIGHTS.items()
    ]
    devices = _check(
        f"object.spec.action != 'Devices' || request.namespace == '{DEVICES_NAMESPACE}'"
        f" && authorizer.group('{GROUP}').resource('yarnnodes').check('list').allowed()",
        f"a ticket for Devices goes in the namespace {DEVICES_NAMESPACE}, and needs the right to list yarnnodes",
    )
    # Fewer groups and extras than the caller has can only give fewer rights.
    names_its_maker = _check(
        f"!(object.spec.action in {list(map(str, STREAM_RIGHTS))}) || has(object.spec.user)"
        " && object.spec.user.username == request.userInfo.username"
        " && object.spec.user.?uid.orValue('') == request.userInfo.?uid.orValue('')"
        " && object.spec.user.?groups.orValue([]).all(it, it in request.userInfo.?groups.orValue([]))"
        " && object.spec.user.?extra.orValue({}).all(key, request.userInfo.?extra[?key].hasValue()"
        " && object.spec.user.extra[key] == request.userInfo.extra[key])",
        "a ticket for a stream must name whoever makes it: upgrade kubectl-yarn",
    )
    # With one, a ticket would outlive its use.
    lasting = _check("!has(object.metadata.finalizers)", "a ticket cannot have finalizers")
    checks += [devices, names_its_maker, lasting]
    return _policy(f"tickets.{GROUP}", ["CREATE"], {GROUP: ["yarntickets"]}, validations=checks)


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


def _operators_bindings(namespace: str) -> list[Json]:
    """A ticket for Secrets proves an opt-in, but a policy cannot look at one. So it asks RBAC about the agents."""
    operator = f"system:serviceaccount:{namespace}:{OPERATOR_ACCOUNT}"
    has_opted_in = " || ".join(
        f"authorizer.serviceAccount('{home}', '{AGENT_ACCOUNT}').group('{GROUP}').resource('deviceallocations')"
        ".subresource('secrets').namespace(request.namespace).check('get').allowed()"
        for home in (namespace, HOSTS_NAMESPACE)
    )
    is_its_own = (
        f"object.roleRef.kind == 'ClusterRole' && object.roleRef.name == '{SECRETS_READER_ROLE}'"
        " && object.?subjects.orValue([]).all(it, it.kind == 'ServiceAccount'"
        f" && 'system:serviceaccount:' + it.?namespace.orValue('') + ':' + it.name == '{operator}')"
    )
    return _policy(
        f"secrets.{GROUP}",
        ["CREATE"],
        {RBAC: ["rolebindings"]},
        matchConditions=[{"name": "operator", "expression": f"request.userInfo.username == '{operator}'"}],
        validations=[_check(f"{is_its_own} && ({has_opted_in})", NOT_OPTED_IN)],
    )


def policies(namespace: str) -> list[Json]:
    return _agents(namespace) + _tickets() + _pods() + _operators_bindings(namespace)
