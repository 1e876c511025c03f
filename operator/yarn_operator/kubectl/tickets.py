"""A YarnTicket proves to an agent that the API server let this person do one thing, without their credential."""

import hashlib
import secrets
from dataclasses import dataclass

from yarn_operator.kubectl.cluster import Cluster, KubectlError, manifest, path
from yarn_operator.kubectl.output import Json
from yarn_operator.support.errors import UserError


def ticket_name(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


def create_ticket(cluster: Cluster, spec: Json, dry_run: bool = False) -> str:
    """Returns its secret, of which the API server sees only the hash."""
    secret = secrets.token_hex(32)
    tickets = path("yarntickets", cluster.namespace) + ("?dryRun=All" if dry_run else "")
    try:
        cluster.create(tickets, manifest("YarnTicket", ticket_name(secret)) | {"spec": spec})
    except KubectlError as error:
        if error.reason not in ("Forbidden", "Invalid"):
            raise
        why = str(error).rpartition("denied request: ")[2].rpartition("is forbidden: ")[2]
        raise UserError(f"{spec['action']} on {cluster.namespace}/{spec['allocation']} is forbidden: {why}") from None
    return secret


@dataclass(frozen=True)
class Target:
    """An allocation, and the agent that has its container."""

    cluster: Cluster
    allocation: str
    node: str
    endpoint: Json

    def request(self, op: str, fields: Json, dry_run: bool = False) -> Json:
        """The first frame of one stream, with a fresh ticket."""
        action = {"logs": "Logs", "exec": "Exec", "attach": "Exec", "forward": "PortForward"}[op]
        spec = {"allocation": self.allocation, "action": action, "node": self.node}
        secret = create_ticket(self.cluster, spec, dry_run)
        return {"namespace": self.cluster.namespace, "secret": secret, "op": op, **fields}


def target_on(cluster: Cluster, allocation: str, node: str) -> Target:
    if not (endpoint := cluster.get(path("yarnnodes", name=node)).get("status", {}).get("endpoint")):
        raise UserError(f"the agent of {node} has published no address: is it up to date?")
    return Target(cluster, allocation, node, endpoint)
