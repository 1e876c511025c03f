"""Tells the members of a gang their ranks, and where to meet."""

import zlib
from collections.abc import Sequence

from yarn_operator.api.allocation import Rendezvous
from yarn_operator.api.node import NodeStatus
from yarn_operator.scheduling.jobs import Job


def in_rank_order(members: Sequence[Job]) -> list[Job]:
    """The master first; then by name, with worker-10 after worker-9."""
    return sorted(members, key=lambda job: (not job.spec.master, len(job.name), job.name))


def meeting_place(members: Sequence[Job], node: NodeStatus, taken: set[tuple[str, int | None]]) -> Rendezvous:
    """Rank 0's part, on its `node`. `taken` is by address, as several agents may share one, and gains the port."""
    first, address = members[0], node.host_ip or ""
    # A write that was cut short may have told some of them already.
    told = next((it for job in members if (it := job.status.rendezvous) and it.address == address), None)
    offered = (port for each in node.gang_ports for port in range(each.first, each.last + 1))
    free = [port for port in offered if (address, port) not in taken]
    # Each attempt tries another, in case a program that we know nothing of listens there.
    turn = zlib.crc32(first.allocation.uid.encode()) + first.status.attempt
    port = told.port if told else free[turn % len(free)] if free else None
    taken.add((address, port))
    return Rendezvous(rank=0, size=len(members), address=address, port=port)
