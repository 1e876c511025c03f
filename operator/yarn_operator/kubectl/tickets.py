"""A YarnTicket proves to an agent that the API server let this person do one thing, without their credential."""

import hashlib
import secrets
import time
from dataclasses import dataclass

from yarn_operator.kubectl.cluster import Cluster, KubectlError, manifest, path
from yarn_operator.kubectl.output import Json
from yarn_operator.support.errors import UserError

RENEW_SECONDS = 45


def ticket_name(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


def create_ticket(cluster: Cluster, spec: Json, dry_run: bool = False, namespace: str | None = None) -> str:
    """Returns its secret, of which the API server sees only the hash."""
    secret = secrets.token_hex(32)
    tickets = path("yarntickets", namespace or cluster.namespace) + ("?dryRun=All" if dry_run else "")
    try:
        cluster.create(tickets, manifest("YarnTicket", ticket_name(secret)) | {"spec": spec})
    except KubectlError as error:
        if error.reason not in ("Forbidden", "Invalid"):
            raise
        why = str(error).rpartition("denied request: ")[2].rpartition("is forbidden: ")[2]
        subject = f" on {cluster.namespace}/{spec['allocation']}" if "allocation" in spec else ""
        raise UserError(f"{spec['action']}{subject} is forbidden: {why}") from None
    return secret


class DevicesTicket:
    """The one ticket that `top` shows to every agent. It is made anew well before it expires."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._secret, self._renew_at = cluster, "", 0.0

    def secret(self) -> str:
        if time.time() >= self._renew_at:  # the monotonic clock stands still while a laptop sleeps
            self._renew_at = time.time() + RENEW_SECONDS
            self._secret = create_ticket(self._cluster, {"action": "Devices"}, namespace="default")
        return self._secret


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
        try:
            secret = create_ticket(self.cluster, spec | {"user": self.cluster.user()}, dry_run)
        except UserError as error:
            if "must name whoever makes it" not in str(error):
                raise
            secret = create_ticket(self.cluster, spec | {"user": self.cluster.user(ask_again=True)}, dry_run)
        return {"namespace": self.cluster.namespace, "secret": secret, "op": op, **fields}


def target_on(cluster: Cluster, allocation: str, node: str) -> Target:
    if not (endpoint := cluster.get(path("yarnnodes", name=node)).get("status", {}).get("endpoint")):
        raise UserError(f"the agent of {node} has published no address: is it up to date?")
    return Target(cluster, allocation, node, endpoint)
