"""Image pulls, from a registry that the test serves on loopback."""

import asyncio
import base64
import gzip
import hashlib
import io
import json
import os
import platform
import shutil
import tarfile
import threading
import uuid
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from image import IMAGE, host_files
from tests.integration.lab import docker, inspect, until
from tests.support import gpus, write_script
from yarn_operator.agent.runtimes.docker.client import connect_docker
from yarn_operator.agent.runtimes.docker.private_images import REPOSITORY, PrivateImages

MANIFEST_TYPE = "application/vnd.docker.distribution.manifest.v2+json"


def digest(blob):
    return f"sha256:{hashlib.sha256(blob).hexdigest()}"


def image_documents():
    """What a registry serves for one image, by the last part of the URL. Its layer is new each time."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w", dereference=True) as tar:
        for path, source in host_files().items():
            tar.add(source, path.lstrip("/"))
        noise = tarfile.TarInfo("noise")
        noise.size = 4 * 2**20
        tar.addfile(noise, io.BytesIO(os.urandom(noise.size)))
    layer = gzip.compress(archive.getvalue(), 1)
    architecture = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
    rootfs = {"type": "layers", "diff_ids": [digest(archive.getvalue())]}
    config = json.dumps({"os": "linux", "architecture": architecture, "rootfs": rootfs, "config": {}}).encode()

    def described(kind, blob):
        return {"mediaType": f"application/vnd.docker.{kind}", "size": len(blob), "digest": digest(blob)}

    parts = {
        "config": described("container.image.v1+json", config),
        "layers": [described("image.rootfs.diff.tar.gzip", layer)],
    }
    manifest = json.dumps({"schemaVersion": 2, "mediaType": MANIFEST_TYPE, **parts}).encode()
    return {"": b"{}", "v1": manifest, digest(manifest): manifest, digest(config): config, digest(layer): layer}


@pytest.fixture
def registry():
    """Serves the image `name`, and holds back the second half of its layer until `gate` is set."""
    documents, gate = image_documents(), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            if server.trouble:
                self.send_response(server.trouble)
                self.send_header("Content-Length", "0")
                self.end_headers()
                return b""
            if server.login and self.headers["Authorization"] != server.login:
                self.send_response(401)
                self.send_header("WWW-Authenticate", 'Basic realm="test"')
                self.end_headers()
                return b""
            body = documents.get(self.path.rpartition("/")[2])
            self.send_response(200 if body else 404)
            body = body or b'{"errors": [{"code": "MANIFEST_UNKNOWN", "message": "manifest unknown"}]}'
            self.send_header("Content-Type", MANIFEST_TYPE if body == documents["v1"] else "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Docker-Content-Digest", digest(body))
            self.end_headers()
            return body

        def do_GET(self):
            body = self.do_HEAD()
            while len(body) > 2**21 and not gate.wait(0.1):  # Docker reports progress ten times a second at most
                self.wfile.write(body[: 2**19])
                body = body[2**19 :]
            if len(body) > 2**20:
                gate.wait()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.login = server.trouble = None
        threading.Thread(target=server.serve_forever, daemon=True).start()
        server.name, server.gate = f"127.0.0.1:{server.server_port}/job:v1", gate
        yield server
        gate.set()
        server.shutdown()
    if docker("images", "--quiet", server.name):
        ours = [tag for tag in inspect(server.name)["RepoTags"] if tag.startswith(REPOSITORY)]
        docker("rmi", "--force", *ours, server.name)


def test_a_pull_shows_its_progress_and_holds_up_nobody(registry, lab):
    lab.up(gpus(3))
    for name in ("job", "impatient"):
        lab.submit(name, script="true", container={"image": registry.name})
        until(lambda name=name: " MiB" in lab.wait(name, "Scheduled", reason="Pulling")["message"])
    lab.run("other")
    lab.patch("deviceallocations", "impatient", suspend=True)
    lab.wait("impatient", "Pending", reason="Suspended")
    registry.gate.set()
    lab.wait("job", "Succeeded")


@pytest.mark.shared_lab(gpus(1))
def test_a_failed_pull_says_why_and_frees_the_room(registry, lab):
    lab.submit("missing", container={"image": registry.name.replace(":v1", ":v2")})
    lab.submit("never", container={"image": registry.name, "imagePullPolicy": "Never"})
    assert "manifest unknown" in lab.wait("missing", "Failed", reason="ImagePullFailed")["message"]
    assert "imagePullPolicy is Never" in lab.wait("never", "Failed", reason="ImagePullFailed")["message"]


@pytest.mark.shared_lab(gpus(1))
def test_always_asks_the_registry_though_the_image_is_here(registry, lab):
    registry.gate.set()
    docker("tag", "yarn-operator-demo:local", registry.name)
    for policy, exit_code in [("IfNotPresent", 1), ("Always", 0)]:
        lab.submit(
            policy.lower(), script="[ -e /noise ]", container={"image": registry.name, "imagePullPolicy": policy}
        )
        lab.wait(policy.lower(), exitCode=exit_code)


@pytest.mark.shared_lab(gpus(1))
def test_a_private_image_needs_its_pull_secret(registry, lab):
    registry.gate.set()
    registry.login = f"Basic {base64.b64encode(b'me:hunter2').decode()}"
    lab.let_agents_read_secrets()
    for name, server in [("here", registry.name.partition("/")[0]), ("elsewhere", "registry.invalid")]:
        login = [f"--docker-server={server}", "--docker-username=me", "--docker-password=hunter2"]
        lab.kubectl("create", "secret", "docker-registry", name, *login)
    for name, reason in [("elsewhere", "ImagePullFailed"), ("here", "Completed")]:
        lab.submit(name, script="true", container={"image": registry.name, "imagePullSecrets": [{"name": name}]})
        lab.wait(name, reason=reason)


def test_a_busy_registry_delays_and_requeues_a_job_and_never_fails_it(registry, lab):
    registry.gate.set()
    registry.trouble = 429
    lab.up(gpus(1), deviceWaitSeconds=2)
    lab.submit("job", script="true", container={"image": registry.name})
    assert "cannot pull" in lab.wait("job", "Scheduled", reason="Retrying")["message"]
    registry.trouble = 503
    until(lambda: "503" in lab.events("job").get("ImagePullDelayed", ""))
    registry.trouble = None
    assert lab.wait("job", "Succeeded")["attempt"] > 1


def test_the_nodes_own_logins_serve_once_the_admin_allows_it(registry, lab):
    registry.gate.set()
    registry.login = f"Basic {base64.b64encode(b'me:hunter2').decode()}"
    address, stored = registry.name.partition("/")[0], lab.folder / "config.json"
    write_script(lab.folder / "bin/docker-credential-test", """echo '{"Username": "me", "Secret": "hunter2"}'""")
    lab.up(gpus(1), registryLogins=str(stored), env={"PATH": f"{lab.folder}/bin:{os.environ['PATH']}"})
    for name, content, reason in [
        ("none", {"auths": {"registry.invalid": {"auth": registry.login.split()[1]}}}, "ImagePullFailed"),
        ("file", {"auths": {address: {"auth": registry.login.split()[1]}}}, "Completed"),
        ("helper", {"auths": {address: {}}, "credsStore": "test"}, "Completed"),
    ]:
        stored.write_text(json.dumps(content))
        lab.submit(name, script="true", container={"image": registry.name, "imagePullPolicy": "Always"})
        lab.wait(name, reason=reason)


def test_a_colleagues_private_image_needs_a_login_of_ones_own(registry, lab):
    def with_login(password):
        server = f"--docker-server={registry.name.partition('/')[0]}"
        login = [server, "--docker-username=me", f"--docker-password={password}"]
        lab.kubectl("create", "secret", "docker-registry", password, *login)
        return {"imagePullSecrets": [{"name": password}]}

    def ending(image=registry.name, **container):
        lab.submit(name := uuid.uuid4().hex, script="true", container={"image": image, **container})
        until(lambda: lab.status(name).get("phase") in ("Succeeded", "Failed"))
        return lab.status(name)["reason"], "a login of your own" in lab.status(name)["message"]

    ran, refused = ("Completed", False), ("ImagePullFailed", True)
    registry.gate.set()
    registry.login = f"Basic {base64.b64encode(b'me:hunter2').decode()}"
    agent, owner = lab.up(gpus(1)), lab.namespace
    lab.let_agents_read_secrets()
    assert ending(**with_login("hunter2")) == ran
    image = inspect(registry.name)

    agent.stop()
    shutil.rmtree(lab.folder / "n1/pulls")
    agent.start()
    lab.new_namespace()
    lab.let_agents_read_secrets()
    assert [ending(name) for name in (registry.name, *image["RepoDigests"])] == [refused] * 2
    for name in (image["Id"], image["Id"][7:19], *image["RepoTags"]):
        assert ending(name, imagePullPolicy="Never") == refused
    (by_digest,), wrong = image["RepoDigests"], with_login("wrong")
    assert ending(by_digest.replace("/job@", "/other@"))[0] == "ImagePullFailed"
    assert [ending(name, **wrong) for name in (registry.name, by_digest)] == [refused] * 2
    assert ending(by_digest, **with_login("hunter2")) == ran

    lab.new_namespace()
    registry.login = None  # the image has become public
    assert ending() == ran
    registry.trouble, lab.namespace = 503, owner
    assert ending() == ran
    lab.new_namespace()
    assert ending() == ran

    docker("rm", *lab.containers("--all"))
    docker("rmi", registry.name)
    until(lambda: image["Id"] not in docker("images", "--quiet", "--no-trunc"))  # our tags do not keep it


def test_a_pull_that_was_cut_short_leaves_its_image_private_and_a_shared_one_shared(registry, tmp_path):
    async def may_run_after(pull):
        async with connect_docker() as client:
            with suppress(ConnectionError):
                async with PrivateImages(client, tmp_path).pulling_for(registry.name, "owner"):
                    pull()
            restarted = PrivateImages(client, tmp_path)
            return await restarted.may_run(await restarted.find(registry.name), "colleague")

    def pull_and_die():
        docker("pull", registry.name)
        raise ConnectionError

    registry.gate.set()
    docker("tag", IMAGE, registry.name)  # as an admin would have put it there
    assert asyncio.run(may_run_after(lambda: None))
    assert not asyncio.run(may_run_after(pull_and_die))
