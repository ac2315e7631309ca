"""Runs the daemon named by $MOED, and a proxy to stand in front of it."""

import http.client
import http.server
import json
import os
import socket
import subprocess
import tempfile
import threading
import urllib.request
from contextlib import closing
from pathlib import Path

import moed

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests/fixtures"
MOED = Path(os.environ.get("MOED", ROOT / "build/moed")).resolve()  # a test may change folder


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Daemon:
    """Ready once entered. A url replaces the usual one, for arguments that choose an address."""

    def __init__(self, *arguments, port=None, url=None, **client_options):
        self.port = port or free_port()
        self.url = url or f"http://127.0.0.1:{self.port}"
        self.client = moed.Client(self.url, **client_options)
        self.command = [MOED, "serve", "--threads=1", *map(str, arguments)]
        if not self.url.startswith("unix:"):
            self.command.append(f"--port={self.port}")

    def __enter__(self):
        self.log = tempfile.TemporaryFile("w+")
        self.process = subprocess.Popen(self.command, stderr=self.log)
        try:
            self.client.model()
        except moed.Error as error:
            self.kill()
            self.log.seek(0)
            raise AssertionError(self.log.read()) from error
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __exit__(self, *_):
        self.kill()
        self.log.close()


def post_json(url, request):
    """Another way to the daemon than the client that is being tested."""
    with urllib.request.urlopen(url, json.dumps(request).encode()) as reply:
        return json.load(reply)


class Proxy(http.server.ThreadingHTTPServer):
    """Passes each request to the daemon that choose(path) gives, and notes what it has seen.

    Each of faults is called in the place of one POST's reply, with the handler and that reply.
    """

    def __init__(self, choose, faults=()):
        super().__init__(("127.0.0.1", 0), Relay)
        self.choose, self.faults = choose, list(faults)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.posts, self.peers = 0, set()
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Relay(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self, status, body, missing=0):
        self.send_response(status)
        self.send_header("Content-Length", len(body) + missing)
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        self.server.peers.add(self.client_address)
        self.server.posts += self.command == "POST"
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        daemon = self.server.choose(self.path)
        try:
            with closing(http.client.HTTPConnection("127.0.0.1", daemon.port)) as connection:
                connection.request(self.command, self.path, body, dict(self.headers))
                reply = connection.getresponse()
                status, body = reply.status, reply.read()
        except ConnectionError:
            status, body = 503, b'{"error": "the shard is down"}'
        if self.command == "POST" and self.server.faults:
            self.server.faults.pop(0)(self, body)
        else:
            self.answer(status, body)

    do_POST = do_GET

    def log_message(self, *_):
        pass
