import asyncio

import pytest

from benchmark.contenders import Ours, Peer
from benchmark.live import drained


@pytest.mark.parametrize("contender", [Ours, Peer])
def test_both_contenders_fill_the_benchmarks_nodes(contender):
    assert asyncio.run(drained(contender, nodes=3, requests=24)).per_node == [8, 8, 8]
