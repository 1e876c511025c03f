"""Reads Secrets for a launch. No message here may quote what is in one."""

import base64
import json

from yarn_operator.agent.admission.registries import logins_for
from yarn_operator.agent.errors import LaunchError
from yarn_operator.api.allocation import DeviceAllocation
from yarn_operator.api.base import Json, Namespace
from yarn_operator.api.container import EnvVar
from yarn_operator.api.rights import SECRETS_ROLE
from yarn_operator.kube.client import FORBIDDEN, Api, ApiError

LOGINS_KEY = ".dockerconfigjson"


async def _find(api: Api, namespace: str, name: str) -> Json | None:
    path = f"/api/v1/namespaces/{namespace}/secrets/{name}"
    try:
        return await api.find(path)
    except ApiError:
        # An API server that is starting forbids everything. Then this fails too, and the launch is tried again.
        await api.request("GET", Namespace.path(name=namespace))
    try:
        return await api.find(path)
    except ApiError as error:
        if error.status != FORBIDDEN:
            raise
        advice = f"bind the ClusterRole {SECRETS_ROLE} to them there, as `kubectl yarn add-user --secrets` does"
        raise LaunchError("SecretsNotAllowed", f"agents may not read Secrets in {namespace}: {advice}") from None


async def _read(api: Api, namespace: str, name: str, key: str, optional: bool = False) -> bytes | None:
    secret = await _find(api, namespace, name)
    if secret and key in secret.get("data", {}):
        return base64.b64decode(secret["data"][key])
    if optional:
        return None
    problem = f"the Secret {name} has no key {key}" if secret else f"no Secret in {namespace} is named {name}"
    raise LaunchError("SecretNotFound", f"{problem}: create it first")


async def literal_env(api: Api, allocation: DeviceAllocation) -> list[EnvVar]:
    namespace, container = allocation.metadata.namespace, allocation.spec.container
    assert container
    env = []
    for variable in container.env:
        if variable.value_from is None:
            env.append(variable)
            continue
        ref = variable.value_from.secret_key_ref
        if (content := await _read(api, namespace, ref.name, ref.key, ref.optional)) is not None:
            text = content.decode(errors="replace")
            if "\0" in text or text.encode() != content:  # Docker's own refusal would quote it
                raise LaunchError("BadSecret", f"{ref.key} in the Secret {ref.name} is not text, as a variable must be")
            env.append(variable.but(value=text, value_from=None))
    return env


async def registry_logins(api: Api, allocation: DeviceAllocation) -> list[dict[str, str]]:
    """Only those for the image's own registry."""
    namespace, container = allocation.metadata.namespace, allocation.spec.container
    assert container
    logins = []
    for ref in container.image_pull_secrets:
        content = await _read(api, namespace, ref.name, LOGINS_KEY)
        try:
            logins += logins_for(container.image, json.loads(content or "")["auths"])
        except (ValueError, KeyError, TypeError, AttributeError):
            advice = "make it with `kubectl create secret docker-registry`"
            raise LaunchError("BadSecret", f"the Secret {ref.name} holds no registry login: {advice}") from None
    return logins
