"""Gathers each application's members: from its allocations, and from the nodes for those whose allocation has gone."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import TypeVar

from yarn_operator.api.allocation import DeviceAllocation, Phase
from yarn_operator.api.application import INDEX_LABEL, YarnApplication
from yarn_operator.api.cluster import Identity
from yarn_operator.api.ended_attempt import EndedAttempt
from yarn_operator.api.members import MemberName, open_indexes, uncounted
from yarn_operator.controller.lost_nodes import LostNodes
from yarn_operator.controller.picture import Picture
from yarn_operator.controller.restore import Restore, copy_running
from yarn_operator.controller.sweeps import FormerMember, Members, Sweep

T = TypeVar("T")


def _by_application(found: Iterable[tuple[str, str, T]]) -> dict[tuple[str, str], list[tuple[MemberName, T]]]:
    """Groups things by their namespace, and by the application that their name would belong to."""
    groups = defaultdict(list)
    for namespace, name, each in found:
        if member := MemberName.parse(name):
            groups[namespace, member.application].append((member, each))
    return groups


def sweeps_of(picture: Picture, restore: Restore, lost: LostNodes) -> dict[str, Sweep]:
    """By the application's UID."""
    if not any(each.spec.template for each in picture.applications):
        return {}
    uids, nodes, sweeps = {each.uid for each in picture.allocations}, picture.nodes, {}
    present = defaultdict(list)
    for allocation in picture.allocations:
        for owner in allocation.metadata.owner_references:
            if allocation.spec.application == owner.name:
                present[allocation.metadata.namespace, owner.uid].append(allocation)
    all_ended = chain(picture.deleted_members, *(node.status.ended_attempts for node in nodes))
    ended = _by_application((each.namespace, each.name, each) for each in all_ended if each.uid not in uids)
    stopping = _by_application(
        (it.namespace, it.name, (node.name, it)) for node in nodes for it in node.status.workloads if it.uid not in uids
    )
    unknown = _by_application(
        (it.name.partition("/")[0], it.name.partition("/")[2], (node.name, it))
        for node in nodes
        for it in node.status.unknown_work
        if it.uid not in uids
    )

    for application in picture.applications:
        if not (template := application.spec.template):
            continue
        namespace, queue = application.metadata.namespace, application.status.queue or application.spec.queue
        key, indexes = (namespace, application.name), open_indexes(application)
        members = Members(present[namespace, application.uid])
        members.restoring = restore.wait_for_nodes(application, template.spec, queue) if indexes else None
        members.are_behind = application.spec.min_members > 1 and any(map(restore.is_behind, members.present))
        for each in uncounted(application, (each for _, each in ended.get(key, ())), picture.identity):
            if name := MemberName.parse(each.name):
                members.former.append(FormerMember(name, each.phase, each.overall_attempt))
        for name, (node, workload) in stopping.get(key, ()):
            if name.number in indexes and not lost.may_run_again(node, template.spec, workload.queue):
                members.copies[name.number] = lost.wait_for_deleted(str(name), node, "the template")
        for name, (node, work) in unknown.get(key, ()):
            if name.number in indexes and not lost.may_run_again(node, template.spec, work.queue):
                members.copies[name.number] = copy_running(work.name, node)
                if picture.identity.is_newer_than(application):  # else it is an earlier application's, of this name
                    members.former.append(FormerMember(name, Phase.RUNNING, name.retry + work.attempt))
        sweeps[application.uid] = Sweep(application, members)
    return sweeps


class DeletedMembers:
    """A member can be deleted before its application has counted it, and before its node has listed its end."""

    def __init__(self) -> None:
        self._by_application: dict[str | None, list[EndedAttempt]] = defaultdict(list)

    def add(self, deleted: DeviceAllocation) -> None:
        status = deleted.status
        if INDEX_LABEL in deleted.metadata.labels and status.phase is not Phase.PENDING and not status.awaiting_gang:
            ended = EndedAttempt.of(deleted, status)
            self._by_application[ended.application].append(ended)

    def uncounted(self, applications: Iterable[YarnApplication], identity: Identity) -> Iterator[EndedAttempt]:
        """It forgets the others."""
        known, self._by_application = self._by_application, defaultdict(list)
        for application in applications:
            if application.uid in known and (left := uncounted(application, known[application.uid], identity)):
                self._by_application[application.uid] = left
        return chain.from_iterable(self._by_application.values())
