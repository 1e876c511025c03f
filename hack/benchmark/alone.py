"""The loads on scheduling/ alone. Each time starts from the resources as a cache holds them."""

import csv
import random
import sys
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from datetime import timedelta
from pathlib import Path
from statistics import mean

from benchmark.contenders import GPU
from benchmark.figures import Figure, percentile
from yarn_operator.api.allocation import DeviceAllocation, Phase
from yarn_operator.api.base import Json, now
from yarn_operator.api.cluster import ClusterSpec
from yarn_operator.api.node import YarnNode
from yarn_operator.api.queue import YarnQueue
from yarn_operator.scheduling.decisions import Bind, Evict
from yarn_operator.scheduling.follower import Follower
from yarn_operator.scheduling.hosts import Host
from yarn_operator.scheduling.jobs import Job
from yarn_operator.scheduling.scheduler import Scheduler

TRACE = Path(__file__).parents[3] / "shared/trace"
NOW = now()
EVENTS = 2000
MODELS = {"h100": "80Gi", "a100": "80Gi", "l40s": "48Gi", "v100": "32Gi"}
SELECTORS: list[Json] = [
    *[{}] * 6,
    *({"nodeAttributes": [{"key": "zone", "operator": "In", "values": [zone]}]} for zone in "ab"),
    {"nodeAttributes": [{"key": "network", "operator": "In", "values": ["infiniband"]}]},
    {"nodeAttributes": [{"key": "zone", "operator": "NotIn", "values": ["c"]}]},
    {"deviceAttributes": [{"key": "model", "operator": "In", "values": ["h100"]}]},
    {"deviceAttributes": [{"key": "memory", "operator": "Gt", "values": ["40Gi"]}]},
]


def _node(name: str, gpus: int, model: str, cpu: str = "96", memory: str = "768Gi", **attributes: str) -> YarnNode:
    facts = {"model": model, "memory": MODELS.get(model, "")}
    status = {
        "capability": {"cpu": cpu, "memory": memory, GPU: gpus},
        "runtimes": ["docker"],
        "devices": [{"resource": GPU, "id": str(i), "pool": model, "attributes": facts} for i in range(gpus)],
        "attributes": {f"rm.yarn.io/{key}": value for key, value in attributes.items()},
    }
    return YarnNode.model_validate({"metadata": {"name": name}, "status": status})


def _queue(name: str, guaranteed: str, maximum: str = "", **spec: object) -> YarnQueue:
    capacity = {"guaranteed": {GPU: guaranteed}, "maximum": {GPU: maximum} if maximum else {}}
    return YarnQueue.model_validate({"metadata": {"name": name}, "spec": {"capacity": [capacity], **spec}})


def _request(number: int, resources: Json, user: str = "user", **spec: object) -> DeviceAllocation:
    metadata = {"name": f"job-{number}", "uid": str(number), "namespace": user, "creationTimestamp": NOW}
    spec |= {"resources": resources, "container": {"image": "job"}}
    return DeviceAllocation.model_validate({"metadata": metadata, "spec": spec})


def _running(job: Job, bind: Bind, seconds: int = 0) -> DeviceAllocation:
    changes = {"node_name": bind.node, "pools": bind.pools, "start_time": NOW - timedelta(seconds=seconds)}
    return job.allocation.but(status=job.status.but(phase=Phase.RUNNING, queue=job.queue.name, **changes))


def _full_pass(
    requests: Sequence[DeviceAllocation], nodes: Iterable[YarnNode], queues: Iterable[YarnQueue] = ()
) -> tuple[Scheduler, float]:
    users, started = dict.fromkeys((each.metadata.namespace for each in requests), ""), time.perf_counter()
    hosts = [Host(node, node.status.attributes, closed=None, has_work=False) for node in nodes]
    scheduler = Scheduler(requests, hosts, queues, [], users, ClusterSpec(), NOW, {})
    scheduler.run()
    return scheduler, time.perf_counter() - started


def _after(scheduler: Scheduler, chance: random.Random) -> dict[str, DeviceAllocation]:
    """By UID, with what it has bound running, since any time in the last half hour."""
    return {
        job.allocation.uid: _running(job, it, chance.randrange(1800)) if isinstance(it, Bind) else job.allocation
        for job in scheduler.jobs
        for it in [scheduler.decisions.get(job)]
    }


def _follow(follower: Follower, changed: DeviceAllocation) -> None:
    if not follower.follow(changed.uid, changed):
        raise RuntimeError("this event would have needed a full pass")


def _mixed_queues() -> list[YarnQueue]:
    rules: list[Json] = [
        {},
        {},
        {"userLimit": {"minimumPercent": 25}},
        {"preemption": {"withinQueue": "PriorityFirst"}},
    ]
    return [_queue(f"org-{org}", "10%", "20%") for org in range(10)] + [
        _queue(f"team-{team}", "10%", parent=f"org-{team // 10}", **rules[team % len(rules)]) for team in range(100)
    ]


def _mixed_request(number: int, chance: random.Random) -> DeviceAllocation:
    (gpus,), team = chance.choices([0, 1, 2, 4, 8], [5, 72, 13, 7, 3]), chance.randrange(100)
    size = gpus or 1
    return _request(
        number,
        {GPU: gpus, "cpu": size * chance.choice([4, 8, 12]), "memory": f"{size * chance.choice([32, 64])}Gi"},
        user=f"user-{team}-{chance.randrange(3)}",
        queue=f"team-{team}",
        priority=chance.choice([0, 0, 0, 1]),
        activeDeadlineSeconds=chance.choice([None, None, 3600, 86400]),
        **chance.choice(SELECTORS),
    )


def _event_milliseconds(follower: Follower, known: dict[str, DeviceAllocation], chance: random.Random) -> list[float]:
    """A job ends, or one arrives where under 20,000 wait. Each includes the binds that follow, and hearing of them."""
    running, costs = [uid for uid, each in known.items() if each.status.phase.active], list[float]()
    waiting = len(known) - len(running)
    while len(costs) < EVENTS:
        if is_end := waiting > 20_000 and chance.random() < 0.5:
            ended = known[running.pop(chance.randrange(len(running)))]
            changed = ended.but(status=ended.status.but(phase=Phase.SUCCEEDED))
        else:
            changed = _mixed_request(len(known), chance)
        known[changed.uid], started = changed, time.perf_counter()
        _follow(follower, changed)
        binds = follower.start_what_fits(NOW)
        for job, bind in binds.items():
            known[job.allocation.uid] = bound = _running(job, bind)
            _follow(follower, bound)
            running.append(bound.uid)
        if waiting >= 20_000:
            costs.append(1000 * (time.perf_counter() - started))
        waiting += (not is_end) - len(binds)
    return costs


async def decide() -> AsyncIterator[Figure]:
    chance, queues = random.Random(1), _mixed_queues()
    nodes = [
        _node(
            f"node-{number:04}",
            chance.choice([8, 8, 8, 8, 4]),
            chance.choice(list(MODELS)),
            zone=chance.choice("abcde"),
            network=chance.choice(["infiniband", "ethernet"]),
        )
        for number in range(5000)
    ]
    scheduler, seconds = _full_pass([_mixed_request(number, chance) for number in range(50_000)], nodes, queues)
    rate = len(scheduler.decisions) / seconds
    yield Figure("Decide 50,000 on 5,000 nodes", "a second", rate, None, "≥ 10,000", rate >= 10_000)
    known, follower = _after(scheduler, chance), Follower(scheduler)
    for allocation in known.values():
        _follow(follower, allocation)
    costs = _event_milliseconds(follower, known, chance)
    for name, cost in (("mean", mean(costs)), ("p99", percentile(costs, 99))):
        yield Figure(f"One more event with 20,000 waiting, as a quick pass, {name}", "ms", cost, None, "< 5", cost < 5)
    del scheduler, follower
    yield Figure("A full pass after those events", "s", _full_pass(list(known.values()), nodes, queues)[1])


async def reclaim() -> AsyncIterator[Figure]:
    """Ten queues have borrowed the whole cluster from ten others, which now want all of it back."""
    nodes = [_node(f"node-{number:03}", 8, "h100") for number in range(500)]
    queues = [_queue(f"{side}-{i}", share) for side, share in (("owner", "10%"), ("guest", "0")) for i in range(10)]
    guests = [_request(number, {GPU: 1, "cpu": 8}, queue=f"guest-{number % 10}") for number in range(4000)]
    running = _after(_full_pass(guests, nodes, queues)[0], random.Random(1)).values()
    mixed = random.Random(1).choices([1, 2, 4, 8], [72, 13, 7, 3], k=4000)
    for name, sizes, target in (("one GPU", [1] * 4000, "< 2"), ("1 to 8 GPUs", mixed, "")):
        owners = [_request(4000 + i, {GPU: it, "cpu": 8 * it}, queue=f"owner-{i % 10}") for i, it in enumerate(sizes)]
        scheduler, seconds = _full_pass([*running, *owners], nodes, queues)
        if sum(isinstance(each, Evict) for each in scheduler.decisions.values()) != len(guests):
            raise RuntimeError("not all of the room was taken back")
        met = not target or seconds < 2
        yield Figure(f"Reclaim 4,000 on 500 nodes, for requests of {name}", "s", seconds, None, target, met)


def _rows(file: str) -> list[dict[str, str]]:
    return list(csv.DictReader((TRACE / file).read_text().splitlines()))


def _first_fit(sizes: list[list[int]], tasks: Iterable[list[int]]) -> list[int]:
    placed = []
    for task in tasks:
        if free := next((size for size in sizes if all(map(int.__ge__, size, task))), None):
            free[:] = map(int.__sub__, free, task)
            placed.append(task[0])
    return placed


async def pack() -> AsyncIterator[Figure]:
    if not TRACE.exists():
        print("Skipping the trace: ../shared/trace is not here.", file=sys.stderr)
        return
    machines, tasks = _rows("openb_node_list_gpu_node.csv"), _rows("openb_pod_list_default.csv")
    nodes = [
        _node(it["sn"], int(it["gpu"]), it["model"], f"{it['cpu_milli']}m", f"{it['memory_mib']}Mi") for it in machines
    ]
    requests = [
        _request(number, {GPU: int(it["num_gpu"]), "cpu": f"{it['cpu_milli']}m", "memory": f"{it['memory_mib']}Mi"})
        for number, it in enumerate(tasks)
    ]
    # Quick passes make no reservations.
    nothing = _request(len(tasks), {GPU: 1}, suspend=True)  # so that the user is known
    follower, ours = Follower(_full_pass([nothing], nodes)[0]), []
    for request in requests:
        _follow(follower, request)
        ours += [job.shape.device_count for job in follower.start_what_fits(NOW)]
    peer = _first_fit(
        [[int(it[key]) for key in ("gpu", "cpu_milli", "memory_mib")] for it in machines],
        ([int(it[key]) for key in ("num_gpu", "cpu_milli", "memory_mib")] for it in tasks),
    )
    yield Figure(
        "Trace, beside first fit: GPUs in use of 6,212", "", sum(ours), sum(peer), "≥ 6,178", sum(ours) >= 6178
    )
    whole = ours.count(8)
    yield Figure("Trace, beside first fit: 8-GPU tasks placed of 44", "", whole, peer.count(8), "≥ 42", whole >= 42)
