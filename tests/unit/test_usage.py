"""The daily totals, as the operator's writes build them up."""

from datetime import timedelta

from tests.unit.builders import GPU, NOW, allocation, plan
from yarn_operator.api.allocation import Phase
from yarn_operator.api.usage import YarnUsage
from yarn_operator.controller.usage import next_step


def at(hours):
    return NOW + timedelta(hours=hours)


def job(start, end=None, gpus=2):
    status = {"queue": "q", "pools": {GPU: "h100"}, "startTime": at(start), "completionTime": end and at(end)}
    return allocation("job", {GPU: gpus}, status=status)


class Books:
    def __init__(self):
        self.records, self.writes = {}, 0

    def look(self, hours, *allocations):
        while step := next_step(list(self.records.values()), allocations, at(hours)):
            self.records[step.day] = YarnUsage(metadata={"name": step.day}, status=step.status)
            self.writes += 1
            assert self.writes < 50
        return {day[-2:]: sum(each.seconds for each in it.status.entries) / 3600 for day, it in self.records.items()}


def test_steady_use_writes_nothing_until_midnight():
    books = Books()
    books.look(1, job(1))
    books.look(23, job(1))
    assert books.writes == 1
    assert books.look(25, job(1)) == {"01": 46}
    assert books.look(30, job(1, 30)) == {"01": 46, "02": 12}


def test_an_outage_loses_nothing_that_left_its_times_behind():
    books = Books()
    books.look(1, job(1))
    ran = [job(1, 50), job(5, 6, gpus=1), job(100, 101)]
    assert books.look(200, *ran) == books.look(300, *ran) == {"01": 47, "02": 48, "03": 4, "05": 2}


def test_a_deleted_allocation_counts_until_it_is_missed():
    books = Books()
    books.look(20, job(20), job(20, gpus=1))
    assert books.look(26, job(20, gpus=1)) == {"01": 12, "02": 6}
    assert books.look(27) == books.look(90) == {"01": 12, "02": 7}


def test_a_new_leader_waits_to_hear_what_ended_during_the_outage():
    books = Books()
    books.look(1, job(1))
    ended = job(1, 2)
    ended = ended.but(spec=ended.spec.but(ttl_seconds_after_finished=0), status=ended.status.but(phase=Phase.SUCCEEDED))
    for seconds, writes in [(0, 0), (30, 1)]:
        now = at(30) + timedelta(seconds=seconds)
        made = plan([ended], [], now=now, usage=list(books.records.values()), leading_since=at(30))
        assert sum(isinstance(each, YarnUsage) for each, _ in made.reports) == writes
        assert made.expired == []


def test_a_ttl_waits_until_the_use_is_stored_but_not_for_ever():
    books, ended = Books(), job(1, 2)
    ended = ended.but(spec=ended.spec.but(ttl_seconds_after_finished=0), status=ended.status.but(phase=Phase.SUCCEEDED))

    def expired(hours):
        return plan([ended], [], now=at(hours), usage=list(books.records.values())).expired

    books.look(1, job(1))
    assert (expired(2), expired(2.1)) == ([], [ended])
    books.look(2, ended)
    assert expired(2) == [ended]
