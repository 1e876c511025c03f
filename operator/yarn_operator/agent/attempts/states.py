"""The life cycle of an attempt, as a pure function from an observation to its state and the next action.

Each action is small, and the next observation shows its effect. So the agent can be killed between any two.
"""

from dataclasses import replace
from datetime import datetime, timedelta
from signal import SIGKILL, SIGTERM

from yarn_operator.agent.attempts import statuses
from yarn_operator.agent.attempts.actions import (
    Adopt,
    ClaimDevices,
    Destroy,
    Finish,
    PublishHold,
    Pull,
    ReadGraceCap,
    RecordEnding,
    Release,
    SaveLog,
    Signal,
    Start,
    State,
    Step,
    TellPlugins,
    Wait,
    WriteStatus,
)
from yarn_operator.agent.attempts.endings import find_ending, seconds_left
from yarn_operator.agent.attempts.observation import Absence, Observation
from yarn_operator.agent.devices.ledger import Claim, Ending, Owner, Terms
from yarn_operator.agent.runtimes.base import Workload
from yarn_operator.api.allocation import AllocationStatus, DeviceAllocation, Eviction, Phase
from yarn_operator.api.queue import DEFAULT_QUEUE

RETRY_SECONDS = 2
PROGRESS_SECONDS = 1
QUIET_SECONDS = 1  # a device that is just changing hands is not worth a word
WAITING_FOR_DEVICES = "WaitingForDevices"
DELETED = Ending(phase=Phase.FAILED, reason="Deleted", message="its allocation was deleted")
MOVED = Ending(phase=Phase.PENDING, reason="Requeued", message="its allocation was taken back while its agent was away")
STARTED_BY_HAND = "its container was started again by hand, but its devices are no longer its own"


def next_action(seen: Observation, now: datetime) -> Step:
    allocation, claim = seen.allocation, seen.claim
    if seen.workloads is None:
        return _without_runtime(seen, now)
    if allocation is None:
        return _unbound(seen, seen.workloads, now)
    status = allocation.status
    earlier = [each for each in seen.workloads if each.owner and each.owner.attempt < status.attempt]
    workload = next((each for each in seen.workloads if each not in earlier), None)
    if earlier:
        return _remove(seen, earlier[0], MOVED, now, keep_log=True)
    attempt_here = max((each.owner.attempt for each in (workload, claim) if each and each.owner), default=0)
    if not status.phase.active:
        if workload and workload.live and claim:  # the operator failed it while this node was Lost
            return _remove(replace(seen, allocation=None), workload, MOVED, now, keep_log=False)
        if workload and workload.live and workload.devices:
            return Step(State.STOPPING, Signal(workload, SIGKILL, STARTED_BY_HAND))
        return Step(State.RELEASING, Release()) if claim else Step(State.DONE, Wait())
    if attempt_here > status.attempt:
        return Step(State.STARTING, WriteStatus(statuses.adopted(status, attempt_here)))
    if seen.restored and not (workload or claim):
        return Step(State.RELEASING, WriteStatus(statuses.not_here(status)))
    if claim and claim.owner.attempt < status.attempt:
        return _blocked(seen, allocation, State.CLAIMING, now) or Step(State.RELEASING, Release())
    if workload and workload.never_started:
        # A launch failed or was cut short. Since then we may have picked other devices, or a reboot renumbered them.
        return Step(State.STARTING, Destroy(workload))
    if workload or status.phase is not Phase.SCHEDULED:
        owner, terms, spec = Owner.of(allocation, seen.cluster), Terms.of(allocation), allocation.spec
        if claim is None or (claim.owner, claim.terms) != (owner, terms):
            held = status.devices or (workload.devices if workload else [])
            return Step(State.RUNNING, Adopt(owner, held, spec.runtime, spec.is_hold, terms))
    if ending := find_ending(seen, allocation, workload, now):
        return _end(seen, allocation, workload, ending, now)
    if status.waits_for_lost_node:
        return Step(State.RUNNING, WriteStatus(statuses.back_again(status)))
    if status.phase is Phase.SCHEDULED:
        return _launch(seen, allocation, workload, now)
    if allocation.spec.is_hold and not seen.progress.published:
        # The agent has restarted, so perhaps the node has too, with another driver and an empty /run.
        return Step(State.RUNNING, PublishHold(status))
    return Step(State.RUNNING, Wait(seconds_left(allocation, workload, now)))


def _saying(state: State, current: AllocationStatus, wanted: AllocationStatus, then: Wait) -> Step:
    is_news = not current.says(wanted.reason or "", wanted.message or "")
    return Step(state, WriteStatus(wanted) if is_news else then)


def _blocked(seen: Observation, allocation: DeviceAllocation, state: State, now: datetime) -> Step | None:
    """An attempt that cannot begin says why, and in time goes elsewhere. None if it is time to try again."""
    status, obstacle, retry_time = allocation.status, seen.progress.obstacle, seen.progress.retry_time
    if obstacle is None or status.phase is not Phase.SCHEDULED:
        return None
    unclaimed = replace(seen, claim=None, fault=None)  # any claim is an earlier attempt's
    if ending := find_ending(unclaimed, allocation, None, now):
        return Step(State.RELEASING, WriteStatus(statuses.ended(seen, allocation, None, ending, now)))
    is_brief = obstacle.reason == WAITING_FOR_DEVICES and (now - obstacle.since).total_seconds() < QUIET_SECONDS
    if not is_brief and not status.says(obstacle.reason, obstacle.message):
        return Step(state, WriteStatus(statuses.delayed(status, obstacle.reason, obstacle.message)))
    return Step(state, Wait((retry_time - now).total_seconds())) if retry_time and now < retry_time else None


def _without_runtime(seen: Observation, now: datetime) -> Step:
    """While the runtime is away, only an attempt with no claim is known not to run."""
    if seen.allocation and seen.claim is None and (step := _blocked(seen, seen.allocation, State.PULLING, now)):
        return step
    return Step(State.RUNNING if seen.claim else State.PULLING, Wait(RETRY_SECONDS))


def _launch(seen: Observation, allocation: DeviceAllocation, workload: Workload | None, now: datetime) -> Step:
    progress, status, spec = seen.progress, allocation.status, allocation.spec
    if workload or (progress.started and spec.container is None):
        running = statuses.started(seen, allocation, workload, now)
        return Step(State.STARTING, PublishHold(running) if spec.is_hold else WriteStatus(running))
    if progress.pulling is not None:
        if not progress.pulling:
            return Step(State.PULLING, Wait(PROGRESS_SECONDS))
        pulling = statuses.delayed(status, "Pulling", progress.pulling)
        return _saying(State.PULLING, status, pulling, Wait(PROGRESS_SECONDS))
    state = State.CLAIMING if progress.has_image else State.PULLING
    if step := _blocked(seen, allocation, state, now):
        return step
    if not progress.has_image:
        return Step(State.PULLING, Pull())
    if status.awaiting_gang:
        return Step(State.AWAITING_GANG, Wait() if status.image_ready else WriteStatus(statuses.ready(status)))
    if not progress.claimed:
        return Step(State.CLAIMING, ClaimDevices())
    if spec.container and not status.starting:  # should this node now go silent, the operator knows that it may run
        return Step(State.STARTING, WriteStatus(statuses.starting(status)))
    return Step(State.STARTING, Start())


def _stop(seen: Observation, claim: Claim, workload: Workload, ending: Ending, now: datetime) -> Step:
    """The ending and the kill time are in the ledger first, or after a crash the job's exit would look like its own."""
    limits = [claim.terms.grace_seconds if claim.terms else workload.grace_seconds]
    if seen.progress.grace_cap is not None:
        limits.append(seen.progress.grace_cap)
    elif claim.kill_time is None:
        return Step(State.STOPPING, ReadGraceCap(claim.terms.queue if claim.terms else DEFAULT_QUEUE, workload))
    if seen.allocation and seen.allocation.status.attempt == claim.owner.attempt:
        limits.append(seen.allocation.grace_seconds(now))
    kill_time = now + timedelta(seconds=min(limits))
    if claim.kill_time and claim.kill_time <= kill_time + timedelta(seconds=1):  # it can only be brought forward
        kill_time = claim.kill_time
    if (claim.ending, claim.kill_time) != (ending, kill_time):
        return Step(State.STOPPING, RecordEnding(ending, kill_time))
    if now >= kill_time:
        return Step(State.STOPPING, Signal(workload, SIGKILL))
    if workload.id not in seen.progress.signalled:
        return Step(State.STOPPING, Signal(workload, SIGTERM))
    wait = Wait((kill_time - now).total_seconds())
    if seen.allocation is None or seen.allocation.status.attempt != claim.owner.attempt:
        return Step(State.STOPPING, wait)
    status = seen.allocation.status
    if status.phase is Phase.SCHEDULED:
        status = statuses.started(seen, seen.allocation, workload, now)
    return _saying(State.STOPPING, seen.allocation.status, statuses.stopping(status, ending, kill_time), wait)


def _end(
    seen: Observation, allocation: DeviceAllocation, workload: Workload | None, ending: Ending, now: datetime
) -> Step:
    claim, status = seen.claim, allocation.status
    if workload and not seen.controls_workloads:
        # The operator evicts a Pod, or takes the eviction back if a budget protects it.
        eviction = Eviction(reason=ending.reason, message=ending.message)
        return Step(State.STOPPING, Wait() if status.eviction else WriteStatus(status.but(eviction=eviction)))
    if claim and workload and workload.live:
        return _stop(seen, claim, workload, ending, now)
    if claim and claim.ending != ending:
        return Step(State.COLLECTING, RecordEnding(ending, claim.kill_time))
    if workload and ending.phase is Phase.PENDING and workload.id not in seen.progress.logs_saved:
        return Step(State.COLLECTING, SaveLog(workload))
    if claim and not claim.plugins_told and not seen.progress.told_plugins:
        return Step(State.RELEASING, TellPlugins())
    return Step(State.RELEASING, WriteStatus(statuses.ended(seen, allocation, workload, ending, now)))


def _remove(seen: Observation, workload: Workload, ending: Ending, now: datetime, keep_log: bool) -> Step:
    """For the workload of an earlier attempt, or of an allocation that is no longer bound here."""
    claim, owner = seen.claim, workload.owner
    assert owner
    if not seen.controls_workloads:
        return Step(State.STOPPING, Wait())
    if workload.live and claim is None:
        return Step(
            State.STOPPING, Adopt(owner.but(cluster=seen.cluster), workload.devices, workload.runtime, False, None)
        )
    if workload.live and claim and claim.owner.attempt != owner.attempt:
        return Step(State.STOPPING, Signal(workload, SIGKILL))  # its devices are no longer its own
    if workload.live and claim:
        return _stop(seen, claim, workload, ending if ending is DELETED else claim.ending or ending, now)
    if keep_log and not workload.never_started and workload.id not in seen.progress.logs_saved:
        return Step(State.COLLECTING, SaveLog(workload))
    return Step(State.RELEASING, Destroy(workload))


def _unbound(seen: Observation, workloads: list[Workload], now: datetime) -> Step:
    """Stops what is no longer bound here, but only on the word of the cluster that started it."""
    claim, absence = seen.claim, seen.absence
    if absence is Absence.CACHE_BEHIND:
        return Step(State.RUNNING, Wait(RETRY_SECONDS))
    if absence is Absence.OTHER_CLUSTER:
        is_in_use = any(each.live for each in workloads) or (claim and claim.is_hold)
        if is_in_use or (workloads and not claim):
            return Step(State.ORPHANED, Wait())
    elif workloads:
        is_moved = absence is Absence.MOVED
        return _remove(seen, workloads[0], MOVED if is_moved else DELETED, now, keep_log=is_moved)
    return Step(State.RELEASING, Release()) if claim else Step(State.DONE, Finish(absence is Absence.DELETED))
