"""Keeps the kernel's OOM killer away from our own programs."""

from contextlib import suppress
from pathlib import Path

# At -1000 a program of ours that leaked could never be killed, and would take the host down.
OOM_SCORE_ADJUST = -998


def be_killed_last() -> None:
    """Children inherit this. Without CAP_SYS_RESOURCE the kernel refuses, and the score stays as it is."""
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text(str(OOM_SCORE_ADJUST))
