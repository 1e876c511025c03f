import asyncio
import os
from contextlib import AsyncExitStack

import pytest

from image import IMAGE, ensure_image
from tests.integration.lab import SERVE, Lab, docker
from tests.support import require
from yarn_operator.embedded.control_plane import control_plane
from yarn_operator.embedded.programs import kubernetes_programs


@pytest.fixture(scope="session")
def programs():
    return asyncio.run(kubernetes_programs())


@pytest.fixture(scope="session", autouse=True)
def image():
    ensure_image()


@pytest.fixture(scope="session")
def cluster_folder(programs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    with asyncio.Runner() as runner:
        stack = AsyncExitStack()
        runner.run(stack.enter_async_context(control_plane(programs, folder, "yarn-system")))
        yield folder
        runner.run(stack.aclose())


@pytest.fixture
def lab(cluster_folder, programs, tmp_path):
    lab = Lab(cluster_folder, programs, tmp_path)
    lab.new_namespace()
    # As an operator would have, for the tests that start an agent alone.
    lab.send("POST", "/api/v1/namespaces/yarn-system/configmaps", json={"metadata": {"name": "yarn-cluster"}})
    yield lab
    lab.close()


@pytest.fixture
def stranger():
    """Starts containers that are not ours, with the given flags."""
    started = []

    def start(*flags):
        started.append(docker("run", "--detach", "--pull=never", *flags, IMAGE, "sh", "-c", SERVE))
        return started[-1]

    yield start
    if started:
        docker("rm", "--force", *started)


@pytest.fixture
def real_device_numbers():
    require(os.geteuid() == 0, "only root can make device nodes with the vendors' numbers")
    require(not os.access("/proc/driver/nvidia", os.F_OK), "a real NVIDIA driver owns those numbers here")
