"""An XID is an event: it is delivered once, when it appears in the profile, and not again after a restart."""

import json
from contextlib import suppress
from pathlib import Path

from yarn_operator.support.state_folder import write_private


class Xids:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._delivered: dict[str, int] = {}
        with suppress(FileNotFoundError, ValueError, TypeError):
            self._delivered = dict(json.loads(file.read_bytes()))

    def next_new(self, present: dict[str, int]) -> str | None:
        """Given the profile's XIDs by UUID, the UUID of one that has not been delivered yet."""
        delivered = dict(self._delivered.items() & present.items())
        new = next((uuid for uuid in present if uuid not in delivered), None)
        if new:
            delivered[new] = present[new]
        if delivered != self._delivered:
            self._delivered = delivered
            write_private(self._file, json.dumps(delivered).encode())
        return new
