"""What a restore takes from the data that it replaces."""

from datetime import UTC, datetime

import pytest

from tests.unit.test_usage import Books, at, job
from yarn_operator.api.base import Metadata
from yarn_operator.api.usage import YarnUsage
from yarn_operator.embedded.carry_over import LabData, LastRestore, usage_to_write, was_revoked


def day(number):
    return datetime(2026, 1, number, tzinfo=UTC)


def data(identity, last_restore=None, books=None):
    usage = {day: record.status for day, record in books.records.items()} if books else {}
    return LabData("lab", identity, last_restore, {}, set(), set(), set(), usage)


@pytest.mark.parametrize(
    ("created", "first_restore", "verdict"),
    [
        pytest.param(1, {}, True, id="the first backup was made after it, and lacks it"),
        pytest.param(3, {}, None, id="a standby host has never seen it"),
        pytest.param(
            3, {"replaced_identity": "original", "replaced_accounts": ["u"]}, False, id="it worked until then"
        ),
        pytest.param(3, {"replaced_identity": "original"}, True, id="it had been revoked by then"),
    ],
)
def test_an_account_that_an_earlier_restore_lost_is_not_taken_for_revoked(created, first_restore, verdict):
    account = Metadata(name="ann", uid="u", creation_timestamp=day(created))
    replaced = data("restored", LastRestore(backup_time=day(2), **first_restore))
    assert was_revoked(account, data("original"), replaced) is verdict
    assert was_revoked(account, data("restored"), replaced) is True


@pytest.mark.parametrize("restored_at", [6, 60])
def test_a_job_that_the_backup_shows_as_running_is_not_counted_past_its_end(restored_at):
    books = Books()
    books.look(1, job(1))
    backup = data("original", books=books)
    used = sum(books.look(4, job(1, end=3)).values())

    written = usage_to_write(backup, data("original", books=books), at(restored_at))
    books.records = {day: YarnUsage(metadata={"name": day}, status=it) for day, it in (backup.usage | written).items()}
    assert sum(books.look(restored_at, job(1)).values()) == used == 4


def test_older_usage_does_not_replace_the_backups():
    books = Books()
    books.look(1, job(1))
    replaced = data("standby", books=books)
    books.look(4, job(1, end=3))
    assert usage_to_write(data("original", books=books), replaced, at(5)) == {}
