import pytest

from tests.unit.world import World, gpu_nodes


def gang_world(*sizes, **spec):
    world = World(gpu_nodes(*sizes))
    world.application("gang", **{"minMembers": 3, **spec})
    return world


def test_a_gang_waits_for_its_members_and_then_for_room_for_all():
    world = gang_world(2, 2, 2, maxPerNode=1)
    world.submit("blocker", 2)
    world.submit("m", count=2, application="gang")
    assert world.settle()["m0"].message == "application gang has 2 of its 3 minMembers"
    world.submit("m2", application="gang")
    assert world.settle().running() == ["blocker"]
    world.finish("blocker")
    assert sorted(world[name].node_name for name in world.settle().running()) == ["n0", "n1", "n2"]


@pytest.mark.parametrize(("nodes", "members"), [((4, 3), (1, 2, 4)), ((8, 8), (4, 3, 3, 2, 2, 2))])
def test_members_of_different_sizes_are_packed(nodes, members):
    world = gang_world(*nodes, minMembers=len(members))
    for i, gpus in enumerate(members):
        world.submit(f"m{i}", gpus, application="gang")
    assert len(world.settle().running()) == len(members)


def test_a_gang_too_large_for_the_cluster_says_so():
    world = gang_world(4, 4, maxPerNode=1)
    world.submit("m", count=3, application="gang")
    world.submit("other", 4, count=2)
    assert (world.settle()["m0"].reason, len(world.running())) == ("NeverFits", 2)


@pytest.mark.parametrize("writes", [1, 2])
@pytest.mark.parametrize("room_lost", [False, True])
def test_a_half_bound_gang_is_finished_or_undone(writes, room_lost):
    world = gang_world(1, 1, 1)
    world.submit("m", count=3, application="gang")
    world.decide(crash_after=writes)
    assert not world.agents_act()
    world.submit("rival", priority=9)
    if room_lost:
        world.nodes.pop()
    assert world.settle().running() == (["rival"] if room_lost else ["m0", "m1", "m2"])
    assert {world[f"m{i}"].attempt for i in range(3)} == {1}


def test_a_gang_is_requeued_together_but_a_finished_member_breaks_nothing():
    world = gang_world(4)
    world.submit("m", count=3, application="gang")
    world.settle().finish("m2")
    assert world.settle().running() == ["m0", "m1"]
    world.set_status("m0", world["m0"].requeued("DeviceFailed", ""))
    world.decide()
    assert (world["m1"].eviction.reason, world["m0"].phase) == ("GangBroken", "Pending")
    assert [world[name].attempt for name in world.settle().running()] == [2, 2]


def test_an_earlier_runs_members_do_not_count():
    world = gang_world(4)
    world.submit("m", count=3, application="gang")
    world.settle().finish("m0", "m1", "m2")
    world.tick()
    world.submit("again", application="gang")
    assert world.settle()["again"].reason == "WaitingForGang"


def test_a_gang_is_preempted_whole_and_preempts_as_a_whole():
    world = gang_world(2, 2)
    world.queue("a", 4)
    world.submit("m", count=3, application="gang")
    world.settle().submit("owed", 2, queue="a")
    assert (world.settle().running(), world.victims()) == (["owed"], ["m0", "m1", "m2"])

    world = gang_world(2, 2, 2, 2, queue="a", maxPerNode=1)
    world.queue("a", 6)
    world.submit("x", count=8)
    world.settle().submit("m", 2, count=3, application="gang")
    assert (len(world.settle().running("m")), len(world.victims())) == (3, 6)


def test_members_beyond_the_minimum_are_preempted_one_by_one():
    world = gang_world(8, minMembers=2, queue="b")
    world.queue("a", 7)
    world.queue("b", 1)
    world.submit("m", count=8, application="gang")
    world.settle().submit("owed", count=7, queue="a")
    assert (world.settle().running("m"), len(world.running("owed"))) == (["m0", "m1"], 6)


def test_a_member_in_another_queue_keeps_that_queues_guarantee():
    world = gang_world(4, minMembers=2)
    world.queue("a", 2)
    world.queue("c", 2)
    world.submit("m", count=2, application="gang")
    world.settle().submit("extra", 2, application="gang", queue="c")
    world.settle().submit("owed", 2, queue="a")
    assert "extra" in world.settle().running()


def test_a_member_suspended_just_after_the_bind_starts_none():
    world = gang_world(4)
    world.submit("m", count=3, application="gang")
    world.decide()
    first = world.allocations["m0"]
    world.allocations["m0"] = first.but(spec=first.spec.but(suspend=True))
    world.decide()
    assert not world.agents_act()
    assert world.settle().running() == []


def test_a_finished_members_ttl_waits_for_the_rest():
    world = gang_world(4)
    world.submit("m", count=3, application="gang", ttlSecondsAfterFinished=0)
    world.settle().finish("m0")
    assert world.plan().expired == []
    world.finish("m1", "m2")
    assert world.settle().allocations == {}
