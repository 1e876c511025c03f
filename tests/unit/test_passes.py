"""Which kind of pass the loop makes next."""

import asyncio
import time
from unittest.mock import AsyncMock, Mock

import pytest

from tests.unit.builders import GPU, allocation
from yarn_operator.controller.main import Controller


@pytest.mark.parametrize(
    ("due_in", "change", "others_wait", "expected"),
    [
        (0, "arrival", True, "quick"),
        (0, "deletion", False, "quick"),
        (0, "deletion", True, "full"),
        (60, "deletion", True, "quick"),
        (-60, "arrival", False, "full"),
    ],
)
def test_a_change_is_followed_quickly_unless_a_full_pass_is_owed(due_in, change, others_wait, expected):
    loop = Controller(Mock(), "ns", Mock(), Mock(), 60)
    passes = {"quick": AsyncMock(), "full": AsyncMock()}
    loop._quick_pass, loop._full_pass = passes.values()
    loop._follower, loop._rules_changed, loop._unfollowed = Mock(has_waiting=others_wait), False, {"job": None}
    loop._allocations = {"job": allocation("job", {GPU: 1})} if change == "arrival" else {}
    loop._full_pass_due = loop._rested_at = time.monotonic() + due_in
    asyncio.run(loop._pass())
    assert [kind for kind, made in passes.items() if made.called] == [expected]
