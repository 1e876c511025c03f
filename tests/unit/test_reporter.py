import asyncio
from functools import partial

from yarn_operator.controller.reporter import Reporter
from yarn_operator.kube import pace
from yarn_operator.kube.pace import Pace


async def until(condition):
    async with asyncio.timeout(10):
        while not condition():
            await asyncio.sleep(0)


def test_topics_take_turns_and_a_new_plan_neither_repeats_a_write_nor_costs_it_its_place(monkeypatch):
    monkeypatch.setattr("yarn_operator.controller.reporter.IN_FLIGHT", 1)
    written = []

    async def write(name):
        written.append(name)

    def writes(*names):
        return {name[0]: partial(write, name) for name in names}

    async def run():
        reporter = Reporter(Pace())
        reporter.replace("busy", writes("a1", "b1", "c1"))
        reporter.replace("quiet", writes("x1"))
        reporter.replace("busy", writes("d2", "c2", "a2"))
        running = asyncio.create_task(reporter.run())
        await until(lambda: "d2" in written)
        running.cancel()

    asyncio.run(run())
    assert written == ["a2", "x1", "c2", "d2"]


def test_reports_give_way_to_binds_but_not_for_ever(monkeypatch):
    async def run():
        monkeypatch.setattr(pace, "PER_SECOND_MEANWHILE", 1e-6)
        with (shared := Pace()).giving_way():
            turn = asyncio.create_task(shared.turn())
            await Pace().turn()
            await Pace().turn()
            assert not turn.done()
        await until(turn.done)
        monkeypatch.setattr(pace, "PER_SECOND_MEANWHILE", 1000)
        with shared.giving_way():
            await until(asyncio.create_task(shared.turn()).done)

    asyncio.run(run())
