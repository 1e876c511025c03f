"""YarnCluster: the root of the queue tree, and the report on the whole."""

from datetime import UTC, datetime
from typing import Annotated, NamedTuple

from pydantic import ConfigDict, Field

from yarn_operator.api.base import AGE, Column, Conditions, Model, Resource, rules
from yarn_operator.api.queue import AllocationLimits, Quantities

CLUSTER = "cluster"


class Identity(NamedTuple):
    """Of the ConfigMap that stands for the cluster. A restore makes that anew."""

    uid: str = ""
    created: datetime = datetime.min.replace(tzinfo=UTC)

    def is_newer_than(self, resource: Resource) -> bool:
        """If so, the resource may come from a backup."""
        return resource.metadata.creation_timestamp <= self.created


class ClusterSpec(AllocationLimits):
    lending_partitions: list[Annotated[str, Field(max_length=255)]] = Field(default=[], max_length=256)
    """Partitions that lend their idle room to the default partition's work, until their own needs it."""
    observe_only: bool = False
    """Preempt nothing. Waiting work only says whom it would preempt."""


class ClusterStatus(Model):
    total: Quantities = {}
    """The usable amounts of the nodes that take work or have some."""
    available: Quantities = {}
    """What is free on the nodes that take work."""
    minimum_allocation: Quantities = {}
    """The least of each resource that an allocation gets, if it gets any."""
    maximum_allocation: Quantities = {}
    """The most of each resource that one allocation can get."""
    running_count: int = 0
    """How many allocations are bound."""
    pending_count: int = 0
    """How many wait."""
    conditions: Conditions = []
    """Ready is true while some node takes work."""


class YarnCluster(Resource):
    """Settings and figures for the whole cluster. There is one, named cluster, which the operator makes."""

    model_config = ConfigDict(json_schema_extra=rules((f"self.metadata.name == '{CLUSTER}'", f"name it {CLUSTER}")))

    plural = "yarnclusters"
    short_name = "yc"
    columns = [
        Column("Running", ".status.runningCount", "integer"),
        Column("Pending", ".status.pendingCount", "integer"),
        Column("Nodes", '.status.conditions[?(@.type=="Ready")].message'),
        AGE,
        Column("Available", ".status.available", wide=True),
    ]

    spec: ClusterSpec = ClusterSpec()
    """Settings above all queues."""
    status: ClusterStatus = ClusterStatus()
    """YARN's cluster report."""
