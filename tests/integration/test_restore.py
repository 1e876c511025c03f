"""What `restore` carries over from the data that it replaces, and which files `backup` may replace."""

import asyncio
import json
import shutil
import subprocess
import tarfile
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import requests
import yaml

from debian_etcd import programs_with_debians_etcd
from tests.integration.lab import API, COMMAND, Lab, manifest
from tests.support import require
from yarn_operator.api.invitation import Invitation
from yarn_operator.api.usage import UsageEntry
from yarn_operator.embedded.control_plane import control_plane
from yarn_operator.embedded.programs import kubernetes_programs
from yarn_operator.support.state_folder import sole_use


def command(*arguments, code=0):
    done = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (code, False), done.stdout + done.stderr
    return done.stdout + done.stderr


@contextmanager
def running(state, programs):
    with sole_use(state), asyncio.Runner() as runner:
        stack = AsyncExitStack()
        plane = runner.run(stack.enter_async_context(control_plane(programs, state, "yarn-system")))
        try:
            yield Lab(state, programs, state.parent)
        finally:
            for child in plane.children:
                child.process.kill()
            runner.run(stack.aclose())


def add_user(lab, name):
    lab.yarn("add-user", name, "--uid=2001", f"--kubeconfig-out={(file := lab.folder / name)}")
    return yaml.safe_load(file.read_text())["users"][0]["user"]["token"]


def invite(lab, name):
    return Invitation.decode(lab.yarn("add-host", name).split("--join ")[1].split()[0])


def join(lab, invitation):
    folder = lab.folder / invitation.node
    command("agent", "--join", invitation.encode(), "--state-dir", folder, "--print-unit")
    return yaml.safe_load((folder / "kubeconfig").read_text())["users"][0]["user"]["token"]


def working(lab, tokens):
    def works(token):
        headers = {"Authorization": f"Bearer {token}"}
        return requests.get(f"{lab.server}/version", headers=headers, verify=lab.authority, timeout=30).ok

    return {name for name, token in tokens.items() if works(token)}


def set_usage(lab, day, hour, **seconds):
    lab.send("POST", f"{API}/yarnusages", json=manifest("YarnUsage", day))
    entries = [
        UsageEntry(user=user, queue="q", resource="cpu", seconds=it, held=1).wire() for user, it in seconds.items()
    ]
    status = {"accountedUntil": f"{day}T{hour}:00:00Z", "entries": entries}
    lab.request("PATCH", f"{API}/yarnusages/{day}/status", {"status": status}, "application/merge-patch+json")


def usage(lab):
    return {each["metadata"]["name"]: each["status"] for each in lab.request("GET", f"{API}/yarnusages")["items"]}


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    """A lab on etcd 3.4, its backup, and what happened in it afterwards."""
    folder, programs = tmp_path_factory.mktemp("story"), asyncio.run(kubernetes_programs(etcd_choices=["3.4"]))
    state, backup = folder / "state", folder / "backup.tar.gz"
    with running(state, programs) as lab:
        tokens = {name: add_user(lab, name) for name in ("kept", "revoked", "readded", "deleted")}
        tokens |= {name: join(lab, invite(lab, name)) for name in ("kept-host", "revoked-host")}
        invitations = {name: invite(lab, name) for name in ("unused", "used", "superseded")}
        tokens |= {name: each.token for name, each in invitations.items()}
        set_usage(lab, "2026-01-01", 23, ann=1)
        set_usage(lab, "2026-01-02", 10, ann=10)
        # With this, a deleted account would stay, and so would its namespace.
        lab.kubectl("-n", "deleted", "patch", "sa", "deleted", '--patch={"metadata": {"finalizers": ["a.b/keep"]}}')

        (notes := folder / "notes.txt").write_text("a thesis")
        with tarfile.open(other := folder / "other.tar.gz", "w:gz") as tar:
            tar.add(notes, "snapshot.db")
        before = [each.read_bytes() for each in (notes, other)]
        refusals = [command("backup", each, "--state-dir", state, code=1) for each in (notes, other)]
        is_untouched = before == [each.read_bytes() for each in (notes, other)]
        backup.touch()
        for _ in ("over an empty file", "over a backup"):
            command("backup", backup, "--state-dir", state)

        for name in ("revoked", "readded"):
            lab.yarn("revoke-user", name)
        add_user(lab, "readded")
        lab.request("DELETE", "/api/v1/namespaces/deleted")
        lab.yarn("revoke-host", "revoked-host")
        join(lab, invitations["used"])
        invite(lab, "superseded")
        set_usage(lab, "2026-01-02", 20, ann=20, bob=5)
        set_usage(lab, "2026-01-03", 10, bob=7)
        return SimpleNamespace(
            state=state,
            backup=backup,
            programs=programs,
            tokens=tokens,
            usage=usage(lab),
            refusals=refusals,
            is_untouched=is_untouched,
        )


@pytest.fixture
def state(story, tmp_path):
    return shutil.copytree(story.state, tmp_path / "state")


def test_backup_replaces_only_a_backup(story):
    assert ["is not an earlier backup, so it stays" in each for each in story.refusals] == [True, True]
    assert story.is_untouched


def test_revocations_and_usage_outlast_a_restore_and_a_change_of_etcd_series(story, state):
    """The second restore reads data of etcd 3.5, though its backup and its programs are of 3.4."""
    require(Path("/etc/debian_version").exists(), "etcd 3.5 comes from Debian")
    newer = programs_with_debians_etcd()
    assert "with `backup` and `restore`" in command("up", "--state-dir", state, "--programs", newer, code=1)

    for programs, series in ((newer, "3.5"), (story.programs, "3.4")):
        output = command("restore", story.backup, "--state-dir", state, "--programs", programs)
        assert "still revoked: host revoked-host, user deleted, user readded, user revoked." in output
        assert ("add them again: user readded." in output) == (series == "3.5")
        assert "Warning" not in output
        assert json.loads((state / "up.json").read_text())["versions"]["etcd"] == series
        with running(state, programs) as lab:
            assert working(lab, story.tokens) == {"kept", "kept-host", "unused"}
            assert usage(lab) == story.usage


@pytest.mark.parametrize("fate", ["damaged", "another lab's"])
def test_a_restore_over_data_that_is_of_no_use_works_and_says_what_is_lost(story, state, fate):
    if fate == "damaged":
        (state / "etcd/member/snap/db").write_bytes(b"damaged" * 10_000)
    else:
        shutil.rmtree(state)
        with running(state, story.programs):
            pass
    output = command("restore", story.backup, "--state-dir", state, "--programs", story.programs)
    assert "Warning: revocations and usage since the backup are not carried over" in output
    assert ("cannot be read" if fate == "damaged" else fate) in output
    assert "revoke any that were revoked since the backup: host kept-host, host revoked-host" in output
    assert "Invitations withdrawn: 3." in output
    assert list(state.glob("replaced-*/etcd/member/snap/db"))
