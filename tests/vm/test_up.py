"""`up --install`: a whole lab in the guest. This runs last, as it takes the guest's processors from the other tests."""

import json

import pytest

from tests.integration.lab import GPU, manifest, until
from tests.vm.host import IMAGE, PATIENCE

KUBECTL = "/var/lib/up/bin/kubectl --kubeconfig=/var/lib/up/kubeconfig"


def test_up_survives_a_reboot_and_runs_its_job_again(host):
    def wait_until_ready():
        journal = "journalctl --boot --unit=yarn-operator-up --output=cat"
        until(lambda: "Ready." in host.run(f"sleep 5; {journal}"), 2 * PATIENCE)

    def wait_for(**fields):
        get = f"{KUBECTL} get --raw /apis/yarn-operator.dev/v1alpha1/namespaces/default/deviceallocations/job"

        def matching():
            status = json.loads(host.run(f"sleep 2; {get}"))["status"]
            assert fields.items() <= status.items(), status
            return status

        until(matching, PATIENCE)

    host.run("systemctl disable --now yarn-operator-agent")
    up = "yarn-operator up --simulate dgx-h100 --config /etc/agent.yaml --state-dir /var/lib/up --install"
    with pytest.raises(RuntimeError, match="cannot download"):  # the guest reaches nothing but the API server
        host.run(up)
    host.run("test ! -e /etc/systemd/system/yarn-operator-up.service")
    up += " --programs /opt/programs/bin"
    with pytest.raises(RuntimeError, match=r"(?s)cannot listen on.*has stopped"):
        host.run(f"{up} --address 127.0.0.1 --port 22")  # sshd has it
    assert "Ready." in host.run(f"HTTPS_PROXY='http://lab:pass$word@127.0.0.1:9' {up}")
    assert "pass$word" not in host.run("systemctl cat yarn-operator-up; systemctl show yarn-operator-up")
    main = host.run("systemctl show --value --property=MainPID yarn-operator-up")
    assert "lab:pass$word@" in host.run(f"cat /proc/{main}/environ")
    scores = host.run(f"for pid in {main} $(cat /proc/{main}/task/*/children); do cat /proc/$pid/oom_score_adj; done")
    assert set(scores.split()) == {"-998"}
    # `up` and Docker stop together here, with the agent running until the last moment.
    script = "trap 'exit 0' TERM; [ $YARN_ATTEMPT = 2 ] || while sleep 1; do :; done"
    container = {"image": IMAGE, "command": ["sh", "-c", script]}
    job = manifest("DeviceAllocation", "job", {"resources": {GPU: 1}, "container": container})
    host.run(f"{KUBECTL} create --validate=false -f - <<'END'\n{json.dumps(job)}\nEND")
    wait_for(phase="Running", attempt=1)

    host.reboot()

    wait_until_ready()
    wait_for(phase="Succeeded", attempt=2)
