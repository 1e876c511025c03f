"""What a load measures."""

import math
from collections.abc import Sequence
from typing import NamedTuple


class Figure(NamedTuple):
    name: str
    unit: str
    ours: float
    peer: float | None = None
    target: str = ""
    met: bool = True

    @property
    def cells(self) -> list[str]:
        ours, peer = (
            f"{rounded(each)} {self.unit}".strip() if each is not None else "" for each in (self.ours, self.peer)
        )
        ratio = f"{self.ours / self.peer:.2f}" if self.peer else ""
        return [self.name, ours, peer, ratio, self.target + ("" if self.met else ": MISSED")]


def rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def percentile(samples: Sequence[float], percent: int) -> float:
    return sorted(samples)[math.ceil(len(samples) * percent / 100) - 1]
