"""Runs a real cluster under load and faults, and checks its invariants. Needs root, for the state folders' mounts."""

import argparse
import asyncio
import json
import logging
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import AsyncExitStack, suppress
from dataclasses import asdict
from math import inf
from pathlib import Path

import aiohttp

from fault_run import checker, faults
from fault_run.history import History
from fault_run.load import GUARANTEES, Load
from fault_run.recorder import Recorder
from fault_run.rig import LOST_SECONDS, NODES, Rig, docker_socket
from fault_run.waiting import PATIENCE_SECONDS, Stuck, until
from image import IMAGE, ensure_image

SETTLE_SECONDS = 30


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("hack/chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="default: a random one")
    parser.add_argument("--allocations", type=int, default=60, help="the least to submit; default: %(default)s")
    parser.add_argument("--faults", type=int, default=len(faults.KINDS), help="default: one of each kind")
    parser.add_argument("--minutes", type=float, default=30, help="fail if it takes longer; default: %(default)s")
    parser.add_argument("--plant", action="store_true", help="start a container on a held device, to fail the run")
    parser.add_argument("--keep", action="store_true", help="keep the logs and the history of a run that passes")
    return parser.parse_args()


async def plant(load: Load, history: History) -> None:
    (device,) = history.containers[(load.running_resident(NODES[0]) or {})["containerID"]].devices or []
    command = ["docker", "run", "--rm", "--pull=never", "--network=none", f"--device={device}", IMAGE, "true"]
    await asyncio.to_thread(subprocess.run, command, check=True)


async def exercise(options: argparse.Namespace, rig: Rig, recorder: Recorder, history: History) -> None:
    load = Load(rig, recorder, history, options.seed)
    async with asyncio.TaskGroup() as group:
        users = group.create_task(load.run())
        await until("the load to begin", lambda: len(history.jobs) > len(NODES))
        if options.plant:
            await plant(load, history)
        try:
            async with asyncio.timeout(60 * options.minutes):
                await faults.inject(rig, recorder, load, history, options.seed, options.faults, options.allocations)
                await until("the load", lambda: len(history.jobs) >= options.allocations, inf)
                await until("a preemption", lambda: checker.figures(history)["preemptions"])
        except* TimeoutError:
            history.stuck.append(f"the run was not over in {options.minutes:g} minutes")
        except* Stuck as found:
            history.stuck += map(str, found.exceptions)
        load.ending = True
        await asyncio.wait([users], timeout=PATIENCE_SECONDS)
        users.cancel()


async def record(options: argparse.Namespace, folder: Path, history: History) -> None:
    async def settled() -> bool:
        history.remains = await recorder.remains()
        all_seen = all(each.times("destroy") for each in history.containers.values() if each.job)
        return recorder.removed >= history.jobs.keys() and all_seen and not any(checker.leaks(history.remains))

    async with AsyncExitStack() as stack:
        await (rig := Rig(folder, f"chaos-{os.urandom(4).hex()}", stack)).start()
        connector, no_limit = aiohttp.UnixConnector(docker_socket()), aiohttp.ClientTimeout()
        docker = aiohttp.ClientSession("http://docker", connector=connector, timeout=no_limit)
        recorder = Recorder(history, await stack.enter_async_context(docker), rig.namespace, folder)
        group = await stack.enter_async_context(asyncio.TaskGroup())
        for following in (recorder.follow_docker(), recorder.follow_etcd(rig.etcdctl)):
            stack.callback(group.create_task(following).cancel)
        await exercise(options, rig, recorder, history)
        with suppress(Stuck):  # the checker says what is left
            await until("quiet", settled, SETTLE_SECONDS)
    recorder.forget_bystanders()


def main() -> int:
    options, history, began = parse(), History(LOST_SECONDS, GUARANTEES), time.monotonic()
    if os.geteuid() or not docker_socket().startswith("/"):
        sys.exit("hack/chaos needs root, to mount the state folders, and Docker on a Unix socket of this host.")
    ensure_image()
    folder = Path(tempfile.mkdtemp(prefix="yarn-chaos-")).resolve()
    print(f"Seed {options.seed}. Logs go to {folder}", flush=True)
    logging.basicConfig(filename=folder / "run.log", level=logging.INFO, format="%(asctime)s %(message)s")
    try:
        asyncio.run(record(options, folder, history))
    finally:
        (folder / "history.json").write_text(json.dumps(asdict(history)))
    found = checker.violations(history)
    totals = {"seconds": round(time.monotonic() - began), "violations": len(found)}
    for name, number in (checker.figures(history) | totals).items():
        print(f"{name:45}{number:6}")
    print(*(f"VIOLATION {each}" for each in found), sep="\n")
    if not (found or options.keep):
        shutil.rmtree(folder)
    print(f"Seed {options.seed} {'failed' if found else 'passed'}.", f"See {folder}" if folder.exists() else "")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
