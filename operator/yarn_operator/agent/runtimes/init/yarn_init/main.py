"""Starts the job's program and waits for it.

Arguments: JOB_FOLDER OUTPUT_FOLDER COMMAND...
"""

import json
import os
import resource
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from . import files
from .output import OutputWriter
from .processes import job_processes, libc
from .stdio import Stdio
from .stop import Stop, end_leftovers
from .stop_watcher import leave_watcher

PR_SET_CHILD_SUBREAPER = 36
FORWARDED = {signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
IDLE_SECONDS, STOPPING_SECONDS = 1, 0.05
MAX_ERROR_LENGTH = 600  # it fits in the state file, even with every character escaped


class State:
    """What the agent reads as InitState."""

    def __init__(self, file: Path) -> None:
        self._descriptor = os.open(file, os.O_RDWR)
        self.fields = json.loads(os.read(self._descriptor, files.STATE_BYTES))

    def record(self, **fields: object) -> None:
        if not fields.items() <= self.fields.items():
            self.fields |= fields
            with suppress(OSError):
                text = json.dumps(self.fields, ensure_ascii=False).encode(errors="replace")
                os.pwrite(self._descriptor, text.ljust(files.STATE_BYTES), 0)

    def save(self, **fields: object) -> None:
        """For what must survive a power cut."""
        self.record(**fields)
        with suppress(OSError):
            os.fsync(self._descriptor)


def _environment() -> dict[str, str]:
    """As the runtime gave it: Python adds a locale to its own."""
    pairs = (os.fsdecode(each).partition("=") for each in Path("/proc/self/environ").read_bytes().split(b"\0"))
    env = {name: value for name, _, value in pairs if name}
    return env | {name: env.pop(files.HIDDEN + name) for name in files.LOADER_VARIABLES if files.HIDDEN + name in env}


def _copy_in(folder: Path) -> None:
    """Only into the container's own layer, and never into a mount."""
    for source in folder.rglob("*") if os.getuid() == 0 else ():
        target = "/" / source.relative_to(folder)
        with suppress(OSError):
            if target.parent.stat().st_dev != Path("/").stat().st_dev:
                continue
            if source.is_dir():
                target.mkdir(exist_ok=True)
            else:
                target.unlink(missing_ok=True)
                target.write_bytes(source.read_bytes())


def _runs_images_command(entrypoint: list[str], first_argument: str, folder: str, home: str) -> bool:
    """An entrypoint that only wraps the job's own program, as in NVIDIA's images, is not the image's command."""
    places = (Path(each, first_argument) for each in (*os.get_exec_path(), home))
    is_program = entrypoint[-1] == "-c" or any(os.access(each, os.X_OK) and each.is_file() for each in places)
    return not is_program or any(os.access(Path(folder, it), os.F_OK) for it in entrypoint if not it.startswith("/"))


def _enter_folder(job: dict[str, Any], command: list[str]) -> bool:
    """Returns whether the job starts in its home in place of the image's folder."""
    at_home = bool(job["home"]) and not os.access(job["folder"], os.W_OK | os.X_OK)
    if at_home and (words := job["entrypointWords"]):
        at_home = not _runs_images_command(command[:words], command[words], job["folder"], job["home"])
    folder = job["home"] if at_home else job["folder"]
    try:
        os.chdir(folder)
    except OSError as error:
        raise OSError(f"cannot start in the folder {folder}: {error.strerror}") from None
    return at_home


def _start(command: list[str], stdio: Stdio) -> int:
    def prepare() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        stdio.take_terminal()

    stdin, stdout, stderr = stdio.for_job
    try:
        process = subprocess.Popen(
            command,
            env=_environment(),
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            preexec_fn=prepare,
            start_new_session=True,
        )
    except OSError as error:
        raise OSError(f"cannot run {command[0]}: {error.strerror}") from None
    process.returncode = 0  # we reap it ourselves
    return process.pid


def _hand_over(command: list[str], job: dict[str, Any], state: State) -> NoReturn:
    """The program takes our place, as PID 1."""
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    if not os.access(command[0], os.X_OK) and command[0].startswith("/"):
        raise OSError(f"cannot run {command[0]}: it is missing, or no program")
    is_first_start = not state.fields.get("started")
    state.record(started=True)
    if job["handOver"]:
        leave_watcher(job["stopSignal"], lambda: state.save(stopped=True) if is_first_start else None)
    os.execvpe(command[0], command, _environment())


def _oom_kills(cgroup: str) -> int:
    for events in (f"/sys/fs/cgroup/{cgroup}/memory.events", f"/sys/fs/cgroup/memory/{cgroup}/memory.oom_control"):
        with suppress(OSError):
            return int(dict(line.split() for line in Path(events).read_text().splitlines()).get("oom_kill", 0))
    return 0


def _reap(pid: int) -> int | None:
    """Collects every child that has ended. Returns the program's exit code, if it is among them."""
    code = None
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == pid:
                code = os.waitstatus_to_exitcode(ended[1])
    return code if code is None or code >= 0 else 128 - code


def _is_from_outside(sent: signal.struct_siginfo) -> bool:
    """In a container, the host's processes have no pid. On the host, no job runs as root."""
    return sent.si_pid == 0 if os.getpid() == 1 else sent.si_uid == 0


def _supervise(pid: int, job: dict[str, Any], stdio: Stdio, state: State, signals: set[signal.Signals]) -> int:
    code, stop, oom_kills = None, None, 0
    while (stop and stop.advance()) or code is None:
        sent = signal.sigtimedwait(signals, STOPPING_SECONDS if stop else IDLE_SECONDS)
        code = code if (ended := _reap(pid)) is None else ended
        if oom_kills < (oom_kills := _oom_kills(job["cgroup"])):
            state.record(lastOomKill=time.time())
        state.record(inputBytes=stdio.input_bytes)
        if sent is None:
            continue
        # Even if the program has just ended: at a shutdown's very end, every process gets the signal at once.
        if sent.si_signo == signal.SIGTERM and _is_from_outside(sent):
            stop = stop or Stop(job["stopSignal"], job["graceSeconds"])
            state.save(stopped=True)
        elif sent.si_signo == signal.SIGWINCH:
            stdio.resize()
        elif sent.si_signo in FORWARDED:
            # As PID 1, the program would ignore the job's own signal unless it had a handler for it.
            for program in (each for each in job_processes() if each.pid == pid):
                if _is_from_outside(sent) or program.handles(sent.si_signo):
                    program.send(sent.si_signo)
    return code


def main() -> NoReturn:
    signals = {*FORWARDED, signal.SIGCHLD, signal.SIGWINCH}
    job_folder, output_folder, command = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]
    job, state = json.loads((job_folder / files.JOB).read_bytes()), State(output_folder / files.STATE)
    for limit in (resource.RLIMIT_NOFILE, *([resource.RLIMIT_MEMLOCK] if job["hasDevices"] else [])):
        resource.setrlimit(limit, (resource.getrlimit(limit)[1],) * 2)
    with suppress(OSError):
        _copy_in(job_folder / files.EXTRA)
    try:
        state.record(atHome=_enter_folder(job, command))
        if job["handOver"] or state.fields.get("started"):  # `docker start` by hand must not rewrite the record
            _hand_over(command, job, state)
        signal.pthread_sigmask(signal.SIG_BLOCK, signals)
        libc.prctl(PR_SET_CHILD_SUBREAPER, 1)
        writer = OutputWriter(output_folder, job["maxLogBytes"])
        stdio = Stdio(writer, job_folder / files.INPUT if job["stdin"] else None, job["tty"], job["echo"])
        pid = _start(command, stdio)
    except OSError as error:
        state.save(error=str(error)[-MAX_ERROR_LENGTH:])
        os._exit(1)
    state.record(started=True)
    stdio.start()
    code = _supervise(pid, job, stdio, state, signals)
    state.save(exitCode=code, inputCut=stdio.input_was_cut)
    end_leftovers()
    stdio.finish()
    state.record(outputBytes=writer.total)
    os._exit(code)
