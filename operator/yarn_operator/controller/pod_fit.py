"""The checks of kube-scheduler that we make first, so that a Pod's devices are on a node that it can use."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from yarn_operator.api.base import Json
from yarn_operator.api.pods import Node, Pod, PodDisruptionBudget

_CORDON = {"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}


def _holds(expression: Json, facts: Mapping[str, str]) -> bool:
    value, operator, values = facts.get(expression["key"]), expression["operator"], expression.get("values", [])
    if operator in ("Gt", "Lt"):
        with suppress(ValueError):
            difference = int(value or "") - int(values[0])
            return difference > 0 if operator == "Gt" else difference < 0
        return False
    found = value in values if operator in ("In", "NotIn") else value is not None
    return found == (operator in ("In", "Exists"))


def _selects(selector: Json, node: Node) -> bool:
    facts = {"matchExpressions": node.metadata.labels, "matchFields": {"metadata.name": node.name}}
    for term in selector.get("nodeSelectorTerms", ()):
        checks = [_holds(each, known) for part, known in facts.items() for each in term.get(part, ())]
        if checks and all(checks):
            return True
    return False


def _tolerates(toleration: Json, taint: Json) -> bool:
    return (
        toleration.get("effect", taint["effect"]) == taint["effect"]
        and toleration.get("key", taint["key"]) == taint["key"]
        and (toleration.get("operator") == "Exists" or toleration.get("value", "") == taint.get("value", ""))
    )


def why_unfit(pod: Pod, node: Node, other_claims: Iterable[Json] = ()) -> str | None:
    """In words that follow "has". `other_claims` are the node selectors of claims that other drivers have allocated."""
    spec = pod.spec
    if spec.node_name:
        return None if spec.node_name == node.name else "another name than the Pod's nodeName"
    if not spec.node_selector.items() <= node.metadata.labels.items():
        return "other labels than the Pod's nodeSelector"
    required = spec.affinity.get("nodeAffinity", {}).get("requiredDuringSchedulingIgnoredDuringExecution")
    if required and not _selects(required, node):
        return "no match for the Pod's node affinity"
    if not all(_selects(each, node) for each in other_claims):
        return "no access to the Pod's other claims"
    for taint in (*node.spec.taints, *([_CORDON] if node.spec.unschedulable else [])):
        if taint["effect"] != "PreferNoSchedule" and not any(_tolerates(each, taint) for each in spec.tolerations):
            return f"the taint {taint['key']}, which the Pod does not tolerate"
    return None


def _covers(budget: PodDisruptionBudget, pod: Pod) -> bool:
    selector, labels = budget.spec.get("selector"), pod.metadata.labels
    return (
        budget.metadata.namespace == pod.metadata.namespace
        and selector is not None
        and selector.get("matchLabels", {}).items() <= labels.items()
        and all(_holds(expression, labels) for expression in selector.get("matchExpressions", ()))
    )


def protected_among(pods: Sequence[tuple[Pod, bool]], budgets: Iterable[PodDisruptionBudget]) -> set[str]:
    """The UIDs of those that cannot be evicted. Each Pod comes with whether it is about to be, the newest first.

    A request takes its victims from one node, so what is left of a budget is offered on each.
    """
    protected, covered = set[str](), set[str]()
    for budget in budgets:
        left, offered = budget.status.get("disruptionsAllowed", 0), Counter[str]()
        already_let_go = budget.status.get("disruptedPods", {})
        for pod, is_evicted in sorted(pods, key=lambda each: not each[1]):
            if pod.status.phase == "Running" and pod.name not in already_let_go and _covers(budget, pod):
                if offered[pod.spec.node_name] >= left or pod.uid in covered:  # the API refuses one under two budgets
                    protected.add(pod.uid)
                covered.add(pod.uid)
                left -= is_evicted
                offered[pod.spec.node_name] += not is_evicted
    return protected
