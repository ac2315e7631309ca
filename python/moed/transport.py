"""Requests over a pool of connections, sent again for as long as that can help."""

import json
import os
import random
import socket
import ssl
import time
from typing import Any

from .connection import Address, Connection, ProtocolError, is_same_machine
from .errors import CheckpointMismatch, Error, Unavailable

CONNECT_SECONDS = 5.0
FIRST_CONTACT_SECONDS = 2.0  # an address that has never answered is more likely wrong than busy
FIRST_PAUSE, LONGEST_PAUSE = 0.002, 1.0
RETRIED = (502, 503)  # a proxy says 502 of a replica that went away


def message_of(status: int, body: bytearray) -> str:
    """The daemon's own message in an error reply, or else the status and the start of the body."""
    try:
        return str(json.loads(body)["error"])
    except (ValueError, KeyError, TypeError):
        return f"HTTP {status}: {body[:200].decode(errors='replace').strip()}"


class Transport:
    """Any thread may call. A layer is a pure function, so any request is safe to send twice."""

    def __init__(
        self,
        url: str,
        api_key: str,
        tls: ssl.SSLContext | None,
        timeout: float | None,
        patience: float,
    ) -> None:
        if not api_key.isprintable():
            raise ValueError("the API key holds a control character")
        self._url, self._address = url, Address(url, tls)
        self._timeout, self._patience = timeout, patience
        self._headers = f"Host: {self._address.authority}\r\n"
        if api_key:
            self._headers += f"Authorization: Bearer {api_key}\r\n"
        self._idle: list[Connection] = []
        self._process = os.getpid()
        self._contacted = False
        self.is_local = False  # whether the latest connection led to this machine

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_idle": []}  # a copy opens its own connections

    def close(self) -> None:
        self._idle = []

    def get(self, path: str) -> Any:
        head = f"GET {self._address.prefix}{path} HTTP/1.1\r\n{self._headers}\r\n"
        body = self._request([head.encode()], 0)
        try:
            return json.loads(body)
        except ValueError:
            raise Error(f"{self._url} is not moed: {path} is not JSON") from None

    def post(self, path: str, parts: list[Any], size: int, etag: str | None) -> bytearray:
        """parts are the buffers of a safetensors body of size bytes. A layer whose tag is not etag
        raises CheckpointMismatch."""
        condition = f"If-Match: {etag}\r\n" if etag else ""
        head = (
            f"POST {self._address.prefix}{path} HTTP/1.1\r\n{self._headers}{condition}"
            f"Content-Type: application/x-safetensors\r\nContent-Length: {size}\r\n\r\n"
        )
        return self._request([head.encode(), *parts], size)

    def _request(self, parts: list[Any], size: int) -> bytearray:
        """Sends a request, and returns the body of its 200. It retries a 502, a 503 or a broken
        connection with growing pauses, until its patience runs out."""
        pause, first_failure = 0.0, None
        while True:
            try:
                status, body = self._exchange(parts, size)
            except (ProtocolError, ssl.SSLCertVerificationError) as cause:
                raise Error(f"{self._url}: {cause}") from None
            except OSError as cause:
                self.close()  # the other idle connections are likely to be dead too
                failure = Unavailable(f"cannot reach moed at {self._url}: {cause}")
            else:
                if status == 200:
                    return body
                if status == 412:
                    raise CheckpointMismatch(
                        f"{self._url} now serves other weights or settings than it did "
                        f"({message_of(status, body)}); to use them, load the model again or make "
                        "a new Client",
                        status,
                    )
                if status not in RETRIED:
                    raise Error(message_of(status, body), status)
                failure = Unavailable(message_of(status, body), status)

            patience = self._patience
            if not self._contacted:
                patience = min(patience, FIRST_CONTACT_SECONDS)
            if first_failure is None:  # at once: an idle connection may just have expired
                first_failure = time.monotonic()
            elif time.monotonic() - first_failure >= patience:
                raise failure
            time.sleep(pause * random.uniform(0.5, 1))
            pause = min(max(2 * pause, FIRST_PAUSE), LONGEST_PAUSE)

    def _exchange(self, parts: list[Any], size: int) -> tuple[int, bytearray]:
        """Sends a request once, and returns the status and body. The connection is kept if it can
        be."""
        connection = self._take()
        try:
            reply = connection.exchange(parts, size)
        except TimeoutError:
            if self._timeout is None:  # the kernel gave up on the connection
                raise
            raise Unavailable(f"{self._url} did not answer in {self._timeout:g} s") from None
        self._contacted = True
        if connection.reusable and reply[0] == 200:  # an error may have cut the upload short
            self._idle.append(connection)
        return reply

    def _take(self) -> Connection:
        """An idle connection, or else a new one."""
        if self._process != os.getpid():  # a forked child must not read its parent's replies
            self._process, self._idle = os.getpid(), []
        try:
            return self._idle.pop()
        except IndexError:
            return Connection(self._connect())

    def _connect(self) -> socket.socket:
        sock = self._address.connect(min(self._timeout or CONNECT_SECONDS, CONNECT_SECONDS))
        sock.settimeout(self._timeout)
        self.is_local = is_same_machine(sock)
        return sock
