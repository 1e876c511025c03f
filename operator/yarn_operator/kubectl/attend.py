"""Stays with an allocation from its creation to its end, through requeues and restarts of its agent."""

import time
from contextlib import closing

from yarn_operator.kubectl.agents import StreamError
from yarn_operator.kubectl.allocations import headline
from yarn_operator.kubectl.cluster import RETRY_SECONDS, Cluster, KubectlError, path
from yarn_operator.kubectl.output import Json, say
from yarn_operator.kubectl.terminal import Terminal
from yarn_operator.kubectl.tickets import target_on

FINISHED = ("Succeeded", "Failed")


class _Attendant:
    def __init__(self, cluster: Cluster, allocation: Json) -> None:
        self._cluster, self._metadata, self._name = cluster, allocation["metadata"], allocation["metadata"]["name"]
        container = allocation["spec"]["container"]
        self._stdin, self._tty = container.get("stdin", False), container.get("tty", False)
        self._terminals: dict[str, Terminal] = {}
        self._streamed: set[str | None] = {None}
        self._said = ""

    def _remark(self, text: str) -> None:
        if text != self._said:
            say(text)
        self._said = text

    def _next_status(self) -> Json:
        """Waits for the end, or for a container whose output is still to be read."""
        with closing(self._cluster.versions("deviceallocations", self._metadata)) as versions:
            while True:
                status: Json = next(versions).get("status", {})
                if status.get("phase") in FINISHED or status.get("containerID") not in self._streamed:
                    return status
                if status.get("reason") and status["phase"] != "Running" and status["reason"] != "Scheduled":
                    self._remark(headline(self._name, status))

    def _stream(self, status: Json) -> None:
        if status["containerID"] not in self._terminals:
            attempt = f", attempt {status['attempt']}" if status.get("attempt", 1) > 1 else ""
            self._remark(f"{self._name} started on {status['nodeName']}{attempt}")
        terminal = self._terminals.setdefault(status["containerID"], Terminal(self._stdin, self._tty))
        target = target_on(self._cluster, self._name, status["nodeName"])
        if self._stdin and status["phase"] not in FINISHED:
            terminal.join(target, "attach")
            return
        if terminal.has_printed:
            self._remark(f"Output from the meantime is left out; `kubectl yarn logs {self._name}` has it.")
        terminal.join(target, "logs", follow=True, previous=False, tail=0 if terminal.has_printed else None)

    def exit_code(self) -> int:
        while True:
            status = self._next_status()
            if status.get("containerID") not in self._streamed:
                try:
                    self._stream(status)
                    self._streamed.add(status["containerID"])
                except (StreamError, KubectlError) as error:
                    self._remark(f"No output for now: {error}")
                    if status["phase"] not in FINISHED:
                        time.sleep(RETRY_SECONDS)
            if status["phase"] == "Succeeded":
                return 0
            if status["phase"] == "Failed":
                say(headline(self._name, status))
                return int(status.get("exitCode") or 1)


def attend(cluster: Cluster, body: Json, remove: bool) -> int:
    """Creates the allocation, and returns its exit code."""
    created = cluster.create(path("deviceallocations", cluster.namespace), body)
    name, uid = created["metadata"]["name"], created["metadata"]["uid"]
    try:
        return _Attendant(cluster, created).exit_code()
    except KeyboardInterrupt:
        remove = True
        raise
    finally:
        if remove and cluster.delete(path("deviceallocations", cluster.namespace, name), uid):
            say(f"{name} deleted")
