"""Runs `moed serve` on a free port."""

import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def is_ready(port: int) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(f"http://127.0.0.1:{port}/readyz"):
            return True
    except OSError:
        return False


@contextmanager
def serving(build: Path, scratch: Path, *arguments: str) -> Iterator[int]:
    """Yields its port once it is ready."""
    port, log = free_port(), scratch / "moed.log"
    command = [str(build / "moed"), "serve", *arguments, "--port", str(port)]
    with (
        log.open("w") as errors,
        subprocess.Popen(command, stdout=errors, stderr=errors) as daemon,
    ):
        try:
            while not is_ready(port):
                if daemon.poll() is not None:
                    raise SystemExit(log.read_text())
                time.sleep(0.02)
            yield port
        finally:
            daemon.terminate()
