"""Runs the commands of docs/tutorial.md, and tries what the lab that they make must refuse."""

import csv
import re
import shlex
import socket
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from image import build, host_files
from tests.integration.lab import GPU, Lab, docker, until
from tests.integration.test_kubectl import listener_files
from tests.support import ROOT, write_script
from yarn_operator.api.invitation import Invitation

HOSTS = [f"gpu-{number}" for number in range(1, 7)]
STAND_INS = {
    "python": 'echo "$(id -u) $USER $HOME index=$JOB_COMPLETION_INDEX token=$TRACKER_TOKEN"; nvidia-smi',
    "torchrun": 'echo "rank $PET_NODE_RANK of $PET_NNODES meets at $PET_MASTER_ADDR:$PET_MASTER_PORT"',
    "jupyter": "exec answer-on 8888",
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Tutorial:
    def __init__(self, folder, image):
        self.folder, self.image, self.local_port = folder, image, free_port()
        self.lab = Lab(folder / "up", folder / "up/bin", folder)
        self.lab.env |= {"KUBECACHEDIR": str(folder / "cache"), "XDG_STATE_HOME": str(folder / "state")}
        self.invitations = {}
        text = (ROOT / "docs/tutorial.md").read_text()
        for old, new in {
            "10.0.0.1": "127.0.0.2",
            r" --(agent-)?port 644\d": "",
            "/var/lib/yarn-operator": f"{folder}/up",
            "/etc/yarn-operator|/home|/data": rf"{folder}\g<0>",
            "--install": "--simulate dgx-h100 --print-unit",
            "registry.example.com/pytorch": image,
            "completions: 200": "completions: 3",
            r"--timeout=\d+h": "--timeout=60s",
            "notebook 8888": f"notebook {self.local_port}:8888",
        }.items():
            text, count = re.subn(old, new, text)
            assert count, f"the page no longer has {old}"
        self.blocks = re.findall(r"^```sh\n(.*?)^```", text, re.MULTILINE | re.DOTALL)

    def take(self, words):
        """The next block, which must be the one with these words."""
        assert words in self.blocks[0]
        return self.blocks.pop(0)

    def env_of(self, script):
        who = script.split()[1]
        return {} if who == "root" else {"KUBECONFIG": str(self.folder / f"{who}.kubeconfig")}

    def shell(self, script, input="", fails=False):
        """Runs a script as whoever its first line names. Returns stdout or, if it must fail, stderr."""
        env = self.lab.env | self.env_of(script)
        done = subprocess.run(
            ["bash", "-ec", script], env=env, cwd=self.folder, input=input, capture_output=True, text=True
        )
        assert bool(done.returncode) == fails, script + done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        return done.stderr if fails else done.stdout

    def refuses(self, words, scripts):
        with ThreadPoolExecutor() as pool:
            for complaint in pool.map(partial(self.shell, fails=True), scripts):
                assert words in complaint

    def play(self, words, **options):
        return self.shell(self.take(words), **options)

    def start_service(self, unit):
        """Does systemd's part."""
        python, *words = shlex.split(re.search("^ExecStart=(.*)", unit, re.MULTILINE)[1])
        return self.lab.start(*words[3:], program=[python, *words[:3]])

    def set_up(self):
        for path in ("data", "home/user1", "home/user2", "home/user3", "home/user4"):
            (self.folder / path).mkdir(parents=True)
        self.play("agent.yaml")
        up = self.start_service(self.play("yarn-operator up"))
        until(lambda: "Ready." in up.output() or up.popen.poll() is not None, 150)
        invite, join = self.take("add-host"), self.take("--join")

        def unit_of(host):
            (self.invitations[host],) = self.shell(invite.replace("gpu-2", host)).splitlines()
            printed = f"{self.invitations[host]} --address 127.0.1.{host[-1]}"
            return self.shell(join.replace("yarn-operator agent --join INVITATION", printed))

        with ThreadPoolExecutor() as pool:
            for unit in pool.map(unit_of, HOSTS[1:]):
                self.start_service(unit)
        nodes = self.take("yarn nodes")
        until(lambda: re.findall(rf"(\S+) +Running +0/8 {GPU}", self.shell(nodes)) == HOSTS, 60)
        self.play("add-user")
        self.play("yarn queues")

    def close(self):
        for process in reversed(self.lab.processes):
            process.stop()
            print(f"--- {process.log.name}\n{process.output()}")
        if containers := docker("ps", "--all", "--quiet", f"--filter=ancestor={self.image}").split():
            docker("rm", "--force", *containers)


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory):
    folder, image = tmp_path_factory.mktemp("tutorial"), f"yarn-operator-test:{uuid.uuid4().hex[:8]}"
    scripts = {f"/bin/{name}": write_script(folder / "image" / name, body) for name, body in STAND_INS.items()}
    tutorial = Tutorial(folder, image)
    build(image, host_files() | listener_files(folder) | scripts)
    try:
        tutorial.set_up()
        yield tutorial
    finally:
        tutorial.close()
        docker("rmi", "--force", image)


def test_people_see_the_cluster_and_nothing_of_each_others(tutorial):
    queues = rf"(\w+) +Open +\S+ +16 {GPU}"
    until(
        lambda: re.findall(queues, tutorial.shell("# user1\nkubectl yarn queues")) == ["robotics", "speech", "vision"]
    )
    assert (tutorial.folder / "user1.kubeconfig").stat().st_mode & 0o777 == 0o600
    tutorial.shell(f"# user2\nkubectl yarn run --name private {tutorial.image} -- true")
    theirs = ("logs private", "exec private -- id", "port-forward private :80", "why private", "apps")
    admins = ("cordon gpu-1", "add-host gpu-7", "add-user user1 --uid 7 --kubeconfig-out stolen")
    tutorial.refuses("forbidden", [f"# user1\nkubectl yarn -n user2 {line}" for line in theirs + admins])


def test_an_invitation_works_once_in_time_and_only_if_it_is_the_newest(tutorial):
    def invite(words):
        return tutorial.shell(f"# root\nkubectl yarn add-host {words}")

    expired, replaced, _ = invite("late --expires 1s"), invite("twice"), invite("twice")
    token_id = Invitation.decode(expired.split()[-1]).token.partition(".")[0]
    secret = f"/api/v1/namespaces/kube-system/secrets/bootstrap-token-{token_id}"
    until(lambda: tutorial.lab.send("GET", secret).status_code == 404)  # Kubernetes deletes it once it has expired
    commands = (tutorial.invitations["gpu-2"], replaced, expired)
    scripts = [f"# root\n{command.strip()} --state-dir elsewhere --print-unit" for command in commands]
    tutorial.refuses("expired, or was used or withdrawn", scripts)
    tutorial.refuses("is alive", ["# root\nkubectl yarn add-host gpu-2"])


def test_the_rest_of_the_page(tutorial):
    lab, home = tutorial.lab, f"{tutorial.folder}/home"

    job = tutorial.play("--gpus 2")
    assert f"2001 user1 {home}/user1 " in job
    assert job.count("GPU at") == 2
    assert tutorial.play("-it", input="id -un\n") == "user1\n"
    why = tutorial.play("why big")
    assert "NeverFits" in why
    assert re.findall(r"^gpu-\d", why, re.MULTILINE) == HOSTS

    assert tutorial.play("jupyter lab").count("GPU at") == 1
    script = tutorial.take("port-forward")
    forward = lab.start("port-forward", program=["bash", "-c", script], env=tutorial.env_of(script))
    until(lambda: "Forwarding" in forward.output())
    with socket.create_connection(("127.0.0.1", tutorial.local_port), 30) as connection:
        connection.sendall(b"hello\n")
        assert connection.makefile().readline() == "HELLO\n"

    sweep = tutorial.play("name: sweep")
    assert re.search(r"sweep +sweep +speech +Complete +0 +0 +3/3 +0", sweep)
    assert f"2003 user3 {home}/user3 index=2 token=example-token" in sweep
    assert re.search(r"rank 1 of 2 meets at 127\.0\.\d\.\d:\d+", tutorial.play("name: pretrain"))

    report = tutorial.play("yarn top")
    assert len(re.findall(r"^gpu-\d +GPU-.* Healthy ", report, re.MULTILINE)) == 48
    assert report.count("user1/notebook") == 1
    assert re.search(r"user4 +pretrain +gang +robotics +Complete", report)
    rows = csv.DictReader(report[report.index("queue,user,model") :].splitlines())
    hours = {(row["queue"], row["user"]): float(row["hours"]) for row in rows if row["resource"] == GPU}
    assert hours["vision", "user1"] > 0

    tutorial.shell("# user1\nkubectl delete deviceallocation notebook")
    assert tutorial.play("uncordon").splitlines() == ["yarnnode/gpu-6 drained", "yarnnode/gpu-6 uncordoned"]
    lab.node("gpu-6", state="Running")

    (tutorial.folder / "leaked.kubeconfig").write_text((tutorial.folder / "user2.kubeconfig").read_text())
    revoked = "# root\nkubectl yarn nodes --kubeconfig state/yarn-operator/agents/gpu-6/kubeconfig"
    tutorial.shell(revoked)
    assert f"default-queue=vision home={home}/user2 run-as-user=2002" in tutorial.play("revoke-host")
    until(lambda: tutorial.refuses("must be logged in", [revoked, "# leaked\nkubectl yarn nodes"]) or True)
    tutorial.shell("# user2\nkubectl yarn apps")
    assert tutorial.blocks == []
