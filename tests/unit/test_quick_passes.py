"""Between full passes, allocations that come and go are followed, and what then fits is bound."""

import random

import pytest

from tests.unit.builders import GPU, device, node
from tests.unit.world import World, gpu_nodes
from yarn_operator.api.base import Condition, Namespace
from yarn_operator.api.node import NodeSpec, NodeState
from yarn_operator.api.pods import Node
from yarn_operator.api.queue import QueueStatus, YarnQueue
from yarn_operator.controller.plan import changes_the_rules


def test_an_arrival_is_bound_and_its_room_is_not_given_twice():
    world = World(gpu_nodes(2))
    world.submit("first")
    world.settle().submit("next", count=2)
    assert world.decide_quickly() == ["next0"]
    world.agents_act()
    assert world.decide_quickly() == []
    del world.allocations["first"]
    assert world.decide_quickly() == ["next1"]


def test_freed_room_goes_to_the_queue_furthest_under_and_then_by_priority():
    world = World(gpu_nodes(3))
    for name in "ab":
        world.queue(name, 1, preemption={"protected": True})
    world.submit("a", count=5, queue="a")
    world.settle().submit("b-low", queue="b")
    world.submit("b-high", queue="b", priority=1)
    assert world.decide_quickly() == []
    world.finish("a0")
    assert world.decide_quickly() == ["b-high"]


def test_reserved_room_stays_reserved_until_its_holder_fits():
    world = World(gpu_nodes(2))
    world.submit("old", count=2)
    world.settle().submit("large", 2)
    world.tick()
    world.submit("small")
    world.settle().finish("old0")
    world.submit("newcomer")
    assert world.decide_quickly() == []
    world.finish("old1")
    assert world.decide_quickly() == ["large"]


def test_room_under_a_limit_is_used_on_any_node():
    world = World([node("a", 1, reportedAttributes={"nm.yarn.io/x": "1"}), node("b", 4)])
    world.queue("default", maximum=1)
    world.submit("first")
    world.settle().submit("later", count=2, nodeAttributes=[{"key": "x", "operator": "DoesNotExist"}])
    world.settle().finish("first")
    assert world.decide_quickly() == ["later0"]
    world.finish("later0")
    assert world.decide_quickly() == ["later1"]


def test_a_waiting_allocation_that_is_suspended_or_deleted_is_not_bound():
    world = World(gpu_nodes(3))
    world.submit("first", 3)
    world.submit("w", count=4)
    world.settle().finish("first")
    del world.allocations["w1"]
    world.allocations["w2"] = world.allocations["w2"].but(spec=world.allocations["w2"].spec.but(suspend=True))
    assert world.decide_quickly() == ["w0", "w3"]


@pytest.mark.parametrize("change", ["gang", "suspend", "new user", "holder deleted"])
def test_what_needs_a_full_pass(change):
    world = World(gpu_nodes(1))
    world.application("gang", minMembers=2)
    world.submit("job", count=2)
    world.settle()
    match change:
        case "gang":
            world.submit("member", application="gang")
        case "suspend":
            world.allocations["job0"] = world.allocations["job0"].but(
                spec=world.allocations["job0"].spec.but(suspend=True)
            )
        case "new user":
            world.submit("theirs", user="other")
        case "holder deleted":
            del world.allocations["job1"]
    assert world.decide_quickly() is None


@pytest.mark.parametrize("seed", range(15))
def test_with_one_shape_they_bind_what_a_full_pass_would(seed):
    chance, world = random.Random(seed), World(gpu_nodes(4, 3))
    world.queue("only", 3, chance.choice([None, 5]), userLimit={"minimumPercent": chance.choice([None, 100])})
    world.submit("warm", count=8, queue="only")
    world.settle()
    for step in range(15):
        world.finish(*(name for name in world.running() if chance.random() < 0.3))
        world.submit(f"s{step}-", count=chance.randrange(4), queue="only", priority=chance.choice([0, 0, 1]))
        expected = [each.name for each, status in world.plan().moves if status.phase.active]
        assert world.decide_quickly() == expected
        world.agents_act()
        world.tick()


def test_our_own_reports_do_not_change_the_rules_but_an_agents_or_an_admins_word_does():
    host, queue = node("n", 1), YarnQueue(metadata={"name": "q"})
    user = Namespace(metadata={"name": "u"})

    def reporting(**changes):
        return host.but(status=host.status.but(**changes))

    assert not changes_the_rules(host, reporting(used={GPU: 1}, state=NodeState.NEW))
    assert not changes_the_rules(queue, queue.but(status=QueueStatus(running_count=1)))
    assert not changes_the_rules(None, None)
    held = host.status.devices[0].but(held_by="a container")
    assert not changes_the_rules(host, reporting(devices=[held.but(releasing=True)]))
    for before, after in [
        (host, node("n", [device("n-0", healthy=False)])),
        (host, reporting(conditions=[Condition(type="Healthy", status="False")])),
        (host, reporting(runtimes=[])),
        (host, host.but(spec=NodeSpec(unschedulable=True))),
        (host, None),
        (host, reporting(devices=[held])),
        (Node(metadata={"name": "n"}), Node(metadata={"name": "n"}, spec={"unschedulable": True})),
        (None, queue),
        (queue, queue.but(spec=queue.spec.but(stopped=True))),
        (None, user),
        (user, Namespace(metadata={"name": "u", "annotations": {"yarn-operator.dev/default-queue": "q"}})),
    ]:
        assert changes_the_rules(before, after), (before, after)


def test_room_that_a_holder_leaves_goes_to_the_next_in_line_and_not_to_a_newcomer():
    world = World(gpu_nodes(2, 2))
    world.submit("timed", activeDeadlineSeconds=60)
    world.submit("short")
    world.submit("pair", 2)
    world.settle().finish("short")
    world.submit("holder", 2, priority=9)
    world.tick()
    world.submit("high", priority=5)
    world.settle().finish("pair")
    world.submit("newcomer")
    assert world.decide_quickly() == ["holder", "high"]


def test_of_queues_that_stand_alike_the_older_request_goes_first():
    world = World(gpu_nodes(1))
    world.queue("a")
    world.queue("b")
    world.submit("first", {"cpu": 1}, queue="nowhere")
    world.settle().submit("older", queue="b")
    world.tick()
    world.submit("newer", queue="a")
    assert world.decide_quickly() == ["older"]


def test_a_reservations_holder_at_its_queues_maximum_borrows_room_that_is_freed():
    world = World([node("plain", 2), node("x", 1, spec={"partition": "x"})], lendingPartitions=["x"])
    world.queue("limited", maximum=1)
    world.submit("first", queue="limited")
    world.submit("own", partition="x")
    world.settle().submit("second", queue="limited")
    assert world.settle()["second"].reservation
    world.finish("own")
    assert world.decide_quickly() == ["second"]
    assert world["second"].node_name == "x"
