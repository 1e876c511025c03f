"""What keeps our processes running: `up`'s children, and the systemd units."""

import asyncio
import shutil

from yarn_operator.cli import systemd
from yarn_operator.embedded.child import Child


def test_a_child_is_started_again_even_if_its_log_was_deleted(tmp_path, monkeypatch):
    monkeypatch.setattr("yarn_operator.embedded.child.RESTART_PAUSE_SECONDS", 0)
    child = Child("sleeper", ["sleep", "1000"], tmp_path / "logs")
    shutil.rmtree(tmp_path / "logs")
    (first := child.process).kill()

    async def until_replaced():
        keeping = asyncio.create_task(child.keep_alive())
        while child.process is first and not keeping.done():
            await asyncio.sleep(0)

    try:
        asyncio.run(until_replaced())
        assert child.process is not first
        assert child.log_file.exists()
    finally:
        child.stop()


def test_a_units_paths_do_not_depend_on_the_folder_that_it_starts_in(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KUBECONFIG", "lab.kubeconfig")
    monkeypatch.setenv("PYTHONPATH", "/opt/acme:.")
    monkeypatch.setenv("DOCKER_HOST", "unix:///run/other.sock")
    lines = systemd.unit("agent", []).splitlines()
    assert f'Environment="KUBECONFIG={tmp_path}/lab.kubeconfig"' in lines
    assert f'Environment="PYTHONPATH=/opt/acme:{tmp_path}"' in lines
    assert 'Environment="DOCKER_HOST=unix:///run/other.sock"' in lines
