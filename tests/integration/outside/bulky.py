"""A plugin whose answer is within the bound for one plugin."""

from yarn_operator.plugins import Device, DevicePlugin, DeviceRuntimeSpec


class Bulky(DevicePlugin):
    def __init__(self, resource, count):
        self.resource_name, self.count = resource, count

    def get_devices(self):
        return [Device(id=str(i), attributes=dict.fromkeys("abcd", "x" * 250)) for i in range(self.count)]

    def on_devices_allocated(self, devices, runtime):
        return DeviceRuntimeSpec()
