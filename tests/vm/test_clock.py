from datetime import UTC, datetime, timedelta

from tests.integration.lab import until
from tests.vm.host import PATIENCE


def test_a_wrong_clock_is_reported_and_reaches_no_status(host, request):
    lab, began = host.lab, datetime.now(UTC) - timedelta(seconds=5)
    host.submit("before", "docker", "until [ -e go ]; do sleep 1; done")
    lab.patch("deviceallocations", "before", activeDeadlineSeconds=3000)
    host.wait("before", "Running")
    host.run("date -s '-3 hours'")
    request.addfinalizer(lambda: host.run("date -s '+3 hours'"))
    until(lambda: "3.0 hours behind" in lab.node_condition("ClockInSync", "guest")["message"], PATIENCE)

    host.submit("after", "default", "true")
    host.run(f"touch {host.work}/go")
    for name in ("before", "after"):
        status = host.wait(name, "Succeeded")
        start, end = (datetime.fromisoformat(status[each]) for each in ("startTime", "completionTime"))
        assert began <= start <= end <= datetime.now(UTC) + timedelta(seconds=5)
