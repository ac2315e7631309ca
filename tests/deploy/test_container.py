"""Builds the Dockerfile and runs the image, with no container engine and no image registry.

Buildah builds it, on a base that debootstrap makes from this machine's apt sources. The image runs
as an engine would run it: as its own user, as process 1, on a root that is mounted read-only.
"""

import json
import os
import re
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
from harness import (
    DEMO_REQUEST,
    MOED,
    built_package,
    call,
    demo_reply,
    free_ports,
    run,
    running,
    serving,
    wait_until_ready,
)

BASE = re.findall(r"^FROM (\S+)", Path("Dockerfile").read_text(), re.M)[-1]
MODEL = Path("tests/fixtures/mixtral-sharded").resolve()
KEY = "a key for the container"

ENTER = """set -e; root=$1 model=$2; shift 2
mount --bind -o ro "$root" "$root"
mount --bind -o ro "$model" "$root/mnt"
mount --rbind /dev "$root/dev"
mount -t proc proc "$root/proc"
exec "$@"
"""


def debian_mirror():
    query = "--format", "$(REPO_URI)", "Origin: Debian", "Label: Debian"
    return run("apt-get", "indextargets", *query).split()[:1]  # else debootstrap's own


@pytest.fixture(scope="module")
def buildah(tmp_path_factory):
    """Runs Buildah on a store of its own, which holds the base and the image "moed"."""
    folder = tmp_path_factory.mktemp("container")
    store = "--root", folder / "store", "--runroot", folder / "run", "--storage-driver", "vfs"
    environment = os.environ | {"BUILDAH_ISOLATION": "chroot", "BUILDAH_FORMAT": "docker"}

    def buildah(*arguments):
        return run("buildah", *store, *arguments, env=environment).strip()

    scratch, suite = buildah("from", "scratch"), BASE.split(":")[-1].removesuffix("-slim")
    root = buildah("mount", scratch)
    run("debootstrap", "--variant=minbase", suite, root, *debian_mirror())
    run("sh", "-c", "rm -r var/cache/apt/* var/lib/apt/lists/*", cwd=root)
    buildah("commit", "--rm", scratch, BASE)
    buildah("build", "--pull-never", "--tag", "moed", ".")
    yield buildah
    buildah("rm", "--all")
    buildah("rmi", "--all", "--force")


def child_of(process):
    return int(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text())


class Image:
    def __init__(self, buildah, name):
        self.container = buildah("from", "--pull-never", name)
        self.root = buildah("mount", self.container)
        self.config = json.loads(buildah("inspect", self.container))["Docker"]["config"]

    def command(self, *words, **variables):
        """What runs these words in the image, where /mnt is MODEL."""
        enter = (
            "unshare",
            "--mount",
            "--pid",
            "--kill-child",
            "sh",
            "-c",
            ENTER,
            "sh",
            self.root,
            MODEL,
        )
        confine = "chroot", f"--userspec={self.config['User']}", self.root
        environment = *self.config["Env"], *(f"{name}={value}" for name, value in variables.items())
        return *enter, *confine, "env", "-i", *environment, *words

    @contextmanager
    def serving(self, *arguments):
        [port] = free_ports(1)
        words = *self.config["Entrypoint"], *(arguments or self.config["Cmd"])
        with running(
            *self.command(*words, MOED_HOST="127.0.0.1", MOED_PORT=port, MOED_API_KEY=KEY)
        ) as process:
            try:
                wait_until_ready(port)
                yield port, process
            finally:  # giving up root cancels --kill-child
                if process.poll() is None:
                    os.kill(child_of(process), signal.SIGKILL)

    def bytes(self):
        return int(run("du", "--summarize", "--bytes", self.root).split()[0])


@pytest.fixture(scope="module")
def image(buildah):
    return Image(buildah, "moed")


def test_it_serves_the_demo_passes_its_health_check_and_stops_cleanly(image):
    health_check = "sh", "-c", image.config["Healthcheck"]["Test"][1]
    with image.serving() as (port, process):
        assert call(port, "/v1/layers/0/forward", DEMO_REQUEST).status == 401
        assert call(port, "/v1/layers/0/forward", DEMO_REQUEST, KEY).body == demo_reply()
        run(*image.command(*health_check, MOED_PORT=port))
        run(*image.command("moed-load", f"127.0.0.1:{port}", "--duration", 0.1, MOED_API_KEY=KEY))

        daemon = child_of(process)
        assert Path(f"/proc/{daemon}").stat().st_uid != 0
        os.kill(daemon, signal.SIGTERM)
        assert process.wait(60) == 0
    run(*image.command(*health_check, MOED_PORT=port), status=1)


def test_it_serves_a_mounted_model(image):
    d_model = json.loads((MODEL / "config.json").read_text())["hidden_size"]
    request = "/v1/layers/1/forward", json.dumps({"tokens": [0.5] * d_model}), KEY
    with image.serving("serve", "/mnt") as (port, _), serving(MOED, MODEL) as native:
        response = call(port, *request)
        assert (response.status, response.body) == (200, call(native, *request).body)


def test_it_refuses_to_serve_the_network_without_a_key(image):
    command = image.command(*image.config["Entrypoint"], *image.config["Cmd"], MOED_PORT=0)
    assert "MOED_API_KEY" in run(*command, status=2, timeout=60)


def test_it_adds_at_most_40_mb_to_its_base(buildah, image):
    added = image.bytes() - Image(buildah, BASE).bytes()
    print(f"The image adds {added / 1e6:.1f} MB.")
    assert added <= 40e6


def test_the_debian_package_brings_all_it_needs_to_a_bare_system(buildah):
    container = Image(buildah, BASE).container
    buildah("copy", container, built_package(), "/moed.deb")
    install = "apt-get update && apt-get install -y --no-install-recommends /moed.deb"
    buildah("run", container, "sh", "-c", install)
    for program in "moed", "moed-load":
        assert buildah("run", container, program, "--version").startswith(f"{program} ")
