"""Output that is kept in a file, with the older half beside it as FILE.1."""

import asyncio
import os
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from yarn_operator.agent.runtimes.base import STDOUT, Output

CHUNK_BYTES = 2**16
POLL_SECONDS = 0.2


def _older(file: Path) -> Path:
    return file.with_name(f"{file.name}.1")


def trim(file: Path, max_bytes: int) -> None:
    """By copying, as the writer keeps the file open. What it writes in that moment is lost."""
    with suppress(OSError):
        if 0 < max_bytes // 2 < (size := file.stat().st_size):
            with file.open("rb") as source, _older(file).open("wb") as target:
                source.seek(size - max_bytes // 2)
                target.write(source.read(max_bytes // 2))
            os.truncate(file, 0)


def _last_lines(file: Path, count: int | None) -> tuple[bytes, int]:
    """With the place in the file at which they end."""
    older = _older(file).read_bytes() if _older(file).exists() else b""
    newer = file.read_bytes()
    whole = older + newer
    return whole if count is None else b"".join(deque(whole.splitlines(keepends=True), count)), len(newer)


async def file_logs(file: Path, tail: int | None, goes_on: Callable[[], Awaitable[bool]] | None = None) -> Output:
    so_far, place = await asyncio.to_thread(_last_lines, file, tail)
    for start in range(0, len(so_far), CHUNK_BYTES):
        yield STDOUT, so_far[start : start + CHUNK_BYTES]
    if goes_on is None:
        return
    with file.open("rb") as source:
        source.seek(place)
        while True:
            more = await goes_on()
            if os.fstat(source.fileno()).st_size < source.tell():
                source.seek(0)
            while chunk := source.read(CHUNK_BYTES):
                yield STDOUT, chunk
            if not more:
                return
            await asyncio.sleep(POLL_SECONDS)
