import time


class Recent:
    """A set that forgets each key after a while."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._until: dict[str, float] = {}  # the soonest first

    def add(self, key: str) -> None:
        self._until.pop(key, None)
        self._until[key] = time.monotonic() + self._seconds
        while (oldest := next(iter(self._until))) not in self:
            del self._until[oldest]

    def __contains__(self, key: object) -> bool:
        return self._until.get(str(key), 0) > time.monotonic()

    def now(self) -> set[str]:
        return {key for key in self._until if key in self}
