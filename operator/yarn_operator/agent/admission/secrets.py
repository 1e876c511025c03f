"""Gets a job's Secrets from the operator, as an agent may read none. No message here may quote what is in one."""

import asyncio
import json
import secrets
from contextlib import suppress

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from yarn_operator.agent.admission.registries import logins_for
from yarn_operator.agent.errors import LaunchError
from yarn_operator.api.allocation import DeviceAllocation
from yarn_operator.api.base import Json, Namespace
from yarn_operator.api.container import EnvVar
from yarn_operator.api.job_secrets import LOGINS_KEY, JobSecrets, public_key_of
from yarn_operator.api.ticket import Action, Refusal, TicketSpec, TicketStatus, YarnTicket, secrets_not_allowed
from yarn_operator.kube.client import FORBIDDEN, Api, ApiError

ANSWER_SECONDS = 10
POLL_SECONDS = 0.05


def _launch_error(refusal: Refusal) -> LaunchError:
    return LaunchError(refusal.reason, refusal.message, transient=refusal.transient)


async def _create_ticket(api: Api, namespace: str, body: Json) -> None:
    try:
        await api.request("POST", YarnTicket.path(namespace), body)
        return
    except ApiError as error:
        if error.status != FORBIDDEN:
            raise
    # An API server that is starting forbids everything. Then this fails too, and the launch is tried again.
    await api.request("GET", Namespace.path(name=namespace))
    try:
        await api.request("POST", YarnTicket.path(namespace), body)
    except ApiError as error:
        if error.status != FORBIDDEN:
            raise
        if "cannot create resource" in str(error):  # RBAC's words, and not a quota's
            raise _launch_error(secrets_not_allowed(namespace)) from None
        raise LaunchError("SecretsDelayed", f"cannot ask for its Secrets: {error}", transient=True) from None


async def _answer_to(api: Api, path: str) -> TicketStatus:
    with suppress(TimeoutError):
        async with asyncio.timeout(ANSWER_SECONDS):
            while found := await api.find(path):
                if (status := YarnTicket.model_validate(found).status).answered:
                    return status
                await asyncio.sleep(POLL_SECONDS)
    raise LaunchError("SecretsDelayed", "the operator has not handed over its Secrets: is it running?", transient=True)


async def _fetch(api: Api, allocation: DeviceAllocation) -> JobSecrets:
    namespace, name, key = allocation.metadata.namespace, secrets.token_hex(32), X25519PrivateKey.generate()
    spec = TicketSpec(
        allocation=allocation.name,
        action=Action.SECRETS,
        node=allocation.status.node_name,
        public_key=public_key_of(key),
    )
    await _create_ticket(api, namespace, YarnTicket.manifest(name) | {"spec": spec.wire()})
    try:
        answer = await _answer_to(api, YarnTicket.path(namespace, name))
    finally:
        with suppress(ApiError):  # the operator deletes it within a minute
            await api.request("DELETE", YarnTicket.path(namespace, name))
    if answer.refusal:
        raise _launch_error(answer.refusal)
    return JobSecrets.decrypted(answer.secrets or "", key)


def _value(found: JobSecrets, namespace: str, name: str, key: str, optional: bool = False) -> bytes | None:
    content = found.values.get(name, {}).get(key)
    if content is not None or optional:
        return content
    exists = name in found.values
    problem = f"the Secret {name} has no key {key}" if exists else f"no Secret in {namespace} is named {name}"
    raise LaunchError("SecretNotFound", f"{problem}: create it first")


async def literal_env(api: Api, allocation: DeviceAllocation) -> list[EnvVar]:
    variables = allocation.spec.container.env if allocation.spec.container else []
    if not any(each.value_from for each in variables):
        return variables
    found, env = await _fetch(api, allocation), []
    for variable in variables:
        if variable.value_from is None:
            env.append(variable)
            continue
        ref = variable.value_from.secret_key_ref
        if (content := _value(found, allocation.metadata.namespace, ref.name, ref.key, ref.optional)) is not None:
            text = content.decode(errors="replace")
            if "\0" in text or text.encode() != content:  # Docker's own refusal would quote it
                raise LaunchError("BadSecret", f"{ref.key} in the Secret {ref.name} is not text, as a variable must be")
            env.append(variable.but(value=text, value_from=None))
    return env


async def registry_logins(api: Api, allocation: DeviceAllocation) -> list[dict[str, str]]:
    """Only those for the image's own registry."""
    container = allocation.spec.container
    if not (container and container.image_pull_secrets):
        return []
    found, logins = await _fetch(api, allocation), []
    for ref in container.image_pull_secrets:
        content = _value(found, allocation.metadata.namespace, ref.name, LOGINS_KEY)
        try:
            logins += logins_for(container.image, json.loads(content or "")["auths"])
        except (ValueError, KeyError, TypeError, AttributeError):
            advice = "make it with `kubectl create secret docker-registry`"
            raise LaunchError("BadSecret", f"the Secret {ref.name} holds no registry login: {advice}") from None
    return logins
