"""One kept-alive HTTP/1.1 connection.

A model calls once per layer for every token, and http.client would take longer over the headers
than the daemon takes over a small layer.
"""

import ipaddress
import re
import socket
import ssl
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

MAX_HEAD = 1 << 16
SMALL_BODY = 1 << 16  # up to here, a copy costs less than another system call

STATUS = re.compile(rb"HTTP/1\.[01] (\d{3})")
LENGTH = re.compile(rb"\r\ncontent-length:\s*(\d+)")
CHUNKED = re.compile(rb"\r\ntransfer-encoding:\s*chunked")
CLOSING = re.compile(rb"^http/1\.0|\r\nconnection:\s*close")


class ProtocolError(Exception):
    """The peer does not speak HTTP, so trying again cannot help."""


class Address:
    """Where a URL leads: http://HOST:PORT/PREFIX, https://..., HOST:PORT or unix:PATH."""

    def __init__(self, url: str, tls: ssl.SSLContext | None) -> None:
        parts = urlsplit(url if "://" in url or url.startswith("unix:") else f"http://{url}")
        self.unix_path = parts.path if parts.scheme == "unix" else None
        if not self.unix_path and (parts.scheme not in ("http", "https") or not parts.hostname):
            raise ValueError(f"{url!r} is not http://HOST:PORT, https://HOST:PORT or unix:PATH")
        if parts.username:
            raise ValueError("give the key as api_key or MOED_API_KEY, not in the URL")
        self.tls = (tls or ssl.create_default_context()) if parts.scheme == "https" else None
        self.host = parts.hostname or "localhost"
        self.port = parts.port or (443 if self.tls else 80)
        self.authority = parts.netloc or "localhost"
        self.prefix = "" if self.unix_path else parts.path.rstrip("/")

    def connect(self, timeout: float) -> socket.socket:
        if self.unix_path:
            with socket.socket(socket.AF_UNIX) as sock:
                sock.connect(self.unix_path)
                return sock.dup()
        sock = socket.create_connection((self.host, self.port), timeout)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return self.tls.wrap_socket(sock, server_hostname=self.host) if self.tls else sock


def is_same_machine(sock: socket.socket) -> bool:
    """Whether a connected socket's peer is on this machine: by a Unix socket, by loopback, or at
    the address that this end has."""
    if sock.family not in (socket.AF_INET, socket.AF_INET6):
        return True
    peer = sock.getpeername()[0]
    return peer == sock.getsockname()[0] or ipaddress.ip_address(peer).is_loopback


class Connection:
    """For one thread at a time. After an exception it can only be closed."""

    def __init__(self, sock: socket.socket) -> None:
        self.reusable = True
        self._socket = sock
        self._unread = b""

    def close(self) -> None:
        self._socket.close()

    __del__ = close

    def exchange(self, parts: list[Any], size: int) -> tuple[int, bytearray]:
        """Sends a request's buffers, of about size bytes. Returns the reply's status and body."""
        # A server may refuse a request by its headers and hang up; its reply is still there.
        with suppress(ConnectionError, ssl.SSLEOFError):
            for part in [b"".join(parts)] if size <= SMALL_BODY else parts:
                self._socket.sendall(part)
        head = self._read_through(b"\r\n\r\n")
        status = STATUS.match(head)
        if not status:
            raise ProtocolError(f"the reply is not HTTP: {head[:40]!r}")
        head = head.lower()
        self.reusable = not CLOSING.search(head)
        if length := LENGTH.search(head):
            return int(status[1]), self._read(int(length[1]))
        return int(status[1]), self._read_chunks() if CHUNKED.search(head) else self._read_rest()

    def _read_through(self, end: bytes) -> bytes:
        """Reads up to and including end, and returns the bytes before it."""
        while end not in self._unread:
            if len(self._unread) > MAX_HEAD:
                raise ProtocolError(f"the reply is not HTTP: {self._unread[:40]!r}")
            more = self._socket.recv(MAX_HEAD)
            if not more:
                raise ConnectionResetError("the connection closed before the reply")
            self._unread += more
        text, _, self._unread = self._unread.partition(end)
        return text

    def _read(self, size: int) -> bytearray:
        start, self._unread = self._unread[:size], self._unread[size:]
        if len(start) == size:
            return bytearray(start)
        body = bytearray(size)
        body[: len(start)] = start
        rest = memoryview(body)[len(start) :]
        while rest:
            count = self._socket.recv_into(rest)
            if not count:
                raise ConnectionResetError("the connection closed during the reply")
            rest = rest[count:]
        return body

    def _read_chunks(self) -> bytearray:
        """Reads a body that has Transfer-Encoding: chunked."""
        body = bytearray()
        while size := int(self._read_through(b"\r\n").partition(b";")[0], 16):
            body += self._read(size)
            self._read_through(b"\r\n")
        while self._read_through(b"\r\n"):  # trailers
            pass
        return body

    def _read_rest(self) -> bytearray:
        """Reads a body that ends when the connection closes."""
        self.reusable = False
        body = bytearray(self._unread)
        while more := self._socket.recv(MAX_HEAD):
            body += more
        return body
