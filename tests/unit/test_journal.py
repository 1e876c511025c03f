import sqlite3

import pytest

from tests.unit.test_running_twice import ended
from yarn_operator.agent.archive import journal
from yarn_operator.agent.archive.journal import Journal
from yarn_operator.support.errors import UserError


def reopened(file, cluster):
    (found := Journal(file)).load(cluster)
    return [each.name for each in found.unconfirmed.values()]


def test_only_a_restored_cluster_is_told_again_what_was_confirmed(tmp_path):
    first = Journal(file := tmp_path / "journal.db")
    for each in (ended("job", application=""), ended("s-0"), ended("s-1")):
        first.add_own(each, "old")
    first.confirm([ended("s-0")], "old")
    assert reopened(file, "old") == ["s-1"]
    assert sorted(reopened(file, "new")) == ["job", "s-0", "s-1"]


def test_the_oldest_are_forgotten(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "MAX_ATTEMPTS", 2)
    for index in range(3):
        Journal(file := tmp_path / "journal.db").add(ended(f"s-{index}"))
    assert reopened(file, "any") == ["s-1", "s-2"]


def test_a_damaged_file_is_begun_anew_and_a_later_releases_is_refused(tmp_path):
    (file := tmp_path / "journal.db").write_text("not a database" * 100)
    Journal(file).add(ended("s-0"))
    assert reopened(file, "any") == ["s-0"]
    sqlite3.connect(file).execute("PRAGMA user_version = 2").connection.close()
    with pytest.raises(UserError, match="later release"):
        Journal(file)
