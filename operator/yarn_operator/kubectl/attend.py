"""Stays with an allocation from its creation to its end, through requeues and restarts of its agent."""

import re
import time
from contextlib import closing, suppress
from dataclasses import dataclass

from yarn_operator.kubectl.agents import StreamError
from yarn_operator.kubectl.allocations import headline
from yarn_operator.kubectl.cluster import GROUP, RETRY_SECONDS, Cluster, KubectlError, path
from yarn_operator.kubectl.output import Json, say
from yarn_operator.kubectl.terminal import WHY_MISSING, Terminal
from yarn_operator.kubectl.tickets import target_on
from yarn_operator.support.errors import UserError
from yarn_operator.support.text import plain

FINISHED = ("Succeeded", "Failed")
PATIENCE_SECONDS = 60  # for an agent that still has the last output of an attempt that is over


@dataclass
class _Attempt:
    node: str
    terminal: Terminal
    is_read: bool = False
    give_up_at: float | None = None


def _where_it_started(status: Json) -> str:
    """The agent says so if that is not the image's folder. This condition keeps its message after the end."""
    messages = (each.get("message", "") for each in status.get("conditions", []) if each["type"] == "Allocated")
    found = re.match("started (in .*), with ", next(messages, ""))
    return plain(f", {found[1]}") if found else ""


class _Attendant:
    def __init__(self, cluster: Cluster, allocation: Json) -> None:
        self.lacks_output = False
        self._cluster, self._metadata, self._name = cluster, allocation["metadata"], allocation["metadata"]["name"]
        container = allocation["spec"]["container"]
        self._stdin, self._tty = container.get("stdin", False), container.get("tty", False)
        self._attempts: dict[int, _Attempt] = {}  # those that have run, by number
        self._said = ""
        self._told_of_loss: str | None = None

    def _remark(self, text: str) -> None:
        if text != self._said:
            say(text)
        self._said = text

    def _note_attempts(self, status: Json) -> None:
        for run in filter(None, (status.get("previousRun"), status if "containerID" in status else None)):
            if (number := run.get("attempt", 1)) not in self._attempts:
                self._attempts[number] = _Attempt(run["nodeName"], Terminal(self._stdin, self._tty))
                attempt = f", attempt {number}" if number > 1 else ""
                self._remark(f"{self._name} started on {run['nodeName']}{attempt}{_where_it_started(run)}")

    def _unread(self) -> int | None:
        return min((number for number, each in self._attempts.items() if not each.is_read), default=None)

    def _next_status(self) -> Json:
        """Waits for the end, or for an attempt whose output is still to be read."""
        with closing(self._cluster.versions("deviceallocations", self._metadata)) as versions:
            while True:
                status: Json = next(versions).get("status", {})
                self._note_attempts(status)
                if status.get("phase") in FINISHED or self._unread():
                    return status
                if status.get("reason") and status["phase"] != "Running" and status["reason"] != "Scheduled":
                    self._remark(headline(self._name, status))

    def _lose_output(self, words: str) -> None:
        self.lacks_output = True
        say(f"Output of {self._name} is missing: {words}")

    def _read(self, number: int, is_over: bool) -> None:
        attempt = self._attempts[number]
        try:
            target = target_on(self._cluster, self._name, attempt.node)
            if self._stdin and not is_over:
                attempt.terminal.join(target, "attach", attempt=number, follow=True)
            else:
                attempt.terminal.join(target, "logs", attempt=number, follow=True)
        except (StreamError, KubectlError) as error:
            lost = error.lost if isinstance(error, StreamError) else None
            if lost == "input":
                raise UserError(f"{self._name} cannot go on: {error}") from None
            if is_over:
                attempt.give_up_at = attempt.give_up_at or time.monotonic() + PATIENCE_SECONDS
            if not (attempt.give_up_at and (lost or time.monotonic() > attempt.give_up_at)):
                self._remark(f"No output for now: {error}")
                time.sleep(RETRY_SECONDS)
                return
            self._lose_output(str(error))
        attempt.is_read = True
        if attempt.terminal.missing:
            self._lose_output(f"{attempt.terminal.missing} bytes, as {WHY_MISSING}")

    def exit_code(self) -> int:
        while True:
            status = self._next_status()
            if status.get("reason") == "NodeLost" and status.get("message") != self._told_of_loss:
                self._told_of_loss = status.get("message")
                say(headline(self._name, status))
            if number := self._unread():
                self._read(number, status["phase"] in FINISHED or status.get("attempt", 1) > number)
            if status["phase"] in FINISHED and not self._unread():
                break
        if status["phase"] == "Failed":
            say(headline(self._name, status))
            return int(status.get("exitCode") or 1)
        return int(self.lacks_output)


def attend(cluster: Cluster, body: Json, remove: bool) -> int:
    """Creates the allocation, and returns its exit code."""
    created = cluster.create(path("deviceallocations", cluster.namespace), body)
    name, uid = created["metadata"]["name"], created["metadata"]["uid"]
    attendant = _Attendant(cluster, created)
    try:
        code = attendant.exit_code()
        if remove and attendant.lacks_output:
            remove = False
            with suppress(KubectlError):
                cluster.patch(
                    f"deviceallocations.{GROUP}", name, {"spec": {"ttlSecondsAfterFinished": None}}, namespaced=True
                )
                say(f"{name} is kept, so that `kubectl yarn logs {name}` can show what its node still has.")
        return code
    except KeyboardInterrupt:
        remove = True
        raise
    finally:
        if remove and cluster.delete(path("deviceallocations", cluster.namespace, name), uid):
            say(f"{name} deleted")
