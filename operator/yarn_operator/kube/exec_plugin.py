"""Runs a kubeconfig's `exec` credential plugin.

The official client hides a plugin's failure, forgets when its certificates expire, and leaves their keys in /tmp.
"""

import asyncio
import json
import os
from asyncio.subprocess import DEVNULL, PIPE
from contextlib import suppress
from pathlib import Path

from pydantic import AwareDatetime, ValidationError

from yarn_operator.api.base import MAX_MESSAGE, Json, Model
from yarn_operator.support.errors import UserError

PLUGIN_SECONDS = 30


class ExecCredential(Model):
    token: str = ""
    client_certificate_data: str = ""
    client_key_data: str = ""
    expiration_timestamp: AwareDatetime | None = None


class _Output(Model):
    status: ExecCredential


async def run_plugin(plugin: Json, folder: Path, cluster: Json) -> ExecCredential:
    """`folder` is the kubeconfig's. A command with a slash in it is relative to that."""
    command = str(folder / plugin["command"]) if "/" in plugin["command"] else plugin["command"]
    spec = {"interactive": False} | ({"cluster": cluster} if plugin.get("provideClusterInfo") else {})
    request = {"apiVersion": plugin["apiVersion"], "kind": "ExecCredential", "spec": spec}
    env = os.environ | {each["name"]: each["value"] for each in plugin.get("env") or ()}
    env["KUBERNETES_EXEC_INFO"] = json.dumps(request)
    subject = f"the kubeconfig's exec plugin {command}"
    try:
        process = await asyncio.create_subprocess_exec(
            command, *plugin.get("args") or (), env=env, stdin=DEVNULL, stdout=PIPE, stderr=PIPE
        )
    except OSError as error:
        raise UserError(f"{subject} cannot start: {error.strerror}. {plugin.get('installHint', '')}".strip()) from None
    try:
        output, complaint = await asyncio.wait_for(process.communicate(), PLUGIN_SECONDS)
    except TimeoutError:
        raise UserError(f"{subject} gave no answer in {PLUGIN_SECONDS} s") from None
    finally:
        with suppress(ProcessLookupError):
            process.kill()
    if process.returncode:
        said = complaint.decode(errors="replace").strip()[-MAX_MESSAGE:]
        raise UserError(f"{subject} exited with {process.returncode}: {said}")
    with suppress(ValidationError):  # its text would show the output, which is secret
        found = _Output.model_validate_json(output).status
        if found.token or (found.client_certificate_data and found.client_key_data):
            return found
    raise UserError(f"{subject} printed no ExecCredential with a token, or with a certificate and its key")
