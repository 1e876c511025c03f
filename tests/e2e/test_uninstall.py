"""This runs last, as it leaves the worker dead."""

import time

from tests.e2e.kind_lab import HOME
from tests.integration.lab import docker, finish, inspect, until


def test_a_dead_node_holds_up_no_upgrade_and_no_uninstall_and_the_jobs_outlive_the_release(lab):
    alive, dead = lab.nodes
    jobs = {node: lab.run(node, **lab.on(node)) for node in lab.nodes}
    lab.create("YarnQueue", "kept", {})
    docker("kill", dead)

    # By the second time, the dead node's Pod is surely among the unavailable.
    for release in ("second", "third"):
        lab.release(f"--set=agent.config.attributes.release={release}")
        until(lambda release=release: lab.node(alive)["attributes"].get("nm.yarn.io/release") == release, 60)

    start = time.monotonic()
    lab.helm("uninstall", "yarn")
    assert time.monotonic() - start < 20
    until(lambda: not lab.pods("operator") and not lab.pods("agent", alive))
    assert lab.get(HOME, "deployments,daemonsets,validatingadmissionpolicies,deviceclasses")["items"] == []

    lab.status("kept", "yarnqueues")
    for name, status in jobs.items():
        lab.wait(name, "Running", containerID=status["containerID"])
        assert inspect(status["containerID"])["State"]["Running"]

    finish(jobs[alive])
    lab.release(verb="install")
    until(lambda: lab.status(alive)["phase"] == "Succeeded", 60)
    assert lab.status(alive)["containerID"] == jobs[alive]["containerID"]
