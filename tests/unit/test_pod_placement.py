"""Where a Pod's allocation may go, and what becomes of it."""

from datetime import timedelta

import pytest

from tests.pods import GPU_CLASS, claim_spec, container
from tests.unit.builders import GPU, NOW, allocation, node, plan
from yarn_operator.api.allocation import DeviceAllocation, DeviceRef, Eviction, Phase
from yarn_operator.api.pods import DeviceClass, Node, Pod, PodDisruptionBudget, ResourceClaim
from yarn_operator.api.queue import YarnQueue
from yarn_operator.controller.pod_claims import claim_allocations
from yarn_operator.controller.pod_fit import protected_among

CLASSES = [DeviceClass(metadata={"name": GPU_CLASS, "annotations": {"yarn-operator.dev/resource": GPU}})]
TAINT = {"key": "gpu", "value": "yes", "effect": "NoSchedule"}


def pod(name="p", phase="Pending", **spec):
    spec = {"containers": [container()], "resourceClaims": [{"name": "it", "resourceClaimName": name}], **spec}
    metadata = {"name": name, "namespace": "ns", "uid": name, "labels": {"name": name}, "creationTimestamp": NOW}
    return Pod(metadata=metadata, spec=spec, status={"phase": phase})


def claim(name="p", spec=None):
    return ResourceClaim(metadata={"name": name, "namespace": "ns", "uid": f"claim-{name}"}, spec=spec or claim_spec())


def kube_node(**spec):
    return Node(
        metadata={"name": "n", "labels": {"cores": "8"}}, spec=spec, status={"allocatable": {"cpu": 4, "pods": 9}}
    )


def view(pods, claims=None, kube=None, **more):
    claims = claims or [claim(each.name) for each in pods]
    return {
        "sees_pods": True,
        "pods": pods,
        "claims": claims,
        "classes": CLASSES,
        "kube_nodes": [kube or kube_node()],
        **more,
    }


def made_for(picture):
    bodies = [body for kind, body in plan([], [], **picture).created if kind is DeviceAllocation]
    return [
        DeviceAllocation.model_validate(it | {"metadata": it["metadata"] | {"uid": it["metadata"]["name"]}})
        for it in bodies
    ]


def outcome(picture):
    made = plan(made_for(picture), [node("n", 2, runtimes=["pod"])], **picture)
    return [status.node_name or status.message for _, status in made.moves + made.explanations]


def affinity(operator, *values):
    terms = [{"matchExpressions": [{"key": "cores", "operator": operator, "values": list(values)}]}]
    return {
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}
    }


@pytest.mark.parametrize(
    ("spec", "node_spec", "obstacle"),
    [
        ({"nodeSelector": {"cores": "8"}}, {}, None),
        ({"nodeSelector": {"cores": "9"}}, {}, "nodeSelector"),
        (affinity("Gt", "7"), {}, None),
        (affinity("NotIn", "8"), {}, "node affinity"),
        (affinity("DoesNotExist"), {}, "node affinity"),
        ({}, {"taints": [TAINT]}, "the taint gpu"),
        ({}, {"taints": [TAINT | {"effect": "PreferNoSchedule"}]}, None),
        ({"tolerations": [{"operator": "Exists"}]}, {"taints": [TAINT]}, None),
        ({"tolerations": [{"key": "gpu", "value": "no"}]}, {"taints": [TAINT]}, "the taint gpu"),
        ({}, {"unschedulable": True}, "the taint node.kubernetes.io/unschedulable"),
        ({"nodeName": "other"}, {}, "nodeName"),
        ({"containers": [container(cpu=5)]}, {}, "too little cpu"),
    ],
)
def test_it_goes_only_where_the_pod_can(spec, node_spec, obstacle):
    (found,) = outcome(view([pod(**spec)], kube=kube_node(**node_spec)))
    assert obstacle in found if obstacle else found == "n"


def test_other_pods_requests_count_and_so_do_ours_before_they_are_bound():
    neighbour = pod("other", nodeName="n", resourceClaims=[], containers=[container(cpu=1)])
    first, second = outcome(view([neighbour, *(pod(name, containers=[container(cpu=2)]) for name in "ab")]))
    assert (first, second) == ("n", "0/1 nodes fit: 1 has too little cpu left by other Pods")


def test_requests_add_up_as_in_kubernetes():
    sidecar = container(cpu=1) | {"restartPolicy": "Always"}
    spec = {"initContainers": [sidecar, container(cpu=4, memory="1Mi")], "overhead": {"cpu": "250m"}}
    found = pod(containers=[container(cpu=2, memory="3Mi")], **spec).requests
    assert found == {"cpu": 5250, "memory": 3 * 2**20, "pods": 1}


@pytest.mark.parametrize(
    ("spec", "feature"),
    [
        (claim_spec(allocationMode="All"), "allocationMode: All"),
        (claim_spec(adminAccess=True), "adminAccess"),
        ({"devices": claim_spec()["devices"] | {"constraints": [{"matchAttribute": "a/b"}]}}, "constraints"),
        (
            {"devices": {"requests": [{"name": "it", "firstAvailable": [{"deviceClassName": GPU_CLASS}]}]}},
            "firstAvailable",
        ),
    ],
)
def test_an_unsupported_feature_is_named(spec, feature):
    assert outcome(view([pod()], [claim(spec=spec)])) == [f"the ResourceClaim p uses {feature}, which is not supported"]


def test_another_drivers_claim_is_left_alone():
    assert made_for(view([pod()], [claim(spec=claim_spec(device_class="theirs"))])) == []


def running(picture):
    def held(index):
        return {
            "node_name": "n",
            "queue": "default",
            "devices": [DeviceRef(resource=GPU, id=f"n-{index}")],
            "start_time": NOW,
        }

    return [
        it.but(status=it.status.moved(Phase.ALLOCATED, "Allocated", "", **held(i)))
        for i, it in enumerate(made_for(picture))
    ]


@pytest.mark.parametrize("protected", ["a", "b"])
def test_a_pod_that_a_budget_protects_is_passed_over_or_let_off(protected):
    budget = PodDisruptionBudget(
        metadata={"name": "b", "namespace": "ns"}, spec={"selector": {"matchLabels": {"name": protected}}}
    )
    picture = view([pod(name, "Running", nodeName="n") for name in "ab"], budgets=[budget])
    picture["queues"] = [YarnQueue(metadata={"name": "owner"}, spec={"capacity": [{"guaranteed": {GPU: 1}}]})]
    nodes, pods = [node("n", 2, runtimes=["pod", "docker"])], running(picture)
    ((victim, _, _),) = plan([*pods, allocation("owed", queue="owner")], nodes, **picture).preemptions
    assert victim.spec.pod.name != protected

    evicted = [each.but(status=each.status.but(eviction=Eviction(reason="Preempted", preemptor="x"))) for each in pods]
    made = plan(evicted, nodes, **picture)
    assert [(each.spec.pod.name, status.eviction) for each, status in made.moves] == [(protected, None)]
    assert [each.name for each, *_ in made.evictions] == [victim.spec.pod.name]


def test_an_allocation_with_no_live_pod_is_deleted_and_never_bound():
    made = plan(orphans := made_for(view([pod()])), [node("n", 2, runtimes=["pod"])], **view([pod(phase="Succeeded")]))
    assert (made.expired, made.moves) == (orphans, [])


BOTH = [node("n", 2, runtimes=["pod", "docker"])]
OWNER = [YarnQueue(metadata={"name": "owner"}, spec={"capacity": [{"guaranteed": {GPU: 2}}]})]


def budget(allowed, **labels):
    metadata, spec = {"name": "b", "namespace": "ns"}, {"selector": {"matchLabels": labels}}
    return PodDisruptionBudget(metadata=metadata, spec=spec, status={"disruptionsAllowed": allowed})


def evicting(held, **eviction):
    return held.but(status=held.status.but(eviction=Eviction(**eviction)))


def filled(held):
    (given,) = claim_allocations(held).values()
    return ResourceClaim.model_validate(claim(held.spec.pod.name).wire() | {"status": {"allocation": given}})


@pytest.mark.parametrize("amount", ["1e999999", "1e99999999999999999999"])
def test_an_absurd_request_stops_nobody(amount):
    absurd = pod("x", nodeName="elsewhere", resourceClaims=[], containers=[container(cpu=amount, memory=amount)])
    assert outcome(view([absurd, pod()])) == ["n"]


def test_a_pod_that_was_not_bound_leaves_the_node_to_others_for_a_while():
    (held,) = running(picture := view([pod()]))
    waiting = held.but(status=held.status.requeued("PodNotBound", ""))
    since = waiting.status.conditions[0].last_transition_time
    phases = []
    for seconds in (119, 120):
        made = plan([waiting], BOTH, now=since + timedelta(seconds=seconds), **picture)
        phases += [status.phase for _, status in made.moves + made.explanations]
    assert phases == [Phase.PENDING, Phase.SCHEDULED]


def test_a_failed_allocation_is_made_anew():
    (held,) = running(picture := view([pod()]))
    failed = held.but(status=held.status.moved(Phase.FAILED, "PluginFailed", "", completion_time=NOW))
    assert [plan([failed], BOTH, now=NOW + timedelta(seconds=it), **picture).expired for it in (0, 60)] == [
        [],
        [failed],
    ]


def test_nobody_waits_for_an_eviction_that_a_budget_refuses():
    picture = view([pod(name, "Running", nodeName="n") for name in "ab"], budgets=[budget(0, name="a")], queues=OWNER)
    stuck, other = running(picture)
    made = plan([evicting(stuck, reason="DeadlineExceeded"), other, allocation("owed", queue="owner")], BOTH, **picture)
    assert [victim for victim, *_ in made.preemptions] == [other]


def test_a_budget_for_one_is_not_spent_where_two_must_go():
    picture = view([pod(name, "Running", nodeName="n") for name in "ab"], budgets=[budget(1)], queues=OWNER)
    made = plan([*running(picture), allocation("owed", {GPU: 2}, queue="owner")], BOTH, **picture)
    assert (made.preemptions, made.moves) == ([], [])


def test_a_pod_that_is_already_leaving_has_its_grace_cut():
    (held,) = running(view([victim := pod(phase="Running", nodeName="n")]))
    held = evicting(held, reason="Preempted", preemptor="x", grace_period_seconds=300)
    for grace, expected in [(86400, [300]), (300, [])]:
        leaving = victim.but(metadata=victim.metadata.but(deletion_timestamp=NOW, deletion_grace_period_seconds=grace))
        assert [each[1] for each in plan([held], BOTH, **view([leaving])).evictions] == expected


def test_a_pod_is_evicted_only_where_no_allocation_on_its_node_holds_its_devices():
    (held,) = running(view([pod()]))
    sharing = pod("z", nodeName="n", resourceClaims=[{"name": "it", "resourceClaimName": "p"}])

    def evicted(*pods):
        made = plan([held], BOTH, **view(pods, [filled(held)]))
        assert [kind for kind, _ in made.created if kind is DeviceAllocation] == []
        return [each.name for each, *_ in made.evictions]

    assert evicted(pod(nodeName="n"), sharing) == []
    assert evicted(sharing) == ["z"]
    assert evicted(pod(nodeName="another")) == ["p"]


def test_a_pod_that_shares_a_claim_keeps_it_and_is_evicted_with_it_though_its_owner_is_not_bound():
    (held,) = running(view([pod()]))
    sharing = pod("z", nodeName="n", resourceClaims=[{"name": "it", "resourceClaimName": "p"}])
    picture = view([pod(), sharing], [filled(held)])
    assert plan([held], BOTH, now=NOW + timedelta(days=1), **picture).moves == []
    assert [each.name for each, *_ in plan([evicting(held, reason="Preempted")], BOTH, **picture).evictions] == ["z"]


def test_a_budget_for_one_is_offered_on_each_node_until_it_is_spent():
    a, b, c = (pod(name, "Running", nodeName=where) for name, where in zip("abc", "mmn", strict=True))
    assert protected_among([(a, False), (b, False), (c, False)], [budget(1)]) == {"b"}
    assert protected_among([(a, False), (b, False), (c, True)], [budget(1)]) == {"a", "b"}
