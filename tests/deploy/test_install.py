"""What is installed must work with no checkout, and must go away again."""

import json
import os
import re
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
from harness import (
    BUILD,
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

UV = Path(sys.executable).with_name("uv")

# Not those of the make that started these tests.
ENVIRONMENT = {"PATH": os.environ["PATH"]}
FROM_MAKE = ("MAKEFLAGS", "MAKELEVEL", "MFLAGS", "MOED_BUILD", "CFLAGS")


def check_installation(prefix):
    with serving(prefix / "bin/moed") as port:
        assert call(port, "/v1/layers/0/forward", DEMO_REQUEST).body == demo_reply()
        dashboard = call(port, "/").body.decode()
        assert "<html" in dashboard
        for asset in re.findall(r'(?:src|href)="([\w./-]+)"', dashboard):
            assert call(port, f"/{asset}").status == 200
        assert "tokens/s" in run(prefix / "bin/moed-load", f"127.0.0.1:{port}", "--duration", 0.1)


def run_the_manuals_program(folder, compiler, **variables):
    """Builds and runs it with the manual's own command, in which cc stands for that compiler."""
    page = Path("docs/library.md").read_text()
    [source], [command] = (re.findall(f"```{kind}\n(.*?)```", page, re.S) for kind in ("c", "sh"))
    (folder / "first.c").write_text(source)
    assert command.startswith("cc ")
    printed = run("sh", "-c", compiler + command[2:], cwd=folder, env=ENVIRONMENT | variables)

    reply = json.loads(demo_reply())
    routing = zip(reply["experts"][0], reply["weights"][0], strict=True)
    expected = [number for pair in routing for number in pair] + reply["outputs"][0][:1]
    numbers = [float(number) for number in re.findall(r"-?\d\S*", printed)]
    assert numbers == pytest.approx(expected, rel=1e-5)


@pytest.fixture(scope="module")
def installations(tmp_path_factory):
    """A folder with two installations of the last commit: in venv/, by pip from its git URL, and in
    prefix/, by make from a clone. They share their objects, which are deleted with the clone."""
    folder = tmp_path_factory.mktemp("install")
    url, clone, build = Path.cwd().as_uri(), folder / "clone", folder / "build"
    run("git", "clone", url, clone)
    create_venv(folder / "venv", f"git+{clone.as_uri()}#subdirectory=python", MOED_BUILD=str(build))
    place = f"BUILD={build}", f"PREFIX={folder}/prefix"
    run("make", "install", *place, cwd=clone, env=ENVIRONMENT)
    shutil.rmtree(clone)
    shutil.rmtree(build)
    return folder


@pytest.fixture
def prefix(installations):
    return installations / "prefix"


@pytest.fixture
def installed_from_git(installations):
    return installations / "venv"


def test_an_installed_clone_serves_the_demo_and_the_dashboard(prefix):
    check_installation(prefix)


def test_the_debian_package_serves_them_too(tmp_path):
    run("dpkg-deb", "--extract", built_package(), tmp_path)
    check_installation(tmp_path / "usr")
    assert "libmicrohttpd" in run("dpkg-deb", "--field", built_package(), "Depends")
    unit = (tmp_path / "usr/lib/systemd/system/moed.service").read_text()
    assert "ExecStart=/usr/bin/moed serve" in unit


@pytest.mark.parametrize("compiler", ["cc -std=c99 -Wextra", "g++ -std=c++20"])
def test_the_manuals_program_gives_the_daemons_result(prefix, tmp_path, compiler):
    paths = {"PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig", "LD_LIBRARY_PATH": f"{prefix}/lib"}
    run_the_manuals_program(tmp_path, f"{compiler} -Wall -pedantic -Werror", **paths)
    assert "nowhere" in run(tmp_path / "first", "nowhere", status=1, env=paths)
    assert run("pkg-config", "--modversion", "moed", env=ENVIRONMENT | paths) in run(
        MOED, "--version"
    )


def test_the_header_is_also_valid_in_cpp11(prefix):
    strict = "-std=c++11", "-Wall", "-Wextra", "-pedantic", "-Werror"
    run(
        "g++",
        *strict,
        f"-I{prefix}/include",
        "-fsyntax-only",
        "-xc++",
        "-",
        input="#include <moed.h>",
    )


def test_the_debian_package_builds_that_program_too(tmp_path):
    run("dpkg-deb", "--extract", built_package(), tmp_path)
    [library] = tmp_path.glob("usr/lib/*/libmoed.so")
    run_the_manuals_program(
        tmp_path,
        "cc",
        PKG_CONFIG_PATH=f"{library.parent}/pkgconfig",
        PKG_CONFIG_SYSROOT_DIR=str(tmp_path),
        LD_LIBRARY_PATH=str(library.parent),
    )


def test_the_library_exports_its_header_and_neither_prints_nor_speaks_http(prefix):
    library = prefix / "lib/libmoed.so"
    code = run("cc", "-E", "-P", prefix / "include/moed.h")
    declared = set(re.findall(r"\bmoed_\w+(?=[(\[])", code)) - set(
        re.findall(r"typedef \w+ (moed_\w+)\(", code)
    )
    assert set(run("nm", "--dynamic", "--defined-only", "-j", library).split()) == declared

    needed = set(re.findall(r"NEEDED +lib([\w-]+)", run("objdump", "-p", library)))
    assert "jansson" in needed and needed <= {"jansson", "hwloc", "gomp", "omp", "m", "c"}
    imported = set(re.findall(r"^\w+", run("nm", "--dynamic", "-uj", library), re.M))
    assert "pread" in imported or "pread64" in imported
    assert not imported & {"stdout", "stderr", "printf", "puts", "write", "exit"}


def create_venv(folder, *packages, **variables):
    """A new environment, in which pip has installed the packages with these variables set."""
    run(UV, "venv", "--seed", "--python", sys.executable, folder)
    run(UV, "pip", "install", "--python", folder, "numpy")  # quicker than pip
    inherited = {name: value for name, value in os.environ.items() if name not in FROM_MAKE}
    run(folder / "bin/pip", "install", "--no-cache-dir", *packages, env=inherited | variables)
    return folder


def check_client(venv, moed):
    with serving(moed) as port:
        client = f"moed.Client('http://127.0.0.1:{port}')"
        tokens = f"numpy.float32({DEMO_REQUEST}['tokens'])"
        script = f"import moed, numpy; print({client}.forward(0, {tokens}).outputs[0].tolist())"
        outputs = json.loads(run(venv / "bin/python", "-c", script, cwd="/"))
    assert outputs == pytest.approx(json.loads(demo_reply())["outputs"][0], rel=1e-6)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """An environment that has the wheel from `make wheel`."""
    [built] = BUILD.glob("moed-*manylinux*.whl")
    return create_venv(tmp_path_factory.mktemp("wheel"), built)


def test_the_wheel_has_the_programs_and_the_client(wheel):
    check_installation(wheel)
    check_client(wheel, wheel / "bin/moed")


@pytest.mark.parametrize("name", ["moed", "moed-load"])
def test_the_wheel_carries_every_library_that_a_bare_system_lacks(wheel, name):
    [program] = wheel.glob(f"lib/*/site-packages/moed/bin/{name}")
    found = re.findall(r"(\S+)\.so\S* => (\S+)", run("ldd", program))
    outside = {library for library, path in found if not path.startswith(str(wheel))}
    assert "libc" in outside and outside <= {"libc", "libm", "libresolv", "libz", "libgcc_s"}


def test_the_wheel_has_the_licence_of_every_library_that_it_carries(wheel):
    [libraries] = wheel.glob("lib/*/site-packages/moed.libs")
    [licences] = libraries.parent.glob("moed-*.dist-info/licenses")
    rows = [line.split() for line in (licences / "LIBRARIES").read_text().splitlines()]
    packages = {row[0]: row[1] for row in rows if row and ".so" in row[0]}
    assert set(packages) == {library.name for library in libraries.iterdir()}
    assert all((licences / package / "copyright").stat().st_size for package in packages.values())
    assert "GNU LESSER GENERAL PUBLIC" in (licences / "common-licenses/LGPL-2.1").read_text()


def test_the_wheel_serves_and_thins_a_model_by_its_hub_name(wheel, tmp_path, monkeypatch):
    repository, commit = tmp_path / "hub/models--acme--tiny", "0" * 40
    shutil.copytree("tests/fixtures/mixtral-sharded", repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    with serving(wheel / "bin/moed", "acme/tiny") as port:
        model = json.loads(call(port, "/v1/model").body)
    assert model["name"] == "acme/tiny"

    thin = wheel / "bin/moed-thin", "acme/tiny", tmp_path / "thin"
    assert "pip install huggingface_hub" in run(*thin, status=1)
    run(UV, "pip", "install", "--python", wheel, "huggingface_hub")
    run(*thin)
    left_out = json.loads((tmp_path / "thin/moed-thin.json").read_text())["layers"]
    for layer in model["layers"]:
        assert left_out[str(layer["index"])]["fingerprint"] == layer["fingerprint"]


def test_the_wheels_daemon_gets_signals_itself(wheel):
    [port] = free_ports(1)
    with running(wheel / "bin/moed", "serve", "--port", port) as daemon:
        wait_until_ready(port)
        daemon.terminate()
        assert daemon.wait(60) == 0


def test_a_git_url_installs_the_programs_too(installed_from_git):
    check_installation(installed_from_git)
    check_client(installed_from_git, installed_from_git / "bin/moed")


def test_without_a_compiler_the_client_installs_alone_and_says_so(prefix, tmp_path):
    broken = {"CC": "no-such-compiler", "MOED_BUILD": str(tmp_path / "build")}
    venv = create_venv(tmp_path / "venv", "./python", **broken)
    check_client(venv, prefix / "bin/moed")
    said = run(venv / "bin/moed", "serve", status=1, env={"PATH": str(venv / "bin")})
    assert "only moed's Python client was installed" in said and "no-such-compiler" in said

    both = {"PATH": f"{venv}/bin:{prefix}/bin"}  # it must not hide a daemon from elsewhere
    assert run(venv / "bin/moed", "--version", env=both) == run(MOED, "--version")


def test_on_another_system_the_wheel_is_the_client_alone(tmp_path):
    script = (
        "import sys, hatchling.build, hatchling.builders.wheel; sys.platform = 'darwin'; "
        "hatchling.build.build_wheel(sys.argv[1])"
    )
    run(sys.executable, "-c", script, tmp_path, cwd="python")
    [built] = tmp_path.glob("*-py3-none-any.whl")
    [note] = zipfile.Path(built, "moed/bin/").iterdir()
    assert note.read_text().endswith("because the daemon runs only on Linux")


def test_the_manual_is_valid_and_has_every_option(prefix):
    page = prefix / "share/man/man1/moed-load.1"
    run("mandoc", "-T", "lint", "-W", "error", page)
    text = re.sub(".\b", "", run("mandoc", "-T", "ascii", "-O", "width=200", page))
    for command in "moed serve", "moed inspect", "moed bench", "moed-load":
        options = run(*f"{prefix}/bin/{command} --help".split())
        described = re.findall(r"^  (--\S+) +(?:[A-Z]+ +)?(.*)", options, re.M)
        assert described
        assert all(flag in text and meaning in text for flag, meaning in described)


def test_the_unit_is_valid_and_confined(prefix):
    unit = prefix / "lib/systemd/system/moed.service"
    assert run("sh", "-c", f"systemd-analyze verify --man=no {unit} 2>&1") == ""
    run("systemd-analyze", "security", "--offline=true", "--threshold=20", unit)


def test_uninstall_removes_every_file(tmp_path):
    place = f"BUILD={os.path.relpath(MOED.parent)}", f"DESTDIR={tmp_path}/with a space"
    run("make", "install", *place)
    assert (tmp_path / "with a space/usr/local/bin/moed").exists()
    run("make", "uninstall", *place)
    assert [path for path in tmp_path.rglob("*") if not path.is_dir()] == []


def test_a_server_that_the_tests_need_is_unpacked_and_not_installed(tmp_path):
    tools, calls = tmp_path / "tools", tmp_path / "calls"
    tools.mkdir()
    for name in "dpkg-deb", "env", "flock", "id", "mkdir", "rm", "tar":
        (tools / name).symlink_to(shutil.which(name))
    package = f"/bin/cp {built_package()} prometheus_1.deb"  # any will do
    mocks = {"apt-get": f'echo "$*" >>{calls}; [ "$2" != download ] || {package}', "sudo": '"$@"'}
    for name, script in mocks.items():
        (tools / name).write_text(f"#!/bin/sh\n{script}\n")
        (tools / name).chmod(0o755)

    environment = {"PATH": str(tools), "UNPACKED": str(tmp_path / "unpacked")}
    run("config/make/require", "--install", "prometheus", "chromium", env=environment)
    assert (tmp_path / "unpacked/usr/bin/moed").exists()
    assert re.search("satisfy .*libmicrohttpd", calls.read_text())
    assert re.findall(" install (.*)", calls.read_text()) == ["chromium"]
