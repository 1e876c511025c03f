"""Keeps Pods, their claims and their DeviceAllocations in step. The scheduler and the agent do the rest, as for any."""

from collections import Counter, defaultdict
from datetime import timedelta

from yarn_operator.api.allocation import POD_NOT_BOUND, DeviceAllocation, Eviction, Phase
from yarn_operator.api.base import Json
from yarn_operator.api.pods import CLAIM_FINALIZER, RESOURCE_ANNOTATION, Pod, ResourceClaim
from yarn_operator.api.quantity import Amounts, to_amounts
from yarn_operator.controller import pod_claims
from yarn_operator.controller.picture import Picture, Plan
from yarn_operator.controller.pod_fit import is_protected, requests_of, why_unfit
from yarn_operator.scheduling.decisions import Wait
from yarn_operator.scheduling.jobs import PodTerms

LEAVING = PodTerms(refusal=Wait("PodLeaving", "its Pod has ended or is being stopped"), protected=True)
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
        live = (each for each in picture.pods if not each.finished)
        for pod in sorted(live, key=lambda each: (each.metadata.creation_timestamp, each.uid)):
            allocation = allocations.pop((pod.metadata.namespace, pod_claims.allocation_name(pod)), None)
            if not (allocation and allocation.status.phase.active) and not pod.metadata.deletion_timestamp:
                self._others[pod.spec.node_name].update(requests_of(pod) if pod.spec.node_name else {})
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

    def _follow(self, pod: Pod, allocation: DeviceAllocation | None) -> None:
        found = [self._claims.get((pod.metadata.namespace, name or "")) for name in pod.claim_names]
        claims = [each for each in found if each]
        for claim in claims:
            self._users[claim.uid].append(pod)
        status = allocation.status if allocation else None
        given = (
            pod_claims.claim_allocations(allocation)
            if allocation and allocation.status.phase is Phase.ALLOCATED
            else {}
        )
        stray = pod.spec.node_name and any(it.our_results and not _same_devices(it, given.get(it.uid)) for it in claims)
        if stray:
            self._evict(pod, None, "its devices are no longer allocated to it")
        if allocation and status and status.phase.active:
            self._follow_bound(pod, allocation, given)
            return

        requests = [each for claim in claims for each in pod_claims.requests_in(claim, self._classes)]
        is_ready = len(claims) == len(found) and not (pod.spec.scheduling_gates or pod.metadata.deletion_timestamp)
        spec = pod_claims.spec_for(pod, requests) if requests and is_ready and not stray else None
        if allocation is None:
            if spec:
                self._plan.created.append((DeviceAllocation, pod_claims.manifest_for(pod, spec)))
        elif spec is None or any(getattr(spec, name) != getattr(allocation.spec, name) for name in _FIXED):
            self.terms[allocation.uid] = LEAVING
            self._plan.expired.append(allocation)
        else:
            self.terms[allocation.uid] = self._waiting_terms(pod, claims)
            self._tell(pod, allocation)

    def _waiting_terms(self, pod: Pod, claims: list[ResourceClaim]) -> PodTerms:
        ours = [each for each in claims if pod_claims.requests_in(each, self._classes)]
        for claim in ours:
            features = pod_claims.unsupported(claim, self._classes)
            if (first := self._users[claim.uid][0]) is not pod:
                features.append(f"sharing between Pods ({first.name} has it)")
            if features:
                message = f"the ResourceClaim {claim.name} uses {', '.join(features)}, which is not supported"
                return PodTerms(refusal=Wait("UnsupportedClaim", message))
        others = [
            it for each in claims if each not in ours and (it := (each.status.allocation or {}).get("nodeSelector"))
        ]
        unfit = {name: why for name, node in self._nodes.items() if (why := why_unfit(pod, node, others))}
        # Where its nodeName has put it already, it is among the other Pods.
        return PodTerms({} if pod.spec.node_name else requests_of(pod), unfit)

    def _follow_bound(self, pod: Pod, allocation: DeviceAllocation, given: dict[str, Json]) -> None:
        plan, status, eviction = self._plan, allocation.status, allocation.status.eviction
        leaving = pod.metadata.deletion_timestamp is not None
        protected = not leaving and (pod.uid in self._picture.unevictable or is_protected(pod, self._picture.budgets))
        self.terms[allocation.uid] = PodTerms(requests_of(pod), protected=protected)
        self._tell(pod, allocation)
        if eviction and eviction.preemptor and protected:
            plan.moves.append((allocation, status.but(eviction=None)))
        elif eviction and pod.spec.node_name and given:
            self._evict(pod, eviction.grace_period_seconds, eviction.message)
        elif not eviction and not leaving:
            self._wanted |= given
            if not pod.spec.node_name and (problem := self._why_not_bound(pod, allocation)):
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
        if status.reason and not pod.spec.node_name:
            is_trouble = not status.phase.active
            self._plan.notices.append((pod, status.reason, f"queue {status.queue}: {status.message}", is_trouble))

    def _evict(self, pod: Pod, grace_seconds: int | None, message: str) -> None:
        if not pod.metadata.deletion_timestamp and pod.uid not in self._picture.unevictable:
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
