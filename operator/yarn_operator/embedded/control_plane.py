"""etcd, kube-apiserver and kube-controller-manager, with all their data in one folder. Only the API server may listen
beyond loopback."""

import base64
import ipaddress
import socket
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from yarn_operator.api.admission import policies
from yarn_operator.api.base import Json, Namespace
from yarn_operator.api.crds import KINDS, crd_of
from yarn_operator.api.rights import HOSTS_NAMESPACE, rights
from yarn_operator.embedded.child import Child
from yarn_operator.kube.client import Api, ApiError, connect, write_kubeconfig
from yarn_operator.support.addresses import LOOPBACK, with_port
from yarn_operator.support.certificates import Authority, private_key
from yarn_operator.support.errors import UserError
from yarn_operator.support.state_folder import VersionedFile, read_versioned, write_private

MANAGER = "yarn-operator-up"
LOCAL_NAMES = ("localhost", LOOPBACK)


class Listener(VersionedFile):
    """up.json. The last run's address and port are kept, so that kubeconfigs and joined hosts keep working."""

    port: int = 0
    address: str = LOOPBACK
    etcd_port: int = 0  # for `backup`

    @property
    def ip(self) -> str:
        try:
            found = socket.getaddrinfo(self.address, None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            raise UserError(f"{self.address} is not an address or a known name: give another --address") from None
        return str(min(found, key=lambda each: each[0])[4][0])  # IPv4 first

    @property
    def url(self) -> str:
        return f"https://{with_port(self.address, self.port)}"

    @property
    def etcd_url(self) -> str:
        return f"https://{LOOPBACK}:{self.etcd_port}"


@dataclass
class ControlPlane:
    kubeconfig: Path
    api: Api
    children: list[Child]
    listener: Listener
    authority: Authority

    async def kubeconfig_for(self, file: str, namespace: str, account: str) -> Path:
        await _apply(
            self.api,
            {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": account, "namespace": namespace}},
        )
        path, token = self.kubeconfig.with_name(file), await self.api.lasting_token(namespace, account)
        write_kubeconfig(path, self.listener.url, self.authority.certificate.read_bytes(), account, {"token": token})
        return path


def _free_port(ip: str = LOOPBACK, port: int = 0) -> int:
    with socket.create_server((ip, port), family=socket.AF_INET6 if ":" in ip else socket.AF_INET) as listener:
        return int(listener.getsockname()[1])


def _choose_listener(folder: Path, address: str | None, port: int | None) -> Listener:
    file = folder / "up.json"
    last = read_versioned(Listener, file) or Listener()
    chosen = Listener(address=address or last.address, port=port or last.port, etcd_port=_free_port())
    if ipaddress.ip_address(chosen.ip).is_unspecified:
        raise UserError("--address goes into kubeconfigs, so give one at which other hosts reach this one")
    try:
        chosen = chosen.but(port=_free_port(chosen.ip, chosen.port))
    except OSError as error:
        if port or chosen.address != LOOPBACK:
            place = with_port(chosen.address, chosen.port)
            raise UserError(
                f"cannot listen on {place} ({error.strerror}): choose another --address or --port"
            ) from None
        chosen = chosen.but(port=_free_port())
    write_private(file, chosen.model_dump_json().encode())
    return chosen


def _write_admins_kubeconfig(file: Path, listener: Listener, authority: Authority) -> None:
    admin = authority.issue("admin", "system:masters")
    files = {"client-certificate-data": admin.certificate, "client-key-data": admin.key}
    credentials = {key: base64.b64encode(path.read_bytes()).decode() for key, path in files.items()}
    write_kubeconfig(file, listener.url, authority.certificate.read_bytes(), "yarn-admin", credentials)


async def _apply(api: Api, body: Json) -> None:
    version, metadata = body["apiVersion"], body["metadata"]
    scope = f"/namespaces/{metadata['namespace']}" if "namespace" in metadata else ""
    plural = f"{body['kind'].lower()}s".replace("policys", "policies")
    await api.apply(
        f"/{'apis' if '/' in version else 'api'}/{version}{scope}/{plural}/{metadata['name']}", body, MANAGER
    )


def _etcd_flags(folder: Path, url: str, authority: Authority) -> Json:
    server = authority.issue("etcd", serves=LOCAL_NAMES)
    tls = {
        "cert-file": server.certificate,
        "key-file": server.key,
        "trusted-ca-file": authority.certificate,
        "client-cert-auth": "true",
    }
    peer_url = f"https://{LOOPBACK}:{_free_port()}"
    return {
        "data-dir": folder / "etcd",
        "listen-client-urls": url,
        "advertise-client-urls": url,
        "listen-peer-urls": peer_url,
        "initial-advertise-peer-urls": peer_url,
        "initial-cluster": f"default={peer_url}",
        "enable-grpc-gateway": "false",
        "logger": "zap",
        **tls,
        **{f"peer-{flag}": value for flag, value in tls.items()},
    }


def etcdctl_flags(folder: Path, listener: Listener) -> list[str]:
    """To reach the etcd that runs in this folder, with the API server's credential."""
    files = {"cacert": "etcd-ca.crt", "cert": "apiserver-etcd.crt", "key": "apiserver-etcd.key"}
    return [f"--endpoints={listener.etcd_url}", *(f"--{flag}={folder}/pki/{file}" for flag, file in files.items())]


def _api_server_flags(pki: Path, listener: Listener, authority: Authority, etcd_authority: Authority) -> Json:
    server = authority.issue("apiserver", serves={*LOCAL_NAMES, listener.address, listener.ip})
    etcd_client = etcd_authority.issue("apiserver-etcd")
    private_key(accounts_key := pki / "service-accounts.key")
    return {
        "bind-address": listener.ip,
        "advertise-address": LOOPBACK,
        "secure-port": listener.port,
        "tls-cert-file": server.certificate,
        "tls-private-key-file": server.key,
        "client-ca-file": authority.certificate,
        "anonymous-auth": "false",
        "enable-bootstrap-token-auth": "true",  # for invitations
        "authorization-mode": "RBAC",
        "etcd-servers": listener.etcd_url,
        "etcd-cafile": etcd_authority.certificate,
        "etcd-certfile": etcd_client.certificate,
        "etcd-keyfile": etcd_client.key,
        "service-account-issuer": "yarn-operator",
        "service-account-key-file": accounts_key,
        "service-account-signing-key-file": accounts_key,
        "service-cluster-ip-range": "10.96.0.0/24",
        "endpoint-reconciler-type": "none",  # it refuses loopback, and no Pod is here to need it
        "shutdown-watch-termination-grace-period": "1s",
    }


async def _answers(api: Api, path: str) -> bool:
    try:
        await api.request("GET", path)
    except ApiError:
        return False
    return True


@asynccontextmanager
async def control_plane(
    programs: Path, folder: Path, namespace: str, port: int | None = None, address: str | None = None
) -> AsyncIterator[ControlPlane]:
    """Runs while the block does, with our CRDs, namespaces and rights in place."""
    pki, kubeconfig, listener = folder / "pki", folder / "kubeconfig", _choose_listener(folder, address, port)
    # etcd has an authority of its own, or any user's certificate would open it.
    authority, etcd_authority = Authority(pki, "cluster"), Authority(pki, "etcd")
    _write_admins_kubeconfig(kubeconfig, listener, authority)

    with ExitStack() as running:

        def start(name: str, flags: Json) -> Child:
            command = [str(programs / name), *(f"--{flag}={value}" for flag, value in flags.items())]
            child = Child(name, command, folder / "logs")
            running.callback(child.stop)
            return child

        etcd = start("etcd", _etcd_flags(folder, listener.etcd_url, etcd_authority))
        api_server = start("kube-apiserver", _api_server_flags(pki, listener, authority, etcd_authority))
        async with connect(kubeconfig) as api:

            async def serving(path: str) -> bool:
                etcd.check()
                return await _answers(api, path)

            await api_server.until(partial(serving, "/readyz"))
            namespaces = map(Namespace.manifest, (namespace, HOSTS_NAMESPACE))
            for body in (*namespaces, *map(crd_of, KINDS), *policies(namespace), *rights(namespace, with_hosts=True)):
                await _apply(api, body)
            for kind in KINDS:
                await api_server.until(partial(serving, kind.path()))
            # Without it, owned objects are never collected and namespaces never finish deleting.
            manager_flags = {
                "kubeconfig": kubeconfig,
                "controllers": "garbagecollector,namespace,clusterrole-aggregation,serviceaccount,tokencleaner",
                "leader-elect": "false",
                "secure-port": 0,
            }
            children = [etcd, api_server, start("kube-controller-manager", manager_flags)]
            yield ControlPlane(kubeconfig, api, children, listener, authority)
