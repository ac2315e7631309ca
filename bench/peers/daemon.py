"""Runs `moed serve` on a free port."""

import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile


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
def serving(moed: Path | str, *arguments: str) -> Iterator[int]:
    """Yields its port once it is ready."""
    port = free_port()
    command = [str(moed), "serve", *arguments, "--host=127.0.0.1", f"--port={port}"]
    with TemporaryFile("w+") as log, subprocess.Popen(command, stdout=log, stderr=log) as daemon:
        try:
            while not is_ready(port):
                if daemon.poll() is not None:
                    log.seek(0)
                    raise SystemExit(log.read())
                time.sleep(0.02)
            yield port
        finally:
            daemon.terminate()
