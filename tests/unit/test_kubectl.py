"""The program as kubectl runs it, with a script in kubectl's place, and its pure parts."""

import io
import json
import os
import pwd
import shlex
import subprocess
import sys
from datetime import UTC, date, datetime

import pytest
import yaml
from rich.console import Console

from tests.support import write_script
from yarn_operator.api.allocation import DeviceAllocation
from yarn_operator.api.quantity import number as exact_number
from yarn_operator.kubectl import people
from yarn_operator.kubectl.amounts import number
from yarn_operator.kubectl.device_map import device_map
from yarn_operator.kubectl.flags import docker_flags
from yarn_operator.kubectl.listing import queue_tree
from yarn_operator.kubectl.output import print_csv
from yarn_operator.kubectl.reach import port_pair
from yarn_operator.kubectl.usage import first_day, totals

GPU = "nvidia.com/gpu"
# Not pydantic: typer itself imports that to read a command's arguments.
HEAVY = {"aiohttp", "asyncio", "kopf", "kubernetes", "rich", "yaml", "yarn_operator.api"}
KUBECTL = """echo "$@" >>"$HOME/calls"
case "$*" in */"$MISSING") echo "Error from server (NotFound): no" >&2; exit 1; esac
cat "$HOME/answer"
"""


class Program:
    """Its kubectl notes its arguments, and gives one answer to everything but a path that ends in $MISSING."""

    def __init__(self, folder):
        self.folder = folder
        self.env = {"PATH": f"{folder}{os.pathsep}/bin", "HOME": str(folder), "LANG": "C.UTF-8"}
        write_script(folder / "kubectl", KUBECTL)
        self.answer(items=[])

    def answer(self, **document):
        (self.folder / "answer").write_text(json.dumps(document))

    def calls(self):
        return (self.folder / "calls").read_text().splitlines()

    def run(self, line, entry="main", before="", **options):
        code = f"{before}\nfrom yarn_operator.kubectl.main import {entry}\n{entry}()"
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL} | options
        command = [sys.executable, "-c", code, *shlex.split(line)]
        return subprocess.run(command, env=self.env, cwd=self.folder, text=True, **options)


@pytest.fixture
def program(tmp_path):
    return Program(tmp_path)


def node(name, **status):
    return {"metadata": {"name": name, "creationTimestamp": "2026-01-01T00:00:00Z"}, "status": status}


@pytest.mark.parametrize("line", ["--help", "run --help", "nodes", "usage"])
def test_it_starts_without_heavy_imports(program, line):
    done = program.run(line, before="import atexit, sys; atexit.register(lambda: print(*sys.modules))")
    assert done.returncode == 0
    assert "typer" in done.stdout.split()
    assert HEAVY & set(done.stdout.splitlines()[-1].split()) == set()


def test_kubectls_flags_are_passed_on_from_anywhere(program):
    assert program.run("--context lab apps -nann --as=bob --request-timeout 5s -o=wide").returncode == 0
    assert program.calls()[0] == (
        "--context=lab --as=bob --request-timeout=5s get --raw"
        " /apis/yarn-operator.dev/v1alpha1/namespaces/ann/yarnapplications"
    )


def test_dry_run_prints_a_valid_allocation_and_leaves_the_commands_flags_alone(program):
    program.env["TOKEN"] = "from here"
    done = program.run(
        "run -n ann --dry-run=client --gpus 2 --cpu 0.5 --memory 8g --resource nec.com/ve=1 --queue q --priority -3"
        " --time 1h30m -e A=b=c -e TOKEN -v /data:ro -v /a:/b --shm-size 1Gi -w /b -it ghcr.io/x/My_App:1"
        " -- head -n 3 --context x"
    )
    body = yaml.safe_load(done.stdout)
    DeviceAllocation.model_validate(body)
    assert body["metadata"]["name"].startswith("my-app-")
    assert body["metadata"]["namespace"] == "ann"
    assert body["spec"] == {
        "resources": {GPU: 2, "cpu": "0.5", "memory": "8Gi", "nec.com/ve": 1},
        "container": {
            "image": "ghcr.io/x/My_App:1",
            "args": ["head", "-n", "3", "--context", "x"],
            "workingDir": "/b",
            "env": [{"name": "A", "value": "b=c"}, {"name": "TOKEN", "value": "from here"}],
            "mounts": [
                {"hostPath": "/data", "mountPath": "/data", "readOnly": True},
                {"hostPath": "/a", "mountPath": "/b"},
            ],
            "shmSize": "1Gi",
            "stdin": True,
            "tty": True,
        },
        "queue": "q",
        "priority": -3,
        "activeDeadlineSeconds": 5400,
        "ttlSecondsAfterFinished": 600,
    }
    assert not (program.folder / "calls").exists()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("run -n a --time soon image", "not a duration"),
        ("run -n a -v data image", "/PATH/ON/NODE"),
        ("run -n a -e UNSET image", "has no value"),
        ("run -n a --resource fpga image", "NAME=AMOUNT"),
        ("run -n a -di image", "--detach"),
        ("nodes --context", "--context needs a value"),
        ("nodes -o csv", "csv"),
        ("why -n a ''", "not a name"),
        ("port-forward -n a job 70000", "LOCAL:PORT"),
        ("usage --by colour", "--by takes"),
        ("usage --since 2026-13-01", "neither a duration"),
        ("add-host Bad_Name", "cannot name a node"),
        ("add-host gpu-2 --expires 0s", "--expires must be"),
        ("add-user kube-system --uid 5", "the system keeps"),
        ("add-user ann --uid 0", "--uid"),
        ("add-user ann --uid 5 --groups 7,0", "--groups"),
        ("add-user ann --uid 5 --kubeconfig-out answer", "so it stays"),
        ("revoke-user yarn-system", "the system keeps"),
    ],
)
def test_a_mistake_is_named_before_anything_is_sent(program, line, words):
    done = program.run(line)
    assert done.returncode in (1, 2)
    assert words in done.stderr
    assert "Traceback" not in done.stderr
    assert not (program.folder / "calls").exists()


def test_a_pods_allocation_is_found_by_the_pods_name(program):
    program.env["MISSING"] = "trainer"
    metadata = {"name": "pod-trainer-1a2b", "ownerReferences": [{"kind": "Pod", "name": "trainer"}]}
    program.answer(items=[{"metadata": metadata, "spec": {"runtime": "pod"}, "status": {"phase": "Allocated"}}])
    assert program.run("why -n ann trainer").stdout == "pod-trainer-1a2b is Allocated\n"
    assert "use `kubectl logs trainer`" in program.run("logs -n ann trainer").stderr


def test_a_warning_from_kubectl_does_not_hide_the_servers_reason(program):
    write_script(program.folder / "kubectl", f"echo 'Warning: this kind of token is old' >&2\n{KUBECTL}")
    program.env["MISSING"] = "job"
    assert program.run("why -n ann job").stderr == "error: there is no allocation job in the namespace ann\n"


def test_flags_and_apps_go_by_what_the_queue_granted(program):
    metadata = {"name": "hold", "namespace": "ann", "creationTimestamp": "2026-01-01T00:00:00Z"}
    status = {"phase": "Allocated", "nodeName": "n1", "grant": {"resources": {"memory": "2Gi"}}}
    spec = {"resources": {"memory": "1Gi"}}
    hold = {"kind": "DeviceAllocation", "metadata": metadata, "spec": spec, "status": status}
    no_applications = """case "$*" in */yarnapplications) echo '{"items": []}'; exit; esac"""
    write_script(program.folder / "kubectl", f"{no_applications}\n{KUBECTL}")
    program.answer(**hold, items=[hold])
    assert f"--memory={2 * 2**30}" in program.run("flags -n ann hold").stdout
    assert "2Gi memory" in program.run("apps -n ann").stdout


def test_why_says_when_no_operator_answers(program):
    program.answer(metadata={"name": "job"})
    done = program.run("why -n ann job", before="from yarn_operator.kubectl import why; why.ANSWER_SECONDS = 0.1")
    assert (done.returncode, done.stdout) == (1, "job is Pending\n")
    assert "no operator answered" in done.stderr


def test_add_host_changes_nothing_on_a_cluster_that_up_did_not_make(program):
    program.env["MISSING"] = "yarn-hosts"
    assert "a cluster of `yarn-operator up`" in program.run("add-host gpu-2").stderr
    assert program.calls() == ["get --raw /api/v1/namespaces/yarn-hosts"]


def test_it_says_when_kubectl_is_missing(program):
    program.env["PATH"] = str(program.folder / "nothing")
    assert program.run("nodes").stderr == "error: kubectl is not on PATH\n"


@pytest.mark.parametrize("count", [1, 5000])
def test_a_closed_pipe_ends_it_quietly(program, count):
    program.answer(items=[node(f"n{i}") for i in range(count)])
    reader, writer = os.pipe()
    os.close(reader)
    done = program.run("nodes", stdout=writer)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, "")


def test_text_from_the_cluster_cannot_steer_the_terminal(program):
    program.answer(items=[node("n1", attributes={"rack": "\x1b]0;owned\x07\n[red]é"})])
    assert program.run("attributes").stdout.splitlines()[1].split() == ["rack", r"\x1b]0;owned\x07\n[red]é", "n1"]

    device = {"resource": GPU, "healthy": True, "holder": "[red]\x1b[2J"}
    nodes = [{"name": "n1", "state": "Running", "simulated": False, "reachable": True, "devices": [device]}]
    console = Console(file=io.StringIO(), force_terminal=True, width=80)
    console.print(device_map(nodes, 80))
    assert r"[red]\x1b[2J" in console.file.getvalue()


def test_csv_holds_no_formula(capsys):
    print_csv(["model", "hours"], [{"model": text, "hours": 1} for text in ("=1+1", " @x", "\t-1", "a,b")])
    assert capsys.readouterr().out.splitlines()[1:] == ["'=1+1,1", "' @x,1", "'\\t-1,1", '"a,b",1']


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("po", ["port-forward"]),
        ("--context lab revoke-", ["revoke-host", "revoke-user"]),
        ("logs --f", ["--follow"]),
        ("usage -o ''", ["csv", "json", "yaml"]),
        ("drain --timeout 1h gpu-1 g", ["gpu-1", "gpu-2"]),
        ("logs -n ann -f gpu-2", ["gpu-2"]),
        ("logs -n ann gpu-1 ''", []),
        ("run --queue o", ["other"]),
        ("apps -n o", ["other"]),
        ("exec -n ann job -- ''", []),
    ],
)
def test_completion(program, line, offered):
    program.answer(items=[node("gpu-1"), node("gpu-2"), node("other")])
    assert program.run(line, entry="complete").stdout.split() == [*offered, ":4"]


def test_every_queue_is_in_the_tree_once_even_in_a_cycle():
    parents = {"a": "b", "b": "a", "lost": "gone", "speech": "top", "top": "", "vision": "top", "x": "speech"}
    queues = [{"metadata": {"name": name}, "spec": {"parent": parent}} for name, parent in parents.items()]
    assert [label for label, _ in queue_tree(queues)] == ["top", "├─speech", "│ └─x", "└─vision", "lost", "a", "└─b"]


@pytest.mark.parametrize("quantity", [0, 3, "500m", "1.5Gi", "2Ti", "12k", "3M", "1e3", "1E", "2E3", ".5", "7u"])
def test_quantities_mean_what_they_do_to_the_operator(quantity):
    assert number(quantity) == pytest.approx(float(exact_number(quantity)))


def test_port_pairs():
    assert list(map(port_pair, ["8888", "80:8888", ":8888"])) == [(8888, 8888), (80, 8888), (0, 8888)]


def test_a_holds_flags_need_no_vendor_runtime():
    spec = {
        "containerRuntime": "nvidia",
        "envs": {"NVIDIA_VISIBLE_DEVICES": "GPU-0"},
        "deviceMounts": [{"hostPath": "/dev/a", "containerPath": "/dev/b", "permission": "r"}],
        "volumeMounts": [
            {"hostPath": "/x,y", "mountPath": "/x", "readOnly": True, "suppliedByRuntime": True},
            {"hostPath": "tools", "mountPath": "/tools"},
        ],
        "volumeSpecs": [{"name": "tools", "driver": "acme"}],
    }
    assert docker_flags(spec, {"cpu": "500m", "memory": "1Gi"}) == [
        "--device=/dev/a:/dev/b:r",
        '--mount=type=bind,"src=/x,y",dst=/x,readonly',
        "--mount=type=volume,src=tools,dst=/tools,volume-driver=acme",
        "--env=NVIDIA_VISIBLE_DEVICES=void",
        "--cpu-quota=50000",
        "--memory=1073741824",
    ]


def test_a_host_account_gives_defaults_only_for_its_own_uid(monkeypatch):
    monkeypatch.setattr(pwd, "getpwnam", lambda name: pwd.struct_passwd((name, "x", 1500, 100, "", "/home/ann", "")))
    monkeypatch.setattr(os, "getgrouplist", lambda *_: [100, 0, 27])
    expected = {"run-as-user": "1500", "run-as-group": "100", "supplemental-groups": "27", "home": "/home/ann"}
    assert people.host_account("ann", None) == people.host_account("ann", 1500) == expected
    assert people.host_account("ann", 1501) == {}


def record(day, until, **seconds_and_held):
    entries = [
        {"user": user, "queue": "q", "resource": GPU, "model": "h100", "seconds": seconds, "held": held}
        for user, (seconds, held) in seconds_and_held.items()
    ]
    return {"metadata": {"name": day}, "status": {"accountedUntil": until, "entries": entries}}


def test_usage_counts_on_from_the_newest_record_alone_and_splits_that_by_day():
    now = datetime(2026, 12, 4, 6, tzinfo=UTC)
    records = [
        record("2026-12-01", "2026-12-02T00:00:00Z", ann=(7200, 8), bob=(1800, 1)),
        record("2026-12-02", "2026-12-02T23:00:00Z", ann=(3600, 2)),
        {"metadata": {"name": "2026-12-03"}, "status": {}},
    ]

    def hours(since, key):
        return {each[key]: each["hours"] for each in totals(records, first_day(since, now), [key], now)}

    assert hours("30d", "user") == {"ann": 2 + 1 + 2 * 31, "bob": 0.5}
    assert hours("2026-12-02", "day") == {"2026-12-02": 3, "2026-12-03": 48, "2026-12-04": 12}
    assert hours("1h", "model") == {"h100": 12}
    assert totals([], date.min, ["user"], now) == []
