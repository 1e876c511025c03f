"""The node's record of how its attempts ended, from which a cluster that has lost an ending learns it again."""

import logging
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from yarn_operator.api.ended_attempt import EndedAttempt
from yarn_operator.support.errors import UserError

log = logging.getLogger(__name__)

VERSION = 1
MAX_ATTEMPTS = 50_000
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS attempts (
    uid TEXT, attempt INTEGER, ending TEXT, known_to TEXT NOT NULL, PRIMARY KEY (uid, attempt)
);
CREATE INDEX IF NOT EXISTS by_cluster ON attempts (known_to);
PRAGMA user_version = {VERSION};
"""


class Journal:
    """A full or damaged disk must not keep a job from ending, so no method fails for that."""

    def __init__(self, file: Path) -> None:
        self.unconfirmed: dict[tuple[str, int], EndedAttempt] = {}  # what the cluster may lack, by UID and attempt
        self._file = file
        self._query("SELECT 1")  # refuses a later release's file at the start

    @contextmanager
    def _connected(self) -> Iterator[sqlite3.Connection]:
        # For one transaction, as the state folder may be removed at any time.
        with closing(sqlite3.connect(self._file)) as database, database:
            if (version := database.execute("PRAGMA user_version").fetchone()[0]) > VERSION:
                raise UserError(f"{self._file} has version {version}, from a later release: upgrade yarn-operator")
            if version == 0:
                database.executescript(_SCHEMA)
            yield database

    def _query(self, statement: str, *rows: tuple[object, ...]) -> list[str]:
        """Runs the statement for each row of values, and returns the first column of the results."""
        try:
            with self._connected() as database:
                return [found[0] for values in rows or [()] for found in database.execute(statement, values)]
        except sqlite3.Error as error:
            log.warning("Cannot use %s, so a restore may run finished jobs again: %s", self._file, error)
            if error.sqlite_errorname in ("SQLITE_CORRUPT", "SQLITE_NOTADB"):
                self._file.unlink(missing_ok=True)
            return []

    def load(self, cluster: str) -> None:
        """After a restore, the cluster has a new identity and may lack anything."""
        found = self._query("SELECT ending FROM attempts WHERE known_to < ?1 OR known_to > ?1", (cluster,))
        self.unconfirmed |= {it.key: it for it in map(EndedAttempt.model_validate_json, found)}

    def has(self, uid: str, attempt: int) -> bool:
        return bool(self._query("SELECT uid FROM attempts WHERE uid = ? AND attempt = ?", (uid, attempt)))

    def add_own(self, ended: EndedAttempt, cluster: str) -> None:
        """For an ending that goes into its allocation's status. A member's must also reach its application."""
        self.add(ended, "" if ended.application and ended.phase.finished else cluster)

    def add(self, ended: EndedAttempt, known_to: str = "") -> None:
        if not known_to:
            self.unconfirmed[ended.key] = ended
        row = ended.uid, ended.attempt, ended.model_dump_json(exclude_none=True), known_to
        self._query("INSERT OR REPLACE INTO attempts VALUES (?, ?, ?, ?)", row)
        self._query("DELETE FROM attempts WHERE rowid <= (SELECT max(rowid) FROM attempts) - ?", (MAX_ATTEMPTS,))

    def confirm(self, attempts: Iterable[EndedAttempt], cluster: str) -> None:
        """That cluster has these, or has no use for them."""
        if rows := [(cluster, each.uid, each.attempt) for each in attempts]:
            self._query("UPDATE attempts SET known_to = ? WHERE uid = ? AND attempt = ?", *rows)
        for _, uid, attempt in rows:
            self.unconfirmed.pop((uid, attempt), None)
