"""Replacing the release's Pods stops no job, and stops binding only briefly."""

import shutil
import time

import pytest

from tests.e2e.kind_lab import CHART, HOME
from tests.integration.lab import LEASES, docker, finish, inspect, until

CRD = "crd/deviceallocations.yarn-operator.dev"


def pod_ids(lab):
    return {pod["metadata"]["uid"] for component in ("operator", "agent") for pod in lab.pods(component)}


def leader(lab):
    """The name of its Pod, then a part that each process chooses."""
    return lab.request("GET", f"{LEASES}/yarn-operator-leader")["spec"]["holderIdentity"]


@pytest.fixture
def restores_release(lab):
    yield
    lab.release()
    lab.wait_for_release()


def test_an_upgrade_brings_a_stale_crd_up_to_date(lab):
    def fields():
        return lab.get(CRD)["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"]

    current, older = fields(), shutil.copytree(CHART, lab.folder / "older")
    crds = older / "templates/crds.yaml"
    crds.write_text(crds.read_text().replace("ttlSecondsAfterFinished", "formerName"))
    lab.release(chart=older)
    stale = fields()
    lab.release()
    assert "ttlSecondsAfterFinished" not in stale
    assert fields() == current


def test_an_upgrade_replaces_every_pod_and_restarts_no_job(lab, restores_release):
    jobs = {node: lab.run(node, **lab.on(node)) for node in lab.nodes}
    started = {name: inspect(status["containerID"])["State"]["StartedAt"] for name, status in jobs.items()}
    before = pod_ids(lab)

    lab.release("--set=agent.config.attributes.release=next", "--set=operator.lostSeconds=700")
    lab.wait_for_release()
    assert not pod_ids(lab) & before

    # Only a new agent, with the new config, can run this; and only a new operator can bind it.
    lab.run("later", nodeAttributes=[{"key": "release", "operator": "In", "values": ["next"]}])
    for name, status in jobs.items():
        lab.wait(name, "Running", attempt=1, containerID=status["containerID"])
        state = inspect(status["containerID"])["State"]
        assert (state["Running"], state["StartedAt"]) == (True, started[name])
        finish(status)
        lab.wait(name, "Succeeded")


def test_with_no_simulation_and_no_config_the_agents_offer_the_real_host(lab, restores_release):
    lab.release("--set=agent.simulate=", "--set=agent.config=null")
    lab.wait_for_release()
    for node in lab.nodes:
        until(lambda node=node: "nm.yarn.io/simulated" not in lab.node(node)["attributes"])
        assert lab.node(node)["capability"].keys() == {"cpu", "memory"}
    lab.run("job", {"cpu": "100m"})


@pytest.mark.parametrize("end", ["deleted", "killed"])
def test_binding_resumes_within_20_seconds_of_the_leaders_end(lab, end):
    def leading_pod():
        holder = leader(lab)
        return next(((holder, pod) for pod in lab.pods("operator") if holder.startswith(pod["metadata"]["name"])), None)

    old, pod = until(leading_pod)
    start = time.monotonic()
    if end == "deleted":
        lab.kubectl(HOME, "delete", "--wait=false", "pod", pod["metadata"]["name"])
    else:
        container = pod["status"]["containerStatuses"][0]["containerID"].removeprefix("containerd://")
        docker("exec", pod["spec"]["nodeName"], "ctr", "--namespace=k8s.io", "task", "kill", "--signal=9", container)
    until(lambda: leader(lab) != old)
    lab.submit("job")
    until(lambda: lab.status("job").get("nodeName"))
    assert time.monotonic() - start < 20
    lab.wait("job", "Running")
    lab.wait_for_release()
