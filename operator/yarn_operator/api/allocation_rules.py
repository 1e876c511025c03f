"""What the API server refuses in a DeviceAllocation at apply time. Each rule fits Kubernetes 1.32's cost budget."""

from yarn_operator.api.base import Json, rules
from yarn_operator.api.names import RESOURCE_NAME

MUTABLE_FIELDS = ("priority", "activeDeadlineSeconds", "ttlSecondsAfterFinished", "suspend")

RESOURCE_RULES = rules(
    (
        f"self.all(name, name.matches('{RESOURCE_NAME}'))",
        "a resource is cpu, memory or a name such as nvidia.com/gpu",
    ),
    (
        r"self.all(name, name in ['cpu', 'memory'] || type(self[name]) == int || !self[name].matches(r'\D'))",
        "devices come in whole numbers",
    ),
    (
        "!('memory' in self) || (type(self['memory']) == int ? self['memory'] == 0 || self['memory'] >= 6291456"
        " : !self['memory'].matches('^[1-9][0-9]{0,5}$|^[0-9]{0,6}[.][0-9]*$|^[1-9][0-9]{0,2}(Ki|k)$|^[1-5]Mi?$|m$'))",
        "memory is counted in bytes, and must be 6Mi or more: write 512Mi or 16Gi",
    ),
)


_SPEC_RULES = (
    (
        "(self.runtime == 'pod') == has(self.pod) && !(has(self.pod) && has(self.container))",
        "only the operator makes an allocation with runtime: pod; give a Pod a ResourceClaim instead",
    ),
    (
        "!has(self.deviceAttributes) || self.deviceAttributes.all(a, !has(a.resource) || a.resource in self.resources)",
        "deviceAttributes names a resource that is not in resources",
    ),
    ("self.runtime != 'docker' || !has(self.container) || has(self.container.image)", "a container needs an image"),
    (
        "self.runtime != 'default' || (has(self.container) && has(self.container.command)"
        " && size(self.container.command) > 0)",
        "runtime: default needs a container.command",
    ),
    (
        "self.runtime != 'default' || !has(self.container) || !has(self.container.mounts)",
        "runtime: default takes no mounts, as the process sees the node's own files",
    ),
)


BACKFILL_RULE = rules(
    (
        "!has(self.status) || !has(self.status.grant) || !has(self.status.grant.backfillUntil)"
        " || !has(self.spec.activeDeadlineSeconds)"
        " || self.spec.activeDeadlineSeconds <= self.status.grant.maxDeadlineSeconds"
        " || (has(oldSelf.spec.activeDeadlineSeconds)"
        " && self.spec.activeDeadlineSeconds <= oldSelf.spec.activeDeadlineSeconds)",
        "it was backfilled into room that is reserved for another, so its activeDeadlineSeconds cannot be raised",
    )
)


def add_spec_rules(schema: Json) -> None:
    # A rule on a field runs only when both versions have it, so immutability is checked from here.
    frozen = [name for name in schema["properties"] if name not in MUTABLE_FIELDS]
    same = "has(self.{0}) == has(oldSelf.{0}) && (!has(self.{0}) || self.{0} == oldSelf.{0})"
    advice = "cannot be changed: delete the allocation and apply it again"
    schema.update(rules(*_SPEC_RULES, *((same.format(name), f"{name} {advice}") for name in frozen)))
