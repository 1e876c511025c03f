"""All that the agent knows of one allocation when it decides the next action."""

from dataclasses import dataclass, field
from datetime import datetime
from enum import Enum, auto

from yarn_operator.agent.devices.ledger import Claim, Ending
from yarn_operator.agent.runtimes.base import Workload
from yarn_operator.api.allocation import DeviceAllocation


@dataclass(frozen=True)
class Obstacle:
    """What delays a launch. If it lasts, the attempt is requeued."""

    reason: str
    message: str
    since: datetime
    requeue_reason: str


@dataclass
class Progress:
    """How far this process has taken one attempt. It is only in memory: after a restart, these steps are repeated."""

    attempt: int = 0
    pulling: str | None = None  # while the image is fetched: how far that is, or "" before it has begun
    has_image: bool = False
    claimed: bool = False
    started: bool = False
    obstacle: Obstacle | None = None
    retry_time: datetime | None = None
    failures: int = 0
    failure: Ending | None = None
    published: bool = False
    grace_cap: int | None = None
    told_plugins: bool = False
    signalled: set[str] = field(default_factory=set)  # workloads, by id
    logs_saved: set[str] = field(default_factory=set)


class Absence(Enum):
    """Why an allocation is not in the agent's cache, as a GET has confirmed."""

    DELETED = auto()
    MOVED = auto()  # it is Pending, or on another node
    CACHE_BEHIND = auto()  # it is bound here after all
    OTHER_CLUSTER = auto()  # its workload was started for a cluster that has since been replaced


@dataclass(frozen=True)
class Observation:
    cluster: str
    host_ip: str
    boot_time: datetime
    allocation: DeviceAllocation | None = None
    restored: bool = False  # the allocation comes from a backup, and may have left this node since
    absence: Absence | None = None
    claim: Claim | None = None
    workloads: list[Workload] | None = field(default_factory=list)  # None: the runtime does not answer
    controls_workloads: bool = True
    fault: str | None = None  # of one of its devices
    progress: Progress = field(default_factory=Progress)
    wait_seconds: float = 120  # how long an obstacle may last
    fault_retries: int = 3
