from tests.unit.builders import GPU
from tests.unit.world import World, gpu_nodes
from yarn_operator.api.ticket import YarnTicket


def ask(world, name):
    metadata = {"name": "t", "namespace": "ns", "creationTimestamp": world.now}
    world.others["tickets"] = [ticket := YarnTicket(metadata=metadata, spec={"allocation": name, "action": "Why"})]
    return next(status for each, status in world.plan().reports if each is ticket)


def test_it_gives_the_place_in_line_and_a_verdict_on_each_queue_and_node():
    world = World(gpu_nodes(2, 1))
    world.queue("lab", maximum=3)
    world.queue("team", guaranteed=1, parent="lab")
    world.submit("running", 2, queue="team")
    world.settle()
    world.submit("older", 2, queue="team")
    world.submit("urgent", 2, queue="team", priority=1)
    world.settle()
    answer = ask(world, "older")
    assert (answer.place, answer.waiting, ask(world, "urgent").place, ask(world, "running").place) == (2, 2, 1, None)
    assert {each.name: each.verdict for each in answer.queues + answer.nodes} == {
        "team": f"uses 2 {GPU} (guaranteed 1); this is not guaranteed, so it can only use idle room",
        "lab": f"uses 2 {GPU} (guaranteed 1, at most 3); this would go over its maximum",
        "n0": f"has under 2 free {GPU}; 0 of 2 {GPU} free",
        "n1": f"has under 2 free {GPU}; 1 of 1 {GPU} free",
    }

    assert ask(world, "deleted").answered
    world.tick(60)
    assert world.plan().expired == world.others["tickets"]
