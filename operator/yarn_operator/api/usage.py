"""YarnUsage: who used what on one day."""

from pydantic import ConfigDict

from yarn_operator.api.base import Column, Model, Moment, Resource, rules


class UsageEntry(Model):
    user: str
    """The namespace."""
    queue: str
    """The queue."""
    resource: str
    """cpu, memory or a kind of device."""
    model: str = ""
    """For a device, its pool: its model and memory."""
    seconds: float = 0
    """Device-seconds, cpu-seconds or GiB-seconds, until accountedUntil."""
    held: float = 0
    """The devices, cpus or GiB in use at accountedUntil."""


class UsageStatus(Model):
    accounted_until: Moment | None = None
    """When use last changed, or the day ended. For the newest record, add `held` times the seconds since."""
    entries: list[UsageEntry] = []
    """One for each user, queue, resource and model."""


class YarnUsage(Resource):
    """The totals of one UTC day, named by its date. The operator makes them, and never deletes them."""

    model_config = ConfigDict(
        json_schema_extra=rules(("self.metadata.name.matches('^[0-9]{4}-[0-9]{2}-[0-9]{2}$')", "name it by its date"))
    )

    plural = "yarnusages"
    short_name = "yu"
    everyday = False
    columns = [Column("Accounted until", ".status.accountedUntil")]

    status: UsageStatus = UsageStatus()
    """The totals."""
