"""YarnTicket: how `kubectl yarn` shows an agent that RBAC let it in, with no credential going to the node."""

import hashlib
from enum import StrEnum

from pydantic import Field

from yarn_operator.api.base import AGE, Column, Model, Resource, rules
from yarn_operator.api.names import ObjectName

TICKET_SECONDS = 60


def ticket_name(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


class Action(StrEnum):
    LOGS = "Logs"
    EXEC = "Exec"
    PORT_FORWARD = "PortForward"
    WHY = "Why"


class TicketSpec(Model):
    allocation: ObjectName
    """The DeviceAllocation, in the same namespace."""
    action: Action
    """What is asked. The operator answers Why; the node's agent does the rest."""
    node: ObjectName | None = None
    """The one YarnNode that may take it."""


class Verdict(Model):
    name: str
    """The queue or the node."""
    verdict: str
    """What it means for the allocation."""


class TicketStatus(Model):
    answered: bool = False
    """The operator has answered Why."""
    place: int | None = None
    """Its place among those that wait in its queue and partition, from 1. Left out: it is not in line."""
    waiting: int | None = None
    """How many wait there."""
    queues: list[Verdict] = []
    """Its queue, and each one above it."""
    nodes: list[Verdict] = []
    """The nodes, those nearest to fitting first."""


class YarnTicket(Resource):
    """One request from `kubectl yarn`. Its name is the SHA-256 of a secret. It works once, within a minute."""

    plural = "yarntickets"
    short_name = "yt"
    namespaced = True
    everyday = False
    columns = [Column("Action", ".spec.action"), Column("Allocation", ".spec.allocation"), AGE]

    spec: TicketSpec = Field(json_schema_extra=rules(("self == oldSelf", "a ticket cannot be changed")))
    """What is asked."""
    status: TicketStatus = TicketStatus()
    """The answer to Why."""
