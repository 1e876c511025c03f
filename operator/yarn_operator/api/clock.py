"""The cluster's time, which is its API server's. A host's own clock may be wrong, or be stepped at any moment."""

import time
from datetime import UTC, datetime, timedelta

TOLERANCE_SECONDS = 2  # an HTTP date has whole seconds


class Clock:
    def __init__(self) -> None:
        self._offset: float | None = None  # the cluster's time, less the monotonic clock's

    def observe(self, date: datetime, asked_at: float) -> None:
        """`date` is that of the answer to a request that was sent at `asked_at`, by the monotonic clock."""
        earliest, latest = date.timestamp() - time.monotonic(), date.timestamp() + 1 - asked_at
        guess = time.time() - time.monotonic() if self._offset is None else self._offset
        self._offset = min(max(guess, earliest), latest)

    @property
    def skew(self) -> timedelta:
        """How far this host's clock is ahead."""
        seconds = 0 if self._offset is None else time.time() - time.monotonic() - self._offset
        return timedelta(seconds=round(seconds) if abs(seconds) > TOLERANCE_SECONDS else 0)

    def now(self) -> datetime:
        return datetime.fromtimestamp(time.time(), UTC) - self.skew


clock = Clock()
