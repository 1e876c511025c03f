"""Where a Pod's allocation may go, and what becomes of it."""

import pytest

from tests.pods import GPU_CLASS, claim_spec, container
from tests.unit.builders import GPU, NOW, allocation, node, plan
from yarn_operator.api.allocation import DeviceAllocation, DeviceRef, Eviction, Phase
from yarn_operator.api.pods import DeviceClass, Node, Pod, PodDisruptionBudget, ResourceClaim
from yarn_operator.api.queue import YarnQueue
from yarn_operator.controller.pod_fit import requests_of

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
    found = requests_of(pod(containers=[container(cpu=2, memory="3Mi")], **spec))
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
