"""The agent's config file."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, WrapValidator

from yarn_operator.agent.node.attributes import parse_config_string
from yarn_operator.api.names import check_attributes
from yarn_operator.api.quantity import LARGEST, MEMORY, Quantity, to_amount
from yarn_operator.api.runtime_spec import RuntimeName
from yarn_operator.api.settings import Settings

Duration = Annotated[float, Field(gt=0)]


def _or_just(key: str) -> BeforeValidator:
    """Lets an entry be written as its main value alone."""
    return BeforeValidator(lambda value: {key: value} if isinstance(value, str) else value)


def _absolute(path: Path) -> Path:
    if not path.is_absolute():
        raise ValueError(f"{path} must be an absolute path")
    return path


def _port_range(text: Any) -> Any:
    match = re.fullmatch(r"\s*([0-9]{1,5})(?:\s*-\s*([0-9]{1,5}))?\s*", str(text))
    if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]) <= 65535:
        raise ValueError(f"{text!r} is not a port or a range such as 8000-8999")
    return int(match[1]), int(match[2] or match[1])


def _attributes(written: Any) -> Any:
    if isinstance(written, dict):
        return {name: value for name, value in written.items() if value is not None}
    return parse_config_string(written) if isinstance(written, str) else written


def _log_size(size: int | str) -> int | str:
    if 0 < to_amount(MEMORY, size) < 2**16:
        raise ValueError(f"{size} is counted in bytes: write 64Ki or more, or 0 for no cap of ours")
    return size


def _host_network(written: Any, validate: Callable[[Any], Any]) -> Any:
    try:
        return validate(written)
    except ValidationError:
        raise ValueError(f"write true, false or gangs, not {written!r}") from None


PortRanges = list[Annotated[tuple[int, int], BeforeValidator(_port_range)]]
AbsolutePath = Annotated[Path, AfterValidator(_absolute)]
Attributes = Annotated[dict[str, str], BeforeValidator(_attributes), AfterValidator(check_attributes)]


class PluginEntry(Settings):
    name: str
    options: dict[str, Any] = {}


class AllowedMount(Settings):
    path: AbsolutePath
    read_only: bool = False


class Script(Settings):
    path: AbsolutePath
    args: list[str] = []
    interval_seconds: Duration = 600
    timeout_seconds: Duration = 60


class HealthScript(Script):
    interval_seconds: Duration = 30


class AgentConfig(Settings):
    version: Literal["1"] = "1"
    plugins: list[Annotated[PluginEntry, _or_just("name")]] = [PluginEntry(name="nvidia"), PluginEntry(name="nec")]
    allowed_mounts: list[Annotated[AllowedMount, _or_just("path")]] = []
    allowed_runtimes: list[RuntimeName] = [RuntimeName.DOCKER]
    allowed_host_ports: PortRanges = []
    gang_ports: PortRanges = Field(default=[(29600, 29699)], max_length=16)
    max_log_size: Annotated[Quantity, AfterValidator(_log_size)] = "64Mi"
    registry_logins: AbsolutePath | None = None
    allow_host_network: Annotated[bool | Literal["gangs"], WrapValidator(_host_network)] = False
    max_processes: int | None = Field(default=None, ge=16, le=2**22)
    attributes: Attributes = {}
    attribute_script: Annotated[Script, _or_just("path")] | None = None
    health_script: Annotated[HealthScript, _or_just("path")] | None = None
    detect_strangers: bool = True
    device_failure_retries: int = Field(default=3, ge=0)
    cdi_dir: AbsolutePath = Path("/var/run/cdi")
    kubelet_dir: AbsolutePath = Path("/var/lib/kubelet")
    cpu: Quantity | None = None
    memory: Quantity | None = None
    host_ip: str | None = Field(default=None, alias="hostIP")
    heartbeat_seconds: Duration = 10
    rescan_seconds: Duration = 3
    plugin_timeout_seconds: Duration = 20
    device_wait_seconds: Duration = 120

    @property
    def max_log_bytes(self) -> int:
        return min(to_amount(MEMORY, self.max_log_size), LARGEST)
