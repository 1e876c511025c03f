"""The public API for device plugins. It knows nothing of Kubernetes or Docker."""

from yarn_operator.api.runtime_spec import (
    DeviceRuntimeSpec,
    MountDeviceSpec,
    MountVolumeSpec,
    VolumeSpec,
    YarnRuntimeType,
)
from yarn_operator.plugins.base import AllocationRequest, Device, DevicePlugin, DeviceUsage, PluginError

__all__ = [
    "AllocationRequest",
    "Device",
    "DevicePlugin",
    "DeviceRuntimeSpec",
    "DeviceUsage",
    "MountDeviceSpec",
    "MountVolumeSpec",
    "PluginError",
    "VolumeSpec",
    "YarnRuntimeType",
]
