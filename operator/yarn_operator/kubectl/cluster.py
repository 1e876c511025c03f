"""The API server, reached by running kubectl, so that every kubeconfig that kubectl takes works."""

import json
import re
import subprocess
import time
from collections.abc import Generator, Sequence
from functools import cached_property
from typing import Any
from urllib.parse import quote

from yarn_operator.kubectl.output import Json, say
from yarn_operator.support.errors import UserError

GROUP = "yarn-operator.dev"
API_VERSION = f"{GROUP}/v1alpha1"
RETRY_SECONDS = 2

# kubectl's own flags, which every command takes.
VALUE_FLAGS = (
    *("-n", "--namespace", "--context", "--kubeconfig", "--cluster", "--user", "-s", "--server", "--token"),
    *("--as", "--as-group", "--as-uid", "--request-timeout", "--cache-dir", "--tls-server-name"),
    *("--certificate-authority", "--client-certificate", "--client-key"),
)
SWITCHES = ("--insecure-skip-tls-verify", "--disable-compression", "--match-server-version", "--warnings-as-errors")


class KubectlError(UserError):
    def __init__(self, stderr: str) -> None:
        text = "\n".join(line for line in stderr.splitlines() if not re.match(r"[IWE]\d{4} ", line))
        # The server's warnings, and whatever a credential plugin prints, come first.
        prefix = re.search(r"^(?:Error from server(?: \((\w+)\))?|error): ", text, re.MULTILINE)
        self.reason = prefix[1] if prefix else None
        super().__init__((text.replace(prefix[0], "", 1) if prefix else text) or "kubectl failed")


def path(plural: str, namespace: str = "", name: str | None = None, api: str = API_VERSION) -> str:
    if name in ("", ".", "..") or "/" in (name or ""):
        raise UserError(f"{name!r} is not a name" + (": leave out the kind" if "/" in (name or "") else ""))
    scope = f"/namespaces/{quote(namespace, safe='')}" if namespace else ""
    return f"/{'apis' if '/' in api else 'api'}/{api}{scope}/{plural}" + (f"/{quote(name, safe='')}" if name else "")


def manifest(kind: str, name: str, api: str = API_VERSION, **metadata: Any) -> Json:
    return {"apiVersion": api, "kind": kind, "metadata": {"name": name, **metadata}}


def split_flags(arguments: Sequence[str]) -> tuple["Cluster", list[str]]:
    """The cluster that kubectl's flags describe, wherever they stand before `--`, and the other arguments."""
    flags, others, namespace, remaining = [], [], "", iter(arguments)
    for word in remaining:
        flag, joined, value = word.partition("=")
        if re.match("-n[^=]", word):
            namespace = word[2:]
        elif flag in VALUE_FLAGS:
            if not (value := value if joined else next(remaining, "")):
                raise UserError(f"{flag} needs a value")
            if flag in ("-n", "--namespace"):
                namespace = value
            else:
                flags.append(f"{flag}={value}")
        elif flag == "-o" and joined:
            others += [flag, value]
        elif word == "--dry-run=client":
            others.append(flag)
        elif flag in SWITCHES:
            flags.append(word)
        else:
            others += [word, *remaining] if word == "--" else [word]
    return Cluster(flags, namespace), others


class Cluster:
    def __init__(self, flags: Sequence[str], namespace: str) -> None:
        self._command, self._namespace = ["kubectl", *flags], namespace
        self._user: Json | None = None

    def kubectl(self, *arguments: str, body: Json | None = None) -> str:
        # Unless it is sent a body, its stdin is empty: ours may belong to a container.
        text = json.dumps(body) if body else ""
        try:
            done = subprocess.run([*self._command, *arguments], input=text, capture_output=True, encoding="utf-8")
        except FileNotFoundError:
            raise UserError("kubectl is not on PATH") from None
        if done.returncode:
            raise KubectlError(done.stderr)
        return done.stdout

    def _json(self, *arguments: str, body: Json | None = None) -> Json:
        try:
            return dict(json.loads(self.kubectl(*arguments, body=body)))
        except ValueError:
            raise UserError("the answer is not JSON: is the kubeconfig's server a Kubernetes API server?") from None

    @cached_property
    def namespace(self) -> str:
        if self._namespace:
            return self._namespace
        try:
            return self.kubectl("config", "view", "--minify", "-o=jsonpath={..namespace}") or "default"
        except KubectlError:  # there is no context; the next request says whether that matters
            return "default"

    def _ask_who(self) -> Json:
        body = {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}
        return dict(self.create("/apis/authentication.k8s.io/v1/selfsubjectreviews", body)["status"]["userInfo"])

    def user(self, ask_again: bool = False) -> Json:
        """Who the API server takes us for, less what differs each time that a credential plugin makes a token."""
        if ask_again or self._user is None:
            found = self._ask_who()
            extra = found.pop("extra", {})
            extra.pop("authentication.kubernetes.io/credential-id", None)
            again = self._ask_who().get("extra", {}) if extra else {}
            self._user = found | {"extra": {key: values for key, values in extra.items() if again.get(key) == values}}
        return self._user

    def connection(self) -> Json:
        """The kubeconfig's entry for the cluster: its server and authority, and no credential."""
        return self._json("config", "view", "--minify", "--flatten", "-o=jsonpath={.clusters[0].cluster}")

    def get(self, path: str) -> Json:
        return self._json("get", "--raw", path)

    def find(self, path: str) -> Json | None:
        try:
            return self.get(path)
        except KubectlError as error:
            if error.reason != "NotFound":
                raise
            return None

    def items(self, path: str) -> list[Json]:
        if (found := self.find(path)) is None:
            raise UserError(f"this cluster does not serve {path}: is yarn-operator installed on it?")
        return list(found["items"])

    def create(self, path: str, body: Json) -> Json:
        return self._json("create", "--raw", path, "-f", "-", body=body)

    def apply(self, body: Json) -> Json:
        flags = ("--server-side", "--force-conflicts", "--field-manager=kubectl-yarn", "--validate=false")
        return self._json("apply", *flags, "-o=json", "-f", "-", body=body)

    def patch(self, resource: str, name: str, change: Json | list[Json], namespaced: bool = False) -> Json:
        kind = "json" if isinstance(change, list) else "merge"
        scope = [f"--namespace={self.namespace}"] if namespaced else []
        return self._json("patch", *scope, f"--type={kind}", "-o=json", "-p", json.dumps(change), "--", resource, name)

    def delete(self, path: str, uid: str | None = None) -> bool:
        """Whether it was there. Given a uid, it spares a newer object of the same name."""
        try:
            self.kubectl("delete", "--raw", path, "-f", "-", body={"preconditions": {"uid": uid}})
        except KubectlError as error:
            if error.reason not in ("NotFound", "Conflict"):
                raise
            return False
        return True

    def versions(self, plural: str, metadata: Json) -> Generator[Json]:
        """An object as it is now and after each change, through any outage. It is an error if it is deleted."""
        name, complaint = metadata["name"], ""
        query = f"{path(plural, metadata.get('namespace', ''))}?fieldSelector=metadata.name={name}"
        while True:
            try:
                listed = self.get(query)
            except KubectlError as error:
                if error.reason in ("Forbidden", "NotFound") or "must be logged in" in str(error):
                    raise
                if str(error) != complaint:
                    say(f"Trying again: {(complaint := str(error))}")
            else:
                if [each["metadata"]["uid"] for each in listed["items"]] != [metadata["uid"]]:
                    raise UserError(f"{name} was deleted")
                yield listed["items"][0]
                yield from self._changes(f"{query}&watch=1&resourceVersion={listed['metadata']['resourceVersion']}")
            time.sleep(RETRY_SECONDS)

    def _changes(self, query: str) -> Generator[Json]:
        command, nowhere = [*self._command, "get", "--raw", query], subprocess.DEVNULL
        with subprocess.Popen(command, stdin=nowhere, stdout=subprocess.PIPE, stderr=nowhere) as watch:
            try:
                for line in watch.stdout or ():
                    if not line.endswith(b"\n") or (event := json.loads(line))["type"] != "MODIFIED":
                        return
                    yield event["object"]
            finally:
                watch.kill()
