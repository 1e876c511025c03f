"""Plain JSON to and from the API server, with the official client's credentials and connections."""

import base64
import json
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any
from urllib.request import getproxies

import aiohttp
import yaml
from kubernetes.aio import config
from kubernetes.aio.client import ApiClient, Configuration
from pydantic_core import from_json

from yarn_operator.api.base import Json
from yarn_operator.support.errors import UserError
from yarn_operator.support.state_folder import write_private

REQUEST_SECONDS = 30
PAGE_SIZE = 1000
TOKEN_SECONDS = 20 * 365 * 86400
UNREACHABLE = 0
UNAUTHORIZED = 401
FORBIDDEN = 403
NOT_FOUND = 404
CONFLICT = 409
APPLY_PATCH = "application/apply-patch+yaml; charset=utf-8"  # without the charset, the client would encode it again
MERGE_PATCH = "application/merge-patch+json"


class ApiError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_refusal(self) -> bool:
        """It was heard, and certainly not written."""
        return self.status in (400, FORBIDDEN, 413, 422) or self.is_too_large

    @property
    def is_too_large(self) -> bool:
        return self.status >= 413 and any(each in str(self) for each in ("request is too large", "larger than max"))


class Api:
    def __init__(self, client: ApiClient) -> None:
        self._client = client
        self.configuration: Configuration = client.configuration

    async def request(
        self,
        method: str,
        path: str,
        body: Any = None,
        *,
        query: Mapping[str, str] | None = None,
        content_type: str = "application/json",
    ) -> Json:
        _, url, headers, _, _ = await self._client.param_serialize(
            method,
            path,
            query_params=list((query or {}).items()),
            header_params={"Accept": "application/json", "Content-Type": content_type},
            auth_settings=["BearerToken"],
        )
        try:
            response = await self._client.call_api(method, url, headers, body, _request_timeout=REQUEST_SECONDS)
            content = await response.read()
        except (aiohttp.ClientError, OSError) as error:
            cause = str(error) or "no answer in time"
            raise ApiError(UNREACHABLE, f"cannot reach the API server at {self.configuration.host}: {cause}") from None
        is_json = response.headers.get("Content-Type", "").startswith("application/json")
        answer: Json = from_json(content) if is_json else {}
        if response.status >= 300:
            raise ApiError(response.status, f"{method} {path}: {answer.get('message', response.reason)}")
        return answer

    async def pages(self, path: str, field_selector: str) -> AsyncIterator[Json]:
        """One consistent LIST, in parts, as its JSON is many times the size of what we keep of it."""
        query = {"fieldSelector": field_selector, "limit": str(PAGE_SIZE)}
        while True:
            yield (page := await self.request("GET", path, query=query))
            if not page["metadata"].get("continue"):
                return
            query["continue"] = page["metadata"]["continue"]

    async def find(self, path: str, uid: str | None = None) -> Json | None:
        """Given a UID, a later object of the same name is not found."""
        try:
            found = await self.request("GET", path)
        except ApiError as error:
            if error.status == NOT_FOUND:
                return None
            raise
        return found if uid is None or found["metadata"]["uid"] == uid else None

    async def lasting_token(self, namespace: str, account: str) -> str:
        """It ends when its ServiceAccount is deleted."""
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        answer = await self.request("POST", path, {"spec": {"expirationSeconds": TOKEN_SECONDS}})
        return str(answer["status"]["token"])

    async def apply(self, path: str, body: Json, manager: str) -> Json:
        """Server-side apply: the manager's fields become exactly these, and others' stay."""
        query = {"fieldManager": manager, "force": "true"}
        # The server reads this as YAML, which refuses JSON's way of writing an emoji, and some raw characters.
        text = json.dumps(body, ensure_ascii=False).replace("\x7f", "\\x7f").encode("ascii", "backslashreplace")
        return await self.request("PATCH", path, text, query=query, content_type=APPLY_PATCH)


def write_kubeconfig(file: Path, server: str, authority: bytes, user: str, credentials: Json) -> None:
    cluster = {"server": server, "certificate-authority-data": base64.b64encode(authority).decode()}
    content = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "yarn", "cluster": cluster}],
        "users": [{"name": user, "user": credentials}],
        "contexts": [{"name": "yarn", "context": {"cluster": "yarn", "user": user}}],
        "current-context": "yarn",
    }
    write_private(file, yaml.safe_dump(content).encode())


@asynccontextmanager
async def connect(kubeconfig: Path | None = None) -> AsyncIterator[Api]:
    # Where it trusts the environment, aiohttp goes to a thread twice for each request, to look for proxies.
    configuration = Configuration(client_session_kwargs={"trust_env": bool(getproxies())})
    named = str(kubeconfig or os.environ.get("KUBECONFIG", ""))
    files = named or "~/.kube/config"
    try:
        if not named and "KUBERNETES_SERVICE_HOST" in os.environ:
            config.load_incluster_config(configuration)
        elif any(Path(each).expanduser().exists() for each in files.split(os.pathsep)):
            await config.load_kube_config(files, client_configuration=configuration)
        else:
            raise FileNotFoundError("no such file")
    except (config.ConfigException, yaml.YAMLError, OSError, TypeError) as error:
        raise UserError(
            f"no cluster in {files} ({error}): set KUBECONFIG, or start one with `yarn-operator up`"
        ) from None
    async with ApiClient(configuration) as client:
        yield Api(client)
