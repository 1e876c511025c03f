"""YarnTicket: shows an agent or the operator that RBAC let the caller in, with no credential going to either."""

import hashlib
from enum import StrEnum

from pydantic import Field

from yarn_operator.api.base import AGE, Column, Model, Resource, rules
from yarn_operator.api.names import SECRETS_ROLE, ObjectName

TICKET_SECONDS = 60
DEVICES_NAMESPACE = "default"  # as for Events, this holds what is about the whole cluster


def ticket_name(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


class Action(StrEnum):
    LOGS = "Logs"
    EXEC = "Exec"
    PORT_FORWARD = "PortForward"
    WHY = "Why"
    DEVICES = "Devices"
    SECRETS = "Secrets"


# The verb and the subresource of the allocation that each stream needs.
STREAM_RIGHTS = {
    Action.LOGS: ("get", "log"),
    Action.EXEC: ("create", "exec"),
    Action.PORT_FORWARD: ("create", "portforward"),
}


class Person(Model):
    username: str
    """As the API server knows them."""
    uid: str | None = None
    """Their UID there."""
    groups: list[str] = []
    """Their groups."""
    extra: dict[str, list[str]] = {}
    """What else their authenticator says of them."""


class TicketSpec(Model):
    allocation: ObjectName | None = None
    """The DeviceAllocation, in the same namespace. Devices needs none."""
    action: Action
    """What is asked. The operator answers Why and Secrets; agents do the rest."""
    node: ObjectName | None = None
    """The one YarnNode that may take it or, for Secrets, that asks."""
    user: Person | None = None
    """For a stream, who asks. The agent closes the stream when they lose the right to it."""
    public_key: str | None = Field(default=None, max_length=64)
    """For Secrets, the X25519 key to encrypt them for, in base64."""


class Refusal(Model):
    reason: str
    """Why, in one word."""
    message: str
    """Why, for a person."""
    transient: bool = False
    """Asking again may work."""


def secrets_not_allowed(namespace: str) -> Refusal:
    advice = f"bind the ClusterRole {SECRETS_ROLE} to the agents there, as `kubectl yarn add-user --secrets` does"
    return Refusal(reason="SecretsNotAllowed", message=f"jobs may not use Secrets in {namespace}: {advice}")


class Verdict(Model):
    name: str
    """The queue or the node."""
    verdict: str
    """What it means for the allocation."""


class TicketStatus(Model):
    answered: bool = False
    """The operator has answered."""
    place: int | None = None
    """Its place among those that wait in its queue and partition, from 1. Left out: it is not in line."""
    waiting: int | None = None
    """How many wait there."""
    queues: list[Verdict] = []
    """Its queue, and each one above it."""
    nodes: list[Verdict] = []
    """The nodes, those nearest to fitting first."""
    secrets: str | None = None
    """The values that the allocation names in Secrets, encrypted for spec.publicKey."""
    refusal: Refusal | None = None
    """Why there are no secrets."""


class YarnTicket(Resource):
    """One request from `kubectl yarn` or an agent. Its name is the SHA-256 of a secret. It lasts for a minute."""

    plural = "yarntickets"
    short_name = "yt"
    namespaced = True
    everyday = False
    columns = [Column("Action", ".spec.action"), Column("Allocation", ".spec.allocation"), AGE]

    spec: TicketSpec = Field(json_schema_extra=rules(("self == oldSelf", "a ticket cannot be changed")))
    """What is asked."""
    status: TicketStatus = TicketStatus()
    """The operator's answer."""
