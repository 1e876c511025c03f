"""Calls a plugin's hooks and checks the answers. The agent and the test kit both go through here."""

import dataclasses
import re
from collections.abc import Sequence

from pydantic import TypeAdapter

from yarn_operator.api.names import RESOURCE_NAME, check_attributes
from yarn_operator.api.quantity import is_device
from yarn_operator.api.runtime_spec import DeviceRuntimeSpec, YarnRuntimeType
from yarn_operator.plugins.base import AllocationRequest, Device, DevicePlugin, DeviceUsage, PluginError

MAX_DEVICES = 1024
_SPEC = TypeAdapter(DeviceRuntimeSpec)
_USAGE = TypeAdapter(dict[str, DeviceUsage])


def check_resource_name(name: object) -> None:
    if not (isinstance(name, str) and re.fullmatch(RESOURCE_NAME, name) and is_device(name)):
        raise PluginError(f"a resource needs a name such as acme.com/fpga, not {name!r}")


def resource_of(plugin: DevicePlugin, device: Device) -> str:
    return device.resource or plugin.resource_name


def pool_of(device: Device) -> str:
    kind = " ".join(device.attributes.get(key, "") for key in ("model", "memory"))
    return "-".join(re.findall(r"[^\W_]+", kind.lower())) or "default"


def devices(plugin: DevicePlugin) -> list[Device]:
    found = list(plugin.get_devices() or [])
    if len(found) > MAX_DEVICES:
        raise PluginError(f"get_devices returned more than {MAX_DEVICES} devices")
    seen = set()
    for device in found:
        if not isinstance(device, Device):
            raise PluginError(f"get_devices returned {device!r}, which is not a Device")
        if device.id in seen:
            raise PluginError(f"get_devices returned the id {device.id!r} twice")
        seen.add(device.id)
        check_resource_name(resource := resource_of(plugin, device))
        if resource.rpartition("/")[0] != plugin.resource_name.rpartition("/")[0]:
            raise PluginError(f"the resource {resource} does not have the prefix of {plugin.resource_name}")
    return found


def node_attributes(plugin: DevicePlugin) -> dict[str, str]:
    try:
        return check_attributes({name: str(value) for name, value in plugin.get_node_attributes().items()})
    except ValueError as error:
        raise PluginError(f"get_node_attributes: {error}") from None


def pick(plugin: DevicePlugin, available: Sequence[Device], count: int, request: AllocationRequest) -> list[Device]:
    offered = {device.id: device for device in available}
    ids = [device.id for device in plugin.allocate_devices(list(available), count, request)]
    if len(ids) != count or len(offered.keys() & ids) != count:
        raise PluginError(f"allocate_devices must return {count} of {list(offered)}, not {ids}")
    return [offered[each] for each in ids]


def spec(plugin: DevicePlugin, given: Sequence[Device], runtime: YarnRuntimeType) -> DeviceRuntimeSpec:
    answer = plugin.on_devices_allocated(list(given), runtime)
    if not isinstance(answer, DeviceRuntimeSpec | None):
        raise PluginError(f"on_devices_allocated returned {answer!r}, which is not a DeviceRuntimeSpec")
    # Its fields may have been changed since it was made.
    return _SPEC.validate_python(dataclasses.asdict(answer) if answer else {})


def usage(plugin: DevicePlugin, given: Sequence[Device]) -> dict[str, DeviceUsage]:
    return _USAGE.validate_python(plugin.get_usage(list(given)))
