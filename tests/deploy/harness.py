"""Running programs and calling them over loopback."""

import http.client
import json
import os
import socket
import subprocess
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

BUILD = Path(os.environ.get("MOED_BUILD", "build")).resolve()
MOED = BUILD / "moed"
DEMO_REQUEST = json.dumps({"tokens": [[0.1, -2, 0.3, 0.4, 0, 1, 0.5, -0.5]]})


def run(*command, status=0, **options):
    """Returns the output, or for an expected failure the errors."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stderr if status else done.stdout


def free_ports(count):
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in listeners]
    for listener in listeners:
        listener.close()
    return ports


def call(port, path, body=None, key=None, headers=None):
    """Returns the response, with its body read into .body."""
    headers = (headers or {}) | ({"Authorization": f"Bearer {key}"} if key else {})
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("POST" if body else "GET", path, body, headers)
        response = connection.getresponse()
        response.body = response.read()
        return response


def wait_until(condition):
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        with suppress(ConnectionError):
            if condition():
                return
        time.sleep(0.02)
    raise TimeoutError


def wait_until_ready(port):
    wait_until(lambda: call(port, "/readyz").status == 200)


@contextmanager
def running(*command, **options):
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def serving(moed, *arguments):
    [port] = free_ports(1)
    with running(moed, "serve", *arguments, "--port", port, cwd="/"):
        wait_until_ready(port)
        yield port


def built_package():
    version = run(MOED, "--version").split()[-1]
    return BUILD / f"moed_{version}_{run('dpkg', '--print-architecture').strip()}.deb"


def demo_reply():
    with serving(MOED) as port:
        response = call(port, "/v1/layers/0/forward", DEMO_REQUEST)
    assert response.status == 200
    return response.body
