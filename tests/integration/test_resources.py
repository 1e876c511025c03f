"""What the API server and kubectl make of our resources."""

import asyncio
import re
from contextlib import AsyncExitStack

import pytest
import yaml

from tests.integration.lab import GPU, Lab, manifest, until
from tests.support import ROOT, gpus
from yarn_operator.embedded.control_plane import control_plane
from yarn_operator.embedded.programs import kubernetes_programs

ONE = {"resources": {"cpu": 1}}


def wants(**requirement):
    return ONE | {"nodeAttributes": [{"key": "k", **requirement}]}


@pytest.mark.parametrize(
    ("kind", "spec", "complaint"),
    [
        ("DeviceAllocation", {}, "resources: Required"),
        ("DeviceAllocation", {"resources": {}}, "at least 1"),
        ("DeviceAllocation", {"resources": {"cpu": 0.5}}, "500m"),
        ("DeviceAllocation", {"resources": {GPU: -1}}, "greater than or equal to 0"),
        ("DeviceAllocation", {"resources": {GPU: "1.5"}}, "whole numbers"),
        ("DeviceAllocation", {"resources": {"memory": "16GB"}}, "should match"),
        ("DeviceAllocation", {"resources": {"memory": 4096}}, "counted in bytes"),
        ("DeviceAllocation", {"resources": {"memory": "512m"}}, "counted in bytes"),
        ("DeviceAllocation", {"resources": {"a/b/c": 1}}, "a name such as"),
        ("DeviceAllocation", wants(operator="In"), "at least one value"),
        ("DeviceAllocation", wants(operator="Exists", values=["x"]), "take no values"),
        ("DeviceAllocation", wants(operator="Gt", values=["big"]), "a number or a quantity"),
        ("DeviceAllocation", ONE | {"container": {"image": "a/../../info"}}, "image"),
        ("DeviceAllocation", ONE | {"container": {"image": "a", "workingDir": "here"}}, "workingDir"),
        ("DeviceAllocation", {"resources": {"memory": "16Ki"}}, "counted in bytes"),
        (
            "DeviceAllocation",
            ONE | {"deviceAttributes": [{"resource": GPU, "key": "k", "operator": "Exists"}]},
            "not in",
        ),
        (
            "DeviceAllocation",
            ONE | {"container": {"image": "a", "ports": [{"containerPort": 1, "hostPort": 1}] * 2}},
            "once",
        ),
        ("DeviceAllocation", ONE | {"container": {"command": ["true"]}}, "needs an image"),
        ("DeviceAllocation", ONE | {"runtime": "default"}, "needs a container.command"),
        ("YarnQueue", {"capacity": [{"guaranteed": {GPU: "150%"}}]}, "should match"),
        ("YarnQueue", {"capacity": [{}, {"partition": ""}]}, "Duplicate"),
        ("YarnApplication", {"minMembers": 0}, "greater than or equal to 1"),
        ("DeviceAllocation", {"resources": {"memory": "1.5"}}, "counted in bytes"),
        ("DeviceAllocation", ONE | {"container": {"image": "a", "command": ["a\0b"]}}, "command"),
        ("DeviceAllocation", ONE | {"container": {"image": "a", "env": [{"name": "A", "value": "\0"}]}}, "value"),
        ("DeviceAllocation", ONE | {"container": {"image": "a", "args": ["x" * 2**17] * 5}}, "characters in all"),
        ("YarnApplication", {"completions": 3}, "needs a template"),
        ("YarnApplication", {"template": {"spec": ONE}}, "needs a container"),
        (
            "YarnApplication",
            {"minMembers": 2, "completions": 3, "template": {"spec": ONE | {"container": {"image": "a"}}}},
            "a gang runs all at once",
        ),
        ("DeviceAllocation", ONE | {"runtime": "pod"}, "only the operator"),
        ("YarnCluster", {}, "name it cluster"),
        ("NodeAttribute", {"name": "a.b", "nodes": ["n1"]}, "spec.name"),
        ("NodeAttribute", {"name": "a", "prefix": "nm.yarn.io", "nodes": ["n1"]}, "only agents"),
        ("NodeAttribute", {"name": "a", "value": "x" * 256, "nodes": ["n1"]}, "255"),
        ("NodeAttribute", {"name": "a"}, "nodes or nodeSelector"),
    ],
)
def test_what_is_known_wrong_is_refused_at_apply_time(lab, kind, spec, complaint):
    with pytest.raises(AssertionError, match=complaint):
        lab.create(kind, "bad", spec)


def test_a_spec_is_immutable_but_for_four_fields(lab):
    lab.submit("job", {"cpu": "0.5", "memory": 2**40})
    changes = {"priority": 3, "activeDeadlineSeconds": 5, "ttlSecondsAfterFinished": 0, "suspend": True}
    assert lab.patch("deviceallocations", "job", **changes)["spec"].items() >= changes.items()
    for field, value in [("resources", {"cpu": 2}), ("partition", "added"), ("container", None)]:
        with pytest.raises(AssertionError, match=f"{field} cannot be changed"):
            lab.patch("deviceallocations", "job", **{field: value})


def test_a_spec_cannot_be_changed_along_with_the_phase(lab):
    lab.submit("job", {"cpu": 1})
    patch = ["patch", "da/job", "--type=merge", "-p", '{"spec": {"partition": "x"}, "status": {"phase": "Failed"}}']
    with pytest.raises(AssertionError, match="partition cannot be changed"):
        lab.kubectl(*patch)
    lab.kubectl(*patch, "--subresource=status")
    assert lab.kubectl("get", "da/job", "-o", "jsonpath={.status.phase}/{.spec.partition}") == "Failed/"


def test_a_template_is_as_immutable(lab):
    lab.create("YarnApplication", "sweep", {"template": {"spec": ONE | {"container": {"image": "a"}}}})
    lab.patch("yarnapplications", "sweep", template={"spec": {"priority": 1}})
    with pytest.raises(AssertionError, match="container cannot be changed"):
        lab.patch("yarnapplications", "sweep", template={"spec": {"container": {"image": "b"}}})


def test_kubectl_gets_describes_waits_and_explains(lab):
    lab.up(gpus(2))
    lab.kubectl("apply", "-f", str(ROOT / "examples"))
    lab.kubectl("wait", "--for=condition=Succeeded", "--timeout=40s", "da/gpu", "da/large-gpus")
    lab.kubectl("wait", "--for=condition=Scheduled=false", "da/vector-engine")
    lab.kubectl("wait", "--for=condition=Ready", "yarnnode/n1")
    until(lambda: lab.node()["used"][GPU] == 0)

    table = lab.kubectl("get", "yarn")
    assert re.search(r"/gpu +Succeeded +default +n1 +Completed", table)
    assert re.search(r"/vector-engine +Pending +default +UnknownResource .*no node has nec.com/ve", table)
    assert re.search(r"/infiniband +rm.yarn.io +network +infiniband +1 +Applied", table)
    assert re.search(r"/n1 +Running +True +0/2 nvidia.com/gpu, 0/64 cpu, 0/512Gi memory +true", table)
    until(lambda: re.search(r"Normal +Completed .*exited with code 0", lab.kubectl("describe", "da", "gpu")))
    until(lambda: re.search(r"Normal +Ready .*takes new work", lab.kubectl("describe", "yarnnode", "n1")))
    assert "500m" in lab.kubectl("explain", "deviceallocation.spec.resources")


def test_the_crds_folder_installs_on_the_oldest_kubernetes_that_we_name(tmp_path, monkeypatch):
    monkeypatch.setattr("yarn_operator.embedded.control_plane.KINDS", [])
    with asyncio.Runner() as runner:
        programs, stack = runner.run(kubernetes_programs("1.32")), AsyncExitStack()
        runner.run(stack.enter_async_context(control_plane(programs, tmp_path, "yarn-system")))
        try:
            lab = Lab(tmp_path, programs, tmp_path)
            assert lab.request("GET", "/version")["minor"] == "32"
            for command in ("operator", "agent"):
                too_early = lab.start(command, env={"XDG_STATE_HOME": str(tmp_path)})
                assert too_early.popen.wait(60) == 1
                assert "kubectl apply -f crds/" in too_early.output()
            lab.kubectl("apply", "-f", str(ROOT / "crds"))
            lab.kubectl("wait", "--for=condition=Established", "crd", "--all")
            lab.kubectl("apply", "-f", "-", input=yaml.safe_dump(manifest("DeviceAllocation", "job", ONE)))
            assert lab.status("job") == {"phase": "Pending", "attempt": 1}
        finally:
            runner.run(stack.aclose())
