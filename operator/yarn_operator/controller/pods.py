"""Keeps Pods, their claims and their DeviceAllocations in step. The scheduler and the agent do the rest, as for any."""

from collections import Counter, defaultdict
from datetime import timedelta

from yarn_operator.api.allocation import POD_NOT_BOUND, DeviceAllocation, Eviction
from yarn_operator.api.base import Json, find_condition
from yarn_operator.api.pods import CLAIM_FINALIZER, RESOURCE_ANNOTATION, Pod, ResourceClaim
from yarn_operator.api.quantity import Amounts, to_amounts
from yarn_operator.controller import pod_claims
from yarn_operator.controller.picture import Picture, Plan
from yarn_operator.controller.pod_fit import protected_among, why_unfit
from yarn_operator.scheduling.decisions import Wait
from yarn_operator.scheduling.shapes import PodTerms

LEAVING = PodTerms(refusal=Wait("PodLeaving", "its Pod has ended or is being stopped"), protected=True)
STRAY_GRACE_SECONDS = 300
MAX_BACKOFF = 16  # times the wait for a bind
_FIXED = ("resources", "pod", "queue", "application", "partition")


def _same_devices(claim: ResourceClaim, wanted: Json | None) -> bool:
    def devices(results: list[Json]) -> list[tuple[str, str, str]]:
        return [(each["request"], each["pool"], each["device"]) for each in results]

    return wanted is not None and devices(claim.our_results) == devices(wanted["devices"]["results"])


class Pods:
    """Making one adds its steps to the plan, and works out what the scheduler needs to know."""

    def __init__(self, picture: Picture, plan: Plan) -> None:
        self.terms: dict[str, PodTerms] = {}
        self._picture, self._plan = picture, plan
        self._nodes = {each.name: each for each in picture.kube_nodes}
        self._claims = {(each.metadata.namespace, each.name): each for each in picture.claims}
        annotated = ((each.name, each.metadata.annotations.get(RESOURCE_ANNOTATION, "")) for each in picture.classes)
        self._classes = {name: resource.strip() for name, resource in annotated if resource.strip()}
        self._wanted: dict[str, Json] = {}  # by the claim's UID
        self._users: dict[str, list[Pod]] = defaultdict(list)
        self._others: dict[str, Counter[str]] = defaultdict(Counter)

        allocations = {(each.metadata.namespace, each.name): each for each in picture.allocations if each.spec.pod}
        live = sorted(
            (it for it in picture.pods if not it.finished), key=lambda it: (it.metadata.creation_timestamp, it.uid)
        )
        pairs = [
            (pod, allocations.pop((pod.metadata.namespace, pod_claims.allocation_name(pod)), None)) for pod in live
        ]
        bound = [(pod, allocation) for pod, allocation in pairs if allocation and allocation.status.phase.active]
        # By the claim's UID: the Pod for which it has room, and the devices once they are picked.
        self._owners = {request.claim_uid: pod for pod, allocation in bound for request, _ in allocation.dealt()}
        self._given = {
            uid: it for _, allocation in bound for uid, it in pod_claims.claim_allocations(allocation).items()
        }
        staying = [
            (pod, it.status.eviction is not None) for pod, it in reversed(bound) if not pod.metadata.deletion_timestamp
        ]
        refused = {pod.uid for pod in live if pod.uid in picture.unevictable and not pod.metadata.deletion_timestamp}
        self._protected = protected_among(staying, picture.budgets) | refused
        for pod in live:
            for claim in filter(None, self._claims_of(pod)):
                self._users[claim.uid].append(pod)
        for pod, allocation in pairs:
            if not (allocation and allocation.status.phase.active) and not pod.metadata.deletion_timestamp:
                self._others[pod.spec.node_name].update(pod.requests if pod.spec.node_name else {})
            if pod.spec.resource_claims or allocation:
                self._follow(pod, allocation)
        for orphan in allocations.values():
            self.terms[orphan.uid] = LEAVING
            if picture.sees_pods:
                plan.expired.append(orphan)
        for claim in picture.claims:
            self._write_claim(claim)

    def room_on(self, node: str) -> Amounts | None:
        if node not in self._nodes:
            return None
        return dict(Counter(to_amounts(self._nodes[node].status.allocatable)) - self._others[node])

    def _claims_of(self, pod: Pod) -> list[ResourceClaim | None]:
        return [self._claims.get((pod.metadata.namespace, name or "")) for name in pod.claim_names]

    def _follow(self, pod: Pod, allocation: DeviceAllocation | None) -> None:
        claims = [each for each in self._claims_of(pod) if each]
        node, filled = pod.spec.node_name, [each for each in claims if each.our_results]
        stray = node and any(
            it.our_results[0]["pool"] != node or not _same_devices(it, self._given.get(it.uid)) for it in filled
        )
        if stray:
            grace = min(pod.spec.termination_grace_period_seconds, STRAY_GRACE_SECONDS)
            self._evict(pod, grace, f"no allocation on {node} holds the devices of its claims any more")
        if allocation and allocation.status.phase.active:
            self._follow_bound(pod, allocation)
            return

        requests = [each for claim in claims for each in pod_claims.requests_in(claim, self._classes)]
        is_ready = len(claims) == len(pod.claim_names) and not (
            pod.spec.scheduling_gates or pod.metadata.deletion_timestamp
        )
        spec = pod_claims.spec_for(pod, requests) if requests and is_ready and not (node and filled) else None
        if allocation is None:
            if spec:
                self._plan.created.append((DeviceAllocation, pod_claims.manifest_for(pod, spec)))
        elif (
            spec is None
            or any(getattr(spec, name) != getattr(allocation.spec, name) for name in _FIXED)
            or self._is_due_again(allocation)
        ):
            self.terms[allocation.uid] = LEAVING
            self._plan.expired.append(allocation)
        else:
            self.terms[allocation.uid] = self._waiting_terms(pod, claims, allocation)
            self._tell(pod, allocation)

    def _is_due_again(self, allocation: DeviceAllocation) -> bool:
        """A Pod does not fail with its allocation, so that is made anew."""
        ended = allocation.status.completion_time
        return ended is not None and self._plan.has_passed(ended, self._picture.bind_seconds)

    def _resting_nodes(self, allocation: DeviceAllocation) -> list[str]:
        """A Pod that can never be bound must leave the devices to others for most of the time."""
        status, given_back = allocation.status, find_condition(allocation.status.conditions, "Scheduled")
        if not (status.tried_nodes and given_back and given_back.last_transition_time):
            return []
        pause = self._picture.bind_seconds * min(2 ** min(status.attempt - 1, MAX_BACKOFF), MAX_BACKOFF)
        return [] if self._plan.has_passed(given_back.last_transition_time, pause) else status.tried_nodes

    def _waiting_terms(self, pod: Pod, claims: list[ResourceClaim], allocation: DeviceAllocation) -> PodTerms:
        ours = [each for each in claims if pod_claims.requests_in(each, self._classes)]
        for claim in ours:
            if features := pod_claims.unsupported(claim, self._classes):
                message = f"the ResourceClaim {claim.name} uses {', '.join(features)}, which is not supported"
                return PodTerms(refusal=Wait("UnsupportedClaim", message))
            if (first := self._owners.get(claim.uid, self._users[claim.uid][0])) is not pod:
                message = f"it shares the ResourceClaim {claim.name}, whose devices are asked for by {first.name}"
                return PodTerms(refusal=Wait("SharedClaim", message))
        others = [
            it for each in claims if each not in ours and (it := (each.status.allocation or {}).get("nodeSelector"))
        ]
        unfit = {name: why for name, node in self._nodes.items() if (why := why_unfit(pod, node, others))}
        unfit = dict.fromkeys(self._resting_nodes(allocation), "had its turn, and the Pod was not bound there") | unfit
        # Where its nodeName has put it already, it is among the other Pods.
        return PodTerms({} if pod.spec.node_name else pod.requests, unfit)

    def _follow_bound(self, pod: Pod, allocation: DeviceAllocation) -> None:
        plan, status, eviction = self._plan, allocation.status, allocation.status.eviction
        leaving = pod.metadata.deletion_timestamp is not None
        given = pod_claims.claim_allocations(allocation)
        users = {
            each.uid: each for each in (pod, *(it for uid in given for it in self._users[uid])) if each.spec.node_name
        }
        protected = not self._protected.isdisjoint(users)
        self.terms[allocation.uid] = PodTerms(pod.requests, protected=protected)
        self._tell(pod, allocation)
        if eviction and eviction.preemptor and protected:
            plan.moves.append((allocation, status.but(eviction=None)))
        elif eviction and given:
            for user in users.values():
                self._evict(user, eviction.grace_period_seconds, eviction.message)
        elif not eviction and not leaving:
            self._wanted |= given
            if not users and (problem := self._why_not_bound(pod, allocation)):
                plan.moves.append((allocation, status.but(eviction=Eviction(reason=POD_NOT_BOUND, message=problem))))

    def _why_not_bound(self, pod: Pod, allocation: DeviceAllocation) -> str | None:
        name, since, seconds = (
            allocation.status.node_name or "",
            allocation.status.start_time,
            self._picture.bind_seconds,
        )
        if name in self._nodes and (problem := why_unfit(pod, self._nodes[name])):
            return f"{name} now has {problem}"
        if since and self._plan.has_passed(since + timedelta(seconds=1), seconds):  # the time is rounded down
            return f"kube-scheduler did not bind the Pod to {name} within {seconds} s; its own Events say why"
        return None

    def _tell(self, pod: Pod, allocation: DeviceAllocation) -> None:
        status = allocation.status
        if status.reason and not (pod.spec.node_name and status.phase.active):
            is_trouble = not status.phase.active
            self._plan.notices.append((pod, status.reason, f"queue {status.queue}: {status.message}", is_trouble))

    def _evict(self, pod: Pod, grace_seconds: int | None, message: str) -> None:
        meta = pod.metadata
        is_too_slow = grace_seconds is not None and meta.deletion_grace_period_seconds > max(1, grace_seconds)
        if (is_too_slow or not meta.deletion_timestamp) and pod.uid not in self._picture.unevictable:
            self._plan.evictions.append((pod, grace_seconds, message))

    def _write_claim(self, claim: ResourceClaim) -> None:
        wanted, patches = self._wanted.get(claim.uid), self._plan.claim_patches
        if claim.our_results:
            # Under a Pod that is bound, it is Kubernetes that clears it, once that Pod has ended.
            if not _same_devices(claim, wanted) and not any(pod.spec.node_name for pod in self._users[claim.uid]):
                patches.append((claim, {"status": {"allocation": None, "reservedFor": None}}))
        elif wanted and not claim.status.allocation and not claim.metadata.deletion_timestamp:
            if CLAIM_FINALIZER in claim.metadata.finalizers:
                patches.append((claim, {"status": {"allocation": wanted}}))
            else:  # without it, Kubernetes would neither keep the claim while it is in use, nor clear it afterwards
                patches.append((claim, {"metadata": {"finalizers": [*claim.metadata.finalizers, CLAIM_FINALIZER]}}))
