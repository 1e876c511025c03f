"""add-user and revoke-user. A user is a namespace, with a ServiceAccount of the same name in it."""

import os
import pwd
import re
from pathlib import Path
from typing import Annotated

import typer

from yarn_operator.kubectl.cluster import GROUP, Cluster, manifest, path
from yarn_operator.kubectl.grants import RBAC, bind, owned_by, warn_of_loopback
from yarn_operator.kubectl.output import Json, say
from yarn_operator.kubectl.queue_members import admit, dismiss
from yarn_operator.support.errors import UserError
from yarn_operator.support.text import plain

TOKEN_SECONDS = 10 * 365 * 86400
MAX_ID = 2**31 - 1
MAX_SECRETS = 100  # each can take 1 MiB of etcd


def _check_name(name: str) -> None:
    if not re.fullmatch("[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", name):
        raise UserError(f"{name!r} cannot name a namespace: use lower-case letters, digits and -")
    if name == "default" or name.startswith(("kube-", "yarn-")):
        raise UserError(f"{name} is a name that the system keeps for its own namespaces")


def host_account(name: str, uid: int | None) -> dict[str, str]:
    """The settings of this host's account of that name, unless it has another uid. Root's ids are left out."""
    try:
        account = pwd.getpwnam(name)
    except KeyError:
        return {}
    if account.pw_uid == 0 or uid not in (None, account.pw_uid):
        return {}
    groups = sorted(set(os.getgrouplist(name, account.pw_gid)) - {0, account.pw_gid})
    return {
        "run-as-user": str(account.pw_uid),
        "run-as-group": str(account.pw_gid or ""),
        "supplemental-groups": ",".join(map(str, groups)),
        "home": account.pw_dir,
    }


def _annotations(namespace: Json) -> Json:
    return dict(namespace["metadata"].get("annotations", {}))


def _write_namespace(cluster: Cluster, name: str, namespace: Json | None, uid: int | None, given: Json) -> Json:
    """A setting that is left out stays as it is, and an empty one is removed."""
    present = _annotations(namespace) if namespace else {}
    defaults = {} if f"{GROUP}/run-as-user" in present else host_account(name, uid)
    settings = {key: value for key, value in defaults.items() if f"{GROUP}/{key}" not in present}
    settings |= {key: str(value) for key, value in (given | {"run-as-user": uid}).items() if value is not None}
    if "run-as-user" not in settings and f"{GROUP}/run-as-user" not in present:
        raise UserError(f"give --uid, as this host has no ordinary account named {name}")
    annotations = {f"{GROUP}/{key}": value or None for key, value in settings.items()}
    if namespace:
        return cluster.patch("namespaces", name, {"metadata": {"annotations": annotations}})
    annotations = {key: value for key, value in annotations.items() if value}
    return cluster.create(path("namespaces", api="v1"), manifest("Namespace", name, "v1", annotations=annotations))


def _warn_of_shared_uid(cluster: Cluster, namespace: Json) -> None:
    key, own = f"{GROUP}/run-as-user", namespace["metadata"]
    for other in (each["metadata"] for each in cluster.items(path("namespaces", api="v1"))):
        if other["name"] != own["name"] and other.get("annotations", {}).get(key) == own["annotations"][key]:
            say(f"Warning: {other['name']} has the same uid, so each can change the other's files.")


def _grant(cluster: Cluster, namespace: Json, secrets: bool | None) -> None:
    from yarn_operator.api.names import SECRETS_ROLE
    from yarn_operator.api.rights import AGENT_ACCOUNT, SECRETS_READER_ROLE, USER_ROLE, VIEWER_ROLE

    name = namespace["metadata"]["name"]
    account = cluster.apply(manifest("ServiceAccount", name, "v1", namespace=name))
    if "deletionTimestamp" in account["metadata"]:
        raise UserError(f"the account of {name} is half deleted: run `kubectl yarn revoke-user {name}` first")
    person = [{"kind": "ServiceAccount", "namespace": name, "name": name}]
    bind(cluster, USER_ROLE, f"ClusterRole/{USER_ROLE}", person, {"namespace": name})
    if not cluster.find(path("resourcequotas", name, USER_ROLE, "v1")):  # an admin may have changed it
        quota = manifest("ResourceQuota", USER_ROLE, "v1") | {"spec": {"hard": {"secrets": MAX_SECRETS}}}
        cluster.create(path("resourcequotas", name, api="v1"), quota)
    bind(cluster, f"yarn-user-{name}", f"ClusterRole/{VIEWER_ROLE}", person, owned_by(namespace))
    if secrets:
        agents = cluster.get(path("clusterrolebindings", name=AGENT_ACCOUNT, api=RBAC))["subjects"]
        bind(cluster, SECRETS_ROLE, f"ClusterRole/{SECRETS_ROLE}", agents, {"namespace": name})
    elif secrets is False:
        for binding in (SECRETS_ROLE, SECRETS_READER_ROLE):
            cluster.delete(path("rolebindings", name, binding, RBAC))


def _write_kubeconfig(cluster: Cluster, name: str, file: Path) -> None:
    import yaml

    from yarn_operator.support.state_folder import write_private

    request = {"spec": {"expirationSeconds": TOKEN_SECONDS}}
    token = cluster.create(f"{path('serviceaccounts', name, name, 'v1')}/token", request)["status"]
    connection = cluster.connection()
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "yarn", "cluster": connection}],
        "users": [{"name": name, "user": {"token": token["token"]}}],
        "contexts": [{"name": f"{name}@yarn", "context": {"cluster": "yarn", "user": name, "namespace": name}}],
        "current-context": f"{name}@yarn",
    }
    write_private(file, yaml.safe_dump(config, sort_keys=False).encode())
    print(f"{file} written, good until {token['expirationTimestamp'][:10]}: give it to {name} alone", flush=True)
    warn_of_loopback(connection["server"])


def add_user(
    context: typer.Context,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The person's login, which names their namespace.")],
    uid: Annotated[int | None, typer.Option(min=1, max=MAX_ID, metavar="N", help="Their containers' uid.")] = None,
    gid: Annotated[int | None, typer.Option(min=1, max=MAX_ID, metavar="N", help="Their containers' gid.")] = None,
    groups: Annotated[str | None, typer.Option(metavar="N,...", help="Further gids.")] = None,
    queue: Annotated[str | None, typer.Option("--queue", metavar="QUEUE", help="Made if it is missing.")] = None,
    home: Annotated[str | None, typer.Option(metavar="PATH", help="Their home folder on the nodes.")] = None,
    secrets: Annotated[bool | None, typer.Option(help="Let their jobs use their Secrets.")] = None,
    kubeconfig_out: Annotated[Path | None, typer.Option(metavar="FILE", help="If not NAME.kubeconfig.")] = None,
) -> None:
    """Add or update a person, and write their kubeconfig. Ids and home default to their account on this host."""
    from yarn_operator.api.names import NODE_NAME
    from yarn_operator.api.rights import USER_ROLE

    cluster: Cluster = context.obj
    _check_name(name)
    if groups and not all(re.fullmatch("[0-9]{1,10}", each) and 0 < int(each) <= MAX_ID for each in groups.split(",")):
        raise UserError("--groups takes gids above 0, separated by commas")
    if home and not re.fullmatch(r"/[^:\n]*", home):
        raise UserError("--home takes an absolute path, with no colon")
    if queue and not re.fullmatch(NODE_NAME, queue):
        raise UserError(f"{queue!r} cannot name a queue: use lower-case letters, digits, - and .")
    file = kubeconfig_out or Path(f"{name}.kubeconfig")
    if not file.parent.is_dir():
        raise UserError(f"there is no folder {file.parent} to write the kubeconfig in")
    if file.exists() and not (file.is_file() and f" {name}@yarn\n".encode() in file.read_bytes()):
        raise UserError(f"{file} is not an earlier kubeconfig of {name}, so it stays: give another --kubeconfig-out")
    if not cluster.find(path("clusterroles", name=USER_ROLE, api=RBAC)):
        raise UserError(f"this cluster has no ClusterRole {USER_ROLE}: is this release of yarn-operator on it?")

    given = {"run-as-group": gid, "supplemental-groups": groups, "default-queue": queue, "home": home}
    present = cluster.find(path("namespaces", name=name, api="v1"))
    # First, as only the annotation says which queue they leave.
    if present and queue is not None and (old := _annotations(present).get(f"{GROUP}/default-queue")):
        dismiss(cluster, name, old, queue)
    namespace = _write_namespace(cluster, name, present, uid, given)
    settings = [each for each in namespace["metadata"]["annotations"].items() if each[0].startswith(f"{GROUP}/")]
    print(plain(f"namespace/{name}: " + " ".join(f"{key.partition('/')[2]}={value}" for key, value in settings)))
    _warn_of_shared_uid(cluster, namespace)
    if queue:
        admit(cluster, name, queue)
    _grant(cluster, namespace, secrets)
    _write_kubeconfig(cluster, name, file)


def revoke_user(
    context: typer.Context, name: Annotated[str, typer.Argument(metavar="USER", help="The person's namespace.")]
) -> None:
    """End every kubeconfig of a person. Their work and settings stay."""
    _check_name(name)
    cluster: Cluster = context.obj
    if not cluster.delete(account := path("serviceaccounts", name, name, "v1")):
        raise UserError(f"{name} has no credential from add-user")
    if cluster.find(account):  # whoever has the kubeconfig can put a finalizer on it
        cluster.kubectl("patch", "-n", name, "serviceaccount", name, '--patch={"metadata": {"finalizers": null}}')
    print(f"{name} revoked", flush=True)
    say(f"The API server refuses it within 10 s. `kubectl yarn add-user {name}` writes a new kubeconfig.")
