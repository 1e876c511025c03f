"""A folder for `--programs` with Debian 13's etcd 3.5, so that the tests cover a second series. Prints the folder."""

import asyncio
import re
import subprocess
import tempfile
from pathlib import Path

from yarn_operator.embedded.programs import NEEDED, cache_folder, kubernetes_programs

SUITE = "trixie"
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def _unpack_packages(into: Path) -> None:
    """From the mirror that this host uses. Nothing is installed, and apt's own lists stay as they are."""
    known = subprocess.check_output(["apt-get", "--print-uris", "update"], text=True)
    mirror = re.findall(r"'(\S+/debian)/dists/", known)[0]
    with tempfile.TemporaryDirectory() as work:
        (sources := into / "sources.list").write_text(f"deb [signed-by={KEYRING}] {mirror} {SUITE} main\n")
        folders = {"State::Lists": work, "Cache": work, "Etc::SourceList": sources, "Etc::SourceParts": "/dev/null"}
        apt = ["apt-get", "-qq", "-oAPT::Sandbox::User=root", *(f"-oDir::{key}={it}" for key, it in folders.items())]
        subprocess.run([*apt, "update"], check=True)
        subprocess.run([*apt, "download", "etcd-server", "etcd-client"], cwd=work, check=True)
        for package in Path(work).glob("*.deb"):
            subprocess.run(["dpkg", "--extract", package, into], check=True)


def programs_with_debians_etcd() -> Path:
    folder = cache_folder() / f"etcd-of-{SUITE}"
    if not (folder / "complete").exists():
        folder.mkdir(parents=True, exist_ok=True)
        _unpack_packages(folder)
        (folder / "complete").touch()
    programs, usual = folder / "usr/bin", asyncio.run(kubernetes_programs())
    for name in NEEDED:
        if name.startswith("kube"):
            (programs / name).unlink(missing_ok=True)
            (programs / name).symlink_to(usual / name)
    return programs


if __name__ == "__main__":
    print(programs_with_debians_etcd())
