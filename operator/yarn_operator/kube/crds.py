"""Refuses to work with CRDs from an older release, as the API server would drop our newer fields without a word."""

import logging
from collections.abc import Iterable

from yarn_operator.api.base import VERSION, Json, Resource
from yarn_operator.api.crds import crd_name, missing_fields, schema_of
from yarn_operator.kube.client import FORBIDDEN, Api, ApiError
from yarn_operator.support.errors import UserError

log = logging.getLogger(__name__)

CRDS_PATH = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
MAX_NAMED = 3


async def check_crds(api: Api, kinds: Iterable[type[Resource]]) -> None:
    for kind in kinds:
        try:
            versions = (await api.request("GET", f"{CRDS_PATH}/{crd_name(kind)}"))["spec"]["versions"]
        except ApiError as error:
            if error.status != FORBIDDEN:
                raise
            log.warning("Cannot tell whether the CRDs are up to date: %s", error)
            return
        installed: Json = next((each["schema"]["openAPIV3Schema"] for each in versions if each["name"] == VERSION), {})
        if missing := list(missing_fields(schema_of(kind), installed)):
            raise UserError(
                f"the CRD {crd_name(kind)} is stale: it lacks {', '.join(missing[:MAX_NAMED])}. From this release, run "
                "`helm upgrade` or `kubectl apply -f crds/`; or upgrade `yarn-operator up` first"
            )
