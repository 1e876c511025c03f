"""Finds the API server and our credential for it, in a kubeconfig or in the Pod, and renews the credential."""

import asyncio
import base64
import logging
import os
import ssl
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import lru_cache, partial
from math import inf
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import aiohttp
import yaml
from kubernetes.aio.config import ConfigException
from kubernetes.aio.config.kube_config import KubeConfigLoader, KubeConfigMerger

from yarn_operator.api.base import Json
from yarn_operator.kube.backoff import Backoff
from yarn_operator.kube.exec_plugin import run_plugin
from yarn_operator.kube.proxies import proxy_for
from yarn_operator.support.addresses import with_port
from yarn_operator.support.errors import UserError

log = logging.getLogger(__name__)

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
REREAD_SECONDS = 60
# The official client checks little, so a malformed kubeconfig can raise any of these.
_UNUSABLE = (
    ConfigException,
    yaml.YAMLError,
    aiohttp.ClientError,
    OSError,
    TypeError,
    ValueError,
    KeyError,
    AttributeError,
)


@dataclass(frozen=True)
class Configuration:
    """All that a request needs in order to reach the API server and be let in."""

    host: str  # the server's URL
    tls: ssl.SSLContext
    authorization: str | None = field(repr=False)
    proxy: str | None = field(repr=False)
    renew_at: float  # on the monotonic clock
    tls_server_name: str | None = None
    context: str | None = None


@lru_cache(maxsize=8)  # connections are pooled by context, so they last until a certificate changes
def tls_context(authority: bytes, certificate: bytes = b"", key: bytes = b"", verify: bool = True) -> ssl.SSLContext:
    context = ssl.create_default_context(cadata=authority.decode("ascii", "ignore") or None)
    # As in kubectl, an authority needs no key usage or key identifier, and need not be a root.
    context.verify_flags = context.verify_flags & ~ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
    if not verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if certificate:
        with NamedTemporaryFile(buffering=0) as file:  # Python cannot load these from memory
            file.write(certificate + b"\n" + key)
            context.load_cert_chain(file.name, password="")
    return context


def _content(section: Json, name: str, folder: Path) -> bytes:
    if data := section.get(f"{name}-data"):
        return base64.b64decode(data)
    return (folder / str(section[name])).read_bytes() if section.get(name) else b""


class _Kubeconfig(KubeConfigLoader):
    """The official client picks the context, and knows passwords and the older auth providers."""

    _cluster: Any
    _user: Any

    async def read(self, is_direct: bool) -> Configuration:
        cluster, user = self._cluster.value, self._user.value if self._user else {}
        folder = Path(self._user.path if self._user else "").absolute().parent
        authority = _content(cluster, "certificate-authority", Path(self._cluster.path).parent)
        certificate, key = _content(user, "client-certificate", folder), _content(user, "client-key", folder)
        token, lifetime = user.get("token"), float(REREAD_SECONDS)
        if user.get("tokenFile"):
            token = (folder / user["tokenFile"]).read_text()
        elif user.get("exec") and not token:
            found = await run_plugin(user["exec"], folder, _cluster_info(cluster, authority))
            token, lifetime = found.token, _seconds_until(found.expiration_timestamp)
            if found.client_certificate_data:
                certificate, key = found.client_certificate_data.encode(), found.client_key_data.encode()
        elif not token:
            await self._load_authentication()  # type: ignore[no-untyped-call]
            lifetime = inf if self.provider else lifetime
        server = cluster["server"].rstrip("/")
        return Configuration(
            host=server,
            tls=tls_context(authority, certificate, key, not cluster.get("insecure-skip-tls-verify")),
            authorization=f"Bearer {token.strip()}" if token else getattr(self, "token", None),
            proxy=None if is_direct else proxy_for(server, cluster.get("proxy-url")),
            renew_at=time.monotonic() + lifetime,
            tls_server_name=cluster.get("tls-server-name"),
            context=self.current_context["name"],
        )


def _cluster_info(cluster: Json, authority: bytes) -> Json:
    names = "server", "tls-server-name", "insecure-skip-tls-verify", "proxy-url"
    info = {name: cluster[name] for name in names if name in cluster}
    for each in cluster.get("extensions") or ():
        if each["name"] == "client.authentication.k8s.io/exec":
            info["config"] = each["extension"]
    return info | {"certificate-authority-data": base64.b64encode(authority).decode()}


def _seconds_until(expiry: datetime | None) -> float:
    """A new credential that seems to have expired shows a wrong clock. It is used until the server refuses it."""
    left = (expiry - datetime.now(UTC)).total_seconds() if expiry else inf
    return left if left > 0 else inf


async def _from_files(files: str, is_direct: bool, context: str | None) -> Configuration:
    if not any(Path(each).expanduser().exists() for each in files.split(os.pathsep)):
        raise FileNotFoundError("no such file")
    loader = _Kubeconfig(KubeConfigMerger(files).config, context, config_base_path=None)  # type: ignore[no-untyped-call]
    return await loader.read(is_direct)


async def _from_pod(_: str | None) -> Configuration:
    address = with_port(os.environ["KUBERNETES_SERVICE_HOST"], int(os.environ["KUBERNETES_SERVICE_PORT"]))
    return Configuration(
        host=f"https://{address}",
        tls=tls_context((SERVICE_ACCOUNT / "ca.crt").read_bytes()),
        authorization=f"Bearer {(SERVICE_ACCOUNT / 'token').read_text().strip()}",
        proxy=proxy_for(f"https://{address}"),
        renew_at=time.monotonic() + REREAD_SECONDS,
    )


class Credentials:
    def __init__(
        self, source: str, read: Callable[[str | None], Awaitable[Configuration]], first: Configuration
    ) -> None:
        self.source = source
        self.current = first
        self._read = read
        self._renewing = asyncio.Lock()
        self._backoff = Backoff(REREAD_SECONDS)
        self._not_before = 0.0
        self._problem = ""

    async def fresh(self) -> Configuration:
        if time.monotonic() >= self.current.renew_at and not self._renewing.locked():
            await self.renew(self.current)
        return self.current

    async def renew(self, used: Configuration) -> bool:
        """Returns whether it has been read again since `used`. Requests that fail together share one renewal."""
        async with self._renewing:
            if self.current is used and time.monotonic() >= self._not_before:
                try:
                    self.current, self._problem = await self._read_again(), ""
                except (UserError, *_UNUSABLE) as error:
                    if self._problem != (problem := _describe(error)):
                        log.warning("Cannot renew the credential in %s: %s", self.source, problem)
                    self._problem = problem
                self._not_before = time.monotonic() + self._backoff.next_delay()
        return self.current is not used

    async def _read_again(self) -> Configuration:
        found = await self._read(self.current.context)
        if found.host != self.current.host:  # one cluster's credential must not go to another
            raise UserError(f"it now names the server {found.host}: restart this process to use that")
        return found

    def accepted(self) -> None:
        if not self._problem:
            self._backoff.reset()
            self._not_before = 0


def _describe(error: BaseException) -> str:
    """A YAML error quotes its line, which may hold a token."""
    return "it is not valid YAML" if isinstance(error, yaml.YAMLError) else str(error)


async def load_credentials(kubeconfig: Path | None) -> Credentials:
    """A kubeconfig that is passed here is a lab's own, whose API server is never proxied."""
    named = str(kubeconfig or os.environ.get("KUBECONFIG", ""))
    source = named or "~/.kube/config"
    read: Callable[[str | None], Awaitable[Configuration]] = partial(_from_files, source, kubeconfig is not None)
    if not named and "KUBERNETES_SERVICE_HOST" in os.environ:
        source, read = str(SERVICE_ACCOUNT), _from_pod
    try:
        return Credentials(source, read, await read(None))
    except _UNUSABLE as error:
        advice = "set KUBECONFIG, or start one with `yarn-operator up`"
        raise UserError(f"no cluster in {source} ({_describe(error)}): {advice}") from None
