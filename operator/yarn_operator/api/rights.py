"""Who may do what: the one source of the chart's and `up`'s roles. admission.py narrows what RBAC cannot."""

from collections.abc import Sequence

from yarn_operator.api.base import GROUP, Json
from yarn_operator.api.crds import KINDS, crd_name
from yarn_operator.api.names import IDENTITY_CONFIG_MAP, LEADER_LEASE, SECRETS_ROLE
from yarn_operator.api.pods import DRA

OPERATOR_ACCOUNT = "yarn-operator"
AGENT_ACCOUNT = "yarn-agent"
VIEWER_ROLE = "yarn-viewer"
USER_ROLE = "yarn-user"
SECRETS_READER_ROLE = "yarn-operator-secrets"
NOT_OPTED_IN = "the operator can give itself only the Secrets of a namespace that has opted in"
# Under `up`, each host has a ServiceAccount here, named as its node.
HOSTS_NAMESPACE = "yarn-hosts"
HOSTS_GROUP = f"system:serviceaccounts:{HOSTS_NAMESPACE}"

RBAC = "rbac.authorization.k8s.io"
LEASES = "coordination.k8s.io"
READ = "get list watch"
WRITE = "create update patch delete deletecollection"


def _may(verbs: str, resources: str, group: str = GROUP, names: Sequence[str] = ()) -> Json:
    rule = {"apiGroups": [group], "resources": resources.split(), "verbs": verbs.split()}
    return rule | ({"resourceNames": list(names)} if names else {})


_BOTH = [
    _may("create", "events", ""),
    _may("get", "customresourcedefinitions", "apiextensions.k8s.io", [crd_name(kind) for kind in KINDS]),
]
_BOTH_AT_HOME = [
    _may("create", "leases", LEASES),
    _may("get", "configmaps", "", [IDENTITY_CONFIG_MAP]),
]
_OPERATOR = [
    _may(READ, " ".join(kind.plural for kind in KINDS)),
    _may("patch", " ".join(f"{kind.plural}/status" for kind in KINDS)),
    _may("create", "deviceallocations yarnclusters yarnusages"),
    _may("delete", "deviceallocations yarntickets"),
    _may("list watch", "namespaces nodes pods", ""),
    _may("create", "pods/eviction", ""),
    _may("create", "deviceallocations/pod"),
    _may("list watch", "poddisruptionbudgets", "policy"),
    _may("list watch", "deviceclasses resourceclaims", DRA),
    _may("patch", "resourceclaims resourceclaims/status resourceclaims/binding", DRA),
    _may("create", "rolebindings", RBAC),
    _may("bind", "clusterroles", RBAC, [SECRETS_READER_ROLE]),
]
_OPERATOR_AT_HOME = [
    _may("create", "configmaps", ""),
    _may("list", "leases", LEASES),
    _may("get update", "leases", LEASES, [LEADER_LEASE]),
]
_AGENT = [
    _may(READ, "deviceallocations yarnnodes"),
    _may("patch", "deviceallocations/status yarnnodes/status"),
    _may("create patch", "yarnnodes"),
    _may("get delete", "yarntickets"),
    _may("get", "yarnqueues yarnapplications"),
    _may("get", "namespaces nodes serviceaccounts", ""),
    _may("create", "subjectaccessreviews", "authorization.k8s.io"),
    _may("get", "resourceclaims", DRA),
    _may("list", "resourceslices", DRA),
]
_AGENT_AT_HOME = [_may("get update", "leases", LEASES)]
_VIEWER = [_may(READ, "yarnnodes nodeattributes yarnqueues yarnclusters yarnusages"), _may("create", "yarntickets")]
# The API server does not serve log, exec, portforward, secrets and pod: the admission policies ask RBAC about them.
_VIEW = [
    _may(READ, "deviceallocations yarnapplications"),
    _may("get", "deviceallocations/log"),
    _may("create get", "yarntickets"),
]
_EDIT = [
    _may(WRITE, "deviceallocations yarnapplications"),
    _may("create", "deviceallocations/exec deviceallocations/portforward"),
]
_ASK_FOR_SECRETS = [_may("create", "yarntickets"), _may("get", "deviceallocations/secrets")]
# With no Pods, ConfigMaps or ServiceAccounts, which Kubernetes' `edit` has.
_USER = [*_VIEW, *_EDIT, _may(READ, "events resourcequotas", ""), _may(f"{READ} {WRITE}", "secrets", "")]


def _rbac(kind: str, name: str, namespace: str = "", **fields: object) -> Json:
    metadata = {"name": name} | ({"namespace": namespace} if namespace else {})
    return {"apiVersion": f"{RBAC}/v1", "kind": kind if namespace else f"Cluster{kind}", "metadata": metadata, **fields}


def _granted(name: str, rules: list[Json], subjects: list[Json], namespace: str = "") -> list[Json]:
    role = _rbac("Role", name, namespace, rules=rules)
    reference = {"apiGroup": RBAC, "kind": role["kind"], "name": name}
    return [role, _rbac("RoleBinding", name, namespace, roleRef=reference, subjects=subjects)]


def _aggregated(name: str, rules: list[Json], into: str) -> Json:
    role = _rbac("Role", name, rules=rules)
    role["metadata"]["labels"] = {f"{RBAC}/aggregate-to-{each}": "true" for each in into.split()}
    return role


def secrets_reader_binding(own_namespace: str, namespace: str) -> Json:
    reference = {"apiGroup": RBAC, "kind": "ClusterRole", "name": SECRETS_READER_ROLE}
    operator = {"kind": "ServiceAccount", "name": OPERATOR_ACCOUNT, "namespace": own_namespace}
    return _rbac("RoleBinding", SECRETS_READER_ROLE, namespace, roleRef=reference, subjects=[operator])


def rights(namespace: str, with_hosts: bool = False) -> list[Json]:
    """Only `up` owns the hosts' namespace. Elsewhere, whoever made one of that name would become an agent."""
    operator, agent = ({"name": name, "namespace": namespace} for name in (OPERATOR_ACCOUNT, AGENT_ACCOUNT))
    operators, agents = [{"kind": "ServiceAccount", **operator}], [{"kind": "ServiceAccount", **agent}]
    if with_hosts:
        agents.append({"apiGroup": RBAC, "kind": "Group", "name": HOSTS_GROUP})
    return [
        *({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": each} for each in (operator, agent)),
        *_granted(OPERATOR_ACCOUNT, _OPERATOR + _BOTH, operators),
        *_granted(OPERATOR_ACCOUNT, _OPERATOR_AT_HOME + _BOTH_AT_HOME, operators, namespace),
        *_granted(AGENT_ACCOUNT, _AGENT + _BOTH, agents),
        *_granted(AGENT_ACCOUNT, _AGENT_AT_HOME + _BOTH_AT_HOME, agents, namespace),
        # Whoever binds a role must have its rights, and a namespace's admin may opt in.
        _aggregated(SECRETS_ROLE, _ASK_FOR_SECRETS, "admin"),
        _rbac("Role", SECRETS_READER_ROLE, rules=[_may("get", "secrets", "")]),
        _rbac("Role", USER_ROLE, rules=_USER),
        _aggregated(VIEWER_ROLE, _VIEWER, "view edit admin"),
        _aggregated("yarn-view", _VIEW, "view edit admin"),
        _aggregated("yarn-edit", _EDIT, "edit admin"),
    ]
