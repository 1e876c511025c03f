"""Events, LISTs and write answers reach the cache in any order."""

import asyncio

import pytest

from yarn_operator.api.node import YarnNode
from yarn_operator.kube import cache
from yarn_operator.kube.cache import Cache
from yarn_operator.kube.client import Api


def body(uid, version, partition=""):
    return {"metadata": {"name": uid, "uid": uid, "resourceVersion": str(version)}, "spec": {"partition": partition}}


class Listing(Api):
    """Answers one LIST, and lets events arrive while that is on its way."""

    def __init__(self, where=None):
        self.cache = Cache(self, YarnNode, lambda *_: None, where)

    def relist(self, version, items, meanwhile=()):
        self.answer, self.meanwhile = {"metadata": {"resourceVersion": str(version)}, "items": items}, meanwhile
        asyncio.run(self.cache.relist())

    async def request(self, *_, **__):
        for event in self.meanwhile:
            self.cache.observe(*event)
        return self.answer

    def versions(self):
        return {each.uid: int(each.metadata.resource_version) for each in self.cache}


def test_late_events_neither_rewind_nor_revive():
    api = Listing()
    for event in [(body("a", 5),), (body("a", 4),), (body("b", 7), True), (body("b", 6),)]:
        api.cache.observe(*event)
    assert api.versions() == {"a": 5}


def test_a_list_reveals_missed_deletions_for_good():
    api = Listing()
    api.cache.observe(body("gone", 3))
    api.relist(10, [body("kept", 2)])
    api.cache.observe(body("gone", 4))
    assert api.versions() == {"kept": 2}


def test_events_that_overtake_a_list_win():
    api = Listing()
    newer = [(body("new", 11),), (body("changed", 12),), (body("deleted", 13), True)]
    api.relist(10, [body("changed", 2), body("deleted", 3)], meanwhile=newer)
    assert api.versions() == {"new": 11, "changed": 12}


def test_an_object_can_leave_the_selector_and_return():
    api = Listing(where=("spec", "partition", "x"))
    api.cache.observe(body("a", 1, "x"))
    api.cache.observe(body("a", 2, "y"))
    assert api.versions() == {}
    api.cache.observe(body("a", 3, "x"))
    api.cache.observe(body("a", 2, "x"), deleted=True)
    assert api.versions() == {"a": 3}


def test_a_restored_cluster_is_believed():
    api = Listing()
    api.relist(100, [body("a", 90), body("b", 95)])
    api.relist(50, [body("a", 40)])
    api.cache.observe(body("c", 51))
    assert api.versions() == {"a": 40, "c": 51}


def test_a_list_in_pages_is_one_list():
    class Paged(Listing):
        async def request(self, *_, query):
            page = int(query.get("continue", 0))
            metadata = {"resourceVersion": "10", "continue": str(page + 1) if page < 2 else ""}
            return {"metadata": metadata, "items": [body(f"p{page}", page + 1)]}

    api = Paged()
    api.cache.observe(body("gone", 4))
    asyncio.run(api.cache.relist())
    assert api.versions() == {"p0": 1, "p1": 2, "p2": 3}


@pytest.mark.parametrize(("replayed", "is_doubted"), [("ab", False), ("a", True), ("aba", True), ("abab", False)])
def test_a_replay_that_leaves_something_out_calls_for_a_list(monkeypatch, replayed, is_doubted):
    api, doubts = Listing(), []
    api.relist(10, [body("a", 1), body("b", 2)])
    monkeypatch.setattr(cache, "REPLAY_SECONDS", 0)
    monkeypatch.setattr(api.cache, "doubt", lambda: doubts.append(True))

    async def replay():
        for uid in replayed:
            api.cache.replayed(uid)
        asyncio.get_running_loop().call_later(1e-6, (over := asyncio.Event()).set)
        await over.wait()

    asyncio.run(replay())
    assert bool(doubts) == is_doubted
