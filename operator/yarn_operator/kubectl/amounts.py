"""Quantities and durations, as people write and read them."""

import re

from yarn_operator.kubectl.output import Json
from yarn_operator.support.errors import UserError

GIB = 2**30
_SCALES = {
    **{f"{letter}i": 1024.0**power for power, letter in enumerate("KMGTPE", 1)},
    **{letter: 1000.0**power for power, letter in enumerate("num kMGTPE", -3)},
}
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def number(quantity: int | str) -> float:
    """The value of a quantity that the API server has accepted."""
    digits = str(quantity).rstrip("numkKMGTPEi")
    return float(digits) * _SCALES.get(str(quantity)[len(digits) :], 1)


def show(resource: str, quantity: int | str) -> str:
    value = number(quantity)
    return f"{round(value / GIB, 1):.10g}Gi" if resource == "memory" else f"{value:.10g}"


def devices(amounts: Json) -> list[str]:
    return sorted(set(amounts) - {"cpu", "memory"})


def summary(amounts: Json) -> str:
    """The devices or, where there are none, cpu and memory."""
    return ", ".join(f"{show(name, amounts[name])} {name}" for name in devices(amounts) or sorted(amounts))


def load(device: Json) -> tuple[str, str]:
    """Its utilisation and its memory, each empty where it is not known."""
    percent, used, total = (device.get(key) for key in ("utilization", "memoryUsed", "memoryTotal"))
    memory = "" if used is None or not total else f"{used / GIB:.0f}/{total / GIB:.0f}Gi"
    return "" if percent is None else f"{percent:.0f}%", memory


def seconds(duration: str) -> int:
    if duration != "0" and not re.fullmatch(r"([0-9]{1,6}[smhdw])+", duration):
        raise UserError(f"{duration!r} is not a duration such as 90s, 1h30m or 7d")
    return sum(int(count) * _SECONDS[unit] for count, unit in re.findall(r"(\d+)(\D)", duration))
