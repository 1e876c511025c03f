"""What Helm makes of the chart, with no cluster. tests/e2e installs it."""

import json
import os
import subprocess
import tomllib

import pytest
import yaml

from kind.tools import helm
from tests.support import ROOT
from yarn_operator.agent.config import AgentConfig

CHART = ROOT / "charts/yarn-operator"


def run_helm(*arguments, values=None):
    command = [helm(), *arguments, "--kube-version=1.32.0", "--namespace=elsewhere", "--values=-"]
    env = {**os.environ, "KUBECONFIG": os.devnull}
    return subprocess.run(command, input=json.dumps(values or {}), env=env, capture_output=True, text=True)


def render(*flags, **values):
    """The objects, by kind and name."""
    done = run_helm("template", "yarn", CHART, *flags, values=values)
    assert done.returncode == 0, done.stderr
    documents = yaml.load_all(done.stdout, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    return {(each["kind"], each["metadata"]["name"]): each for each in documents if each}


def agent_pod(**agent):
    return render(agent=agent)["DaemonSet", "yarn-agent"]["spec"]["template"]


def test_it_passes_lint():
    done = run_helm("lint", "--strict", CHART)
    assert done.returncode == 0, done.stdout + done.stderr


def test_its_versions_are_the_packages():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert (chart["version"], chart["appVersion"]) == (version, version)


def test_its_schema_knows_the_keys_of_the_agents_config():
    schema = json.loads((CHART / "values.schema.json").read_text())
    known = schema["properties"]["agent"]["properties"]["config"]["properties"]
    assert set(AgentConfig.model_json_schema()["properties"]) - set(known) == set()


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("agnet.port=1", "agnet"),
        ("image.pullpolicy=Never", "pullpolicy"),
        ("operator.replica=3", "replica"),
        ("agent.tolerate=all", "tolerate"),
        ("agent.config.allowedMount[0]=/data", "allowedMount"),
        ("agent.pluginFiles.acme.py=unescaped", "acme"),
        ("agent.stateDir=relative", "stateDir"),
        ("viewers[0].name=nobody", "kind"),
    ],
)
def test_a_mistake_in_the_values_is_refused_by_name(setting, named):
    done = run_helm("template", "yarn", CHART, f"--set={setting}")
    assert "schema" in done.stderr
    assert named in done.stderr


def test_the_crds_are_those_of_the_crds_folder_and_can_be_left_out():
    def crds(objects):
        return {name: each["spec"] for (kind, name), each in objects.items() if kind == "CustomResourceDefinition"}

    folder = [yaml.safe_load(file.read_text()) for file in (ROOT / "crds").glob("*.yaml")]
    assert crds(render()) == {each["metadata"]["name"]: each["spec"] for each in folder}
    assert crds(render(crds={"install": False})) == {}


def test_it_follows_the_namespace_and_has_no_hook_and_no_wildcard():
    objects = render(podMonitor={"enabled": True}).values()
    assert "yarn-system" not in json.dumps([each for each in objects if each["kind"] != "CustomResourceDefinition"])
    assert "helm.sh/hook" not in json.dumps(list(objects))
    assert "*" not in json.dumps([each["rules"] for each in objects if each["kind"].endswith("Role")])


def test_device_classes_can_be_added_and_removed_and_need_their_api():
    def classes(objects):
        return {name for kind, name in objects if kind == "DeviceClass"}

    changed = {"fpga.acme.com": "acme.com/fpga", "ve.yarn-operator.dev": None}
    served = render("--api-versions=resource.k8s.io/v1/DeviceClass", deviceClasses=changed)
    assert classes(served) == {"gpu.yarn-operator.dev", "fpga.acme.com"}
    assert classes(render()) == set()


def test_the_pod_monitor_finds_the_metrics_of_both_components():
    assert ("PodMonitor", "yarn-operator") not in render()
    objects = render(podMonitor={"enabled": True, "labels": {"release": "prometheus"}})
    monitor = objects["PodMonitor", "yarn-operator"]
    assert monitor["metadata"]["labels"]["release"] == "prometheus"
    for workload in (("Deployment", "yarn-operator"), ("DaemonSet", "yarn-agent")):
        pod = objects[workload]["spec"]["template"]
        assert monitor["spec"]["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
        ports = [each["name"] for each in pod["spec"]["containers"][0]["ports"]]
        assert monitor["spec"]["podMetricsEndpoints"][0]["port"] in ports


@pytest.mark.parametrize("turned_on", [None, "metrics", "podMonitor"])
def test_metrics_are_off_until_they_are_asked_for(turned_on):
    objects = render(**({turned_on: {"enabled": True}} if turned_on else {}))
    for workload in (("Deployment", "yarn-operator"), ("DaemonSet", "yarn-agent")):
        arguments = objects[workload]["spec"]["template"]["spec"]["containers"][0]["args"]
        assert ("--probes-only" in arguments) == (turned_on is None)


def test_a_change_to_the_config_or_a_plugin_replaces_the_agents():
    variants = [{}, {"config": {"cpu": 4}}, {"pluginFiles": {"a.py": "1"}}, {"pluginFiles": {"a.py": "2"}}]
    assert len({agent_pod(**each)["metadata"]["annotations"]["checksum/config"] for each in variants}) == len(variants)


def test_the_folders_in_the_config_are_mounted_where_the_host_has_them():
    pod = agent_pod(stateDir="/srv/yarn", config={"cdiDir": "/etc/cdi", "kubeletDir": "/k0s/kubelet/"})["spec"]
    on_host = {each["name"]: each["hostPath"]["path"] for each in pod["volumes"] if "hostPath" in each}
    mounts = pod["containers"][0]["volumeMounts"]
    same = {each["mountPath"] for each in mounts if on_host.get(each["name"]) == each["mountPath"]}
    assert same == {"/dev", "/srv/yarn", "/etc/cdi", "/k0s/kubelet/plugins", "/k0s/kubelet/plugins_registry"}


def test_the_agent_can_have_an_image_and_a_placement_of_its_own():
    placement = {"nodeSelector": {"gpu": "yes"}, "tolerations": [], "priorityClassName": "high"}
    agent = {"image": {"repository": "acme/agent"}, **placement}
    objects = render(image={"tag": "7"}, imagePullSecrets=[{"name": "key"}], agent=agent)
    operator, agent = (
        objects[each]["spec"]["template"]["spec"]
        for each in (("Deployment", "yarn-operator"), ("DaemonSet", "yarn-agent"))
    )
    assert [pod["containers"][0]["image"] for pod in (operator, agent)] == ["yarn-operator:7", "acme/agent:7"]
    assert operator["imagePullSecrets"] == agent["imagePullSecrets"] == [{"name": "key"}]
    assert {key: agent[key] for key in placement} == placement
    assert not any(operator[key] for key in placement)
