"""Starts the programs under test, and sees that none outlives its test."""

import json
import os
import re
import subprocess
import time
import urllib.request

import pytest

MOED = os.environ.get("MOED", "build/moed")
MOED_LOAD = os.environ.get("MOED_LOAD", "build/moed-load")

# A model is named after its folder. This one must stay text in a page and in a label.
ODD_NAME = '<b id="bold">wide \\ é'


def until(condition, seconds=60):
    """The first true value of condition(), which may fail to connect meanwhile."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        try:
            if value := condition():
                return value
        except OSError:
            pass
        time.sleep(0.05)
    raise TimeoutError(f"still false after {seconds} s")


def fetch(url, body=None):
    with urllib.request.urlopen(url, body, timeout=60) as response:
        return response.read()


def fetch_json(url):
    return json.loads(fetch(url))


def run_load(url, options, code=0):
    """moed-load's JSON report, and its standard error."""
    command = [MOED_LOAD, url, "--json", *options.split()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == code, done.stderr
    return json.loads(done.stdout), done.stderr


@pytest.fixture
def spawn(tmp_path):
    """Starts a program, whose output goes to the file at its .log."""
    started = []

    def start(*command, **environment):
        log = tmp_path / f"{len(started)}.log"
        with log.open("w") as out:
            process = subprocess.Popen(
                command, stdout=out, stderr=out, env=os.environ | environment
            )
        process.log = log
        started.append(process)
        return process

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture
def serve(spawn):
    """Starts the daemon, and gives it a .url once it is ready."""

    def start(*arguments, port=0, **environment):
        daemon = spawn(MOED, "serve", f"--port={port}", "--threads=1", *arguments, **environment)
        until(lambda: "ready after" in daemon.log.read_text() or daemon.poll() is not None)
        assert daemon.poll() is None, daemon.log.read_text()
        daemon.url = re.search(r"listening on (\S+)", daemon.log.read_text())[1]
        return daemon

    return start


@pytest.fixture
def wide_model(tmp_path):
    """The arguments that serve 61 layers of 256 very small experts."""
    folder = tmp_path / ODD_NAME
    folder.mkdir()
    config = {
        "model_type": "mixtral",
        "hidden_size": 32,
        "intermediate_size": 16,
        "num_hidden_layers": 61,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder, "--random-weights", "--layers=0-60"
