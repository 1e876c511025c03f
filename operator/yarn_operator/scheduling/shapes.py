"""What a job needs of a node. Many jobs share one shape, so what is learnt about it is learnt once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from yarn_operator.api.allocation import AllocationSpec
from yarn_operator.api.quantity import Amounts, is_device, to_quantity
from yarn_operator.api.requirement import DeviceRequirement
from yarn_operator.scheduling.decisions import Wait
from yarn_operator.scheduling.requirements import describe, device_passes, for_resource


class Misfit(NamedTuple):
    """Why a node does not fit, worded to follow a count: "1 has ...", "4 have ..."."""

    one: str
    many: str
    rest: str

    def counted(self, nodes: int) -> str:
        return f"{nodes} {self.one if nodes == 1 else self.many} {self.rest}"


def has(rest: str) -> Misfit:
    return Misfit("has", "have", rest)


@dataclass(frozen=True)
class PodTerms:
    """What Kubernetes has to say about a Pod's allocation."""

    requests: Amounts = field(default_factory=dict)
    unfit: Mapping[str, str] = field(default_factory=dict)  # by node, what is wrong there; it follows "has"
    refusal: Wait | None = None
    protected: bool = False  # it could not be evicted now


class Ask:
    """An amount of one resource, with the words for each way of lacking it."""

    def __init__(self, resource: str, amount: int, requirements: Sequence[DeviceRequirement] = ()) -> None:
        self.resource, self.amount, self.requirements = resource, amount, requirements
        self.demands = repr(requirements) if requirements else ""
        such = f"{resource} with {' and '.join(map(describe, requirements))}" if requirements else resource
        too_few = "no" if amount == 1 else f"under {to_quantity(resource, amount)}"
        self.absent, self.none_such = has(f"no {resource}"), has(f"no {such}")
        self.too_few, self.too_few_alike = has(f"{too_few} free {such}"), has(f"{too_few} free {such} of one kind")
        self._keys = [each.key for each in requirements]
        self._verdicts: dict[object, bool] = {}

    def accepts(self, attributes: Mapping[str, str]) -> bool:
        if (values := tuple(map(attributes.get, self._keys))) not in self._verdicts:
            self._verdicts[values] = device_passes(self.requirements, attributes)
        return self._verdicts[values]


class Shape:
    def __init__(self, spec: AllocationSpec, amounts: Amounts, spread: tuple[str, int] | None, pod: PodTerms | None):
        """`spread` is an application with its maxPerNode."""
        self.amounts, self.spread, self.pod = amounts, spread, pod
        self.runtime, self.ports = spec.runtime, sorted(spec.host_ports)
        self.node_demands = [
            (each, has(each.key) if each.operator == "DoesNotExist" else Misfit("lacks", "lack", describe(each)))
            for each in spec.node_attributes
        ]
        self.devices = [
            Ask(name, amounts[name], for_resource(spec.device_attributes, name))
            for name in sorted(filter(is_device, amounts))
        ]
        self.cpu_and_memory = [Ask(name, amounts[name]) for name in sorted(amounts) if not is_device(name)]
        self.device_kinds = frozenset(ask.resource for ask in self.devices)
        self.device_count = sum(ask.amount for ask in self.devices)
        # Shapes with one `selector` suit the same hosts; with one `up_to_devices`, they also find the same devices.
        kinds = [(ask.resource, ask.demands) for ask in self.devices]
        self.selector = repr((self.runtime, spec.node_attributes, pod and pod.unfit, kinds))
        self.up_to_devices = repr((self.selector, [ask.amount for ask in self.devices]))


class Shapes:
    def __init__(self) -> None:
        self._known: dict[object, Shape] = {}

    def of(self, spec: AllocationSpec, amounts: Amounts, spread: tuple[str, int] | None, pod: PodTerms | None) -> Shape:
        key: tuple[object, ...] = (*amounts.items(), spec.runtime, spec.host_ports, spread, pod and repr(pod))
        for each in spec.node_attributes:
            key += ((each.key, each.operator, *each.values),)
        for it in spec.device_attributes:
            key += ((it.key, it.operator, *it.values), it.resource)
        if (shape := self._known.get(key)) is None:
            shape = self._known[key] = Shape(spec, amounts, spread, pod)
        return shape
