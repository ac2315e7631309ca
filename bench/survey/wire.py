"""Requests over a bare socket, and what the same bytes cost with no server behind it."""

import multiprocessing
import socket
import time
from collections.abc import Callable
from statistics import median

FEWEST_RUNS = 3


def timings(action: Callable[[], object], seconds: float) -> list[float]:
    """In milliseconds, after one run to warm up."""
    action()
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < FEWEST_RUNS or time.perf_counter() < end:
        start = time.perf_counter()
        action()
        times.append((time.perf_counter() - start) * 1e3)
    return times


def milliseconds(action: Callable[[], object], seconds: float) -> float:
    return median(timings(action, seconds))


def message(path: str, headers: str = "", body: bytes = b"") -> bytes:
    start = f"{'POST' if body else 'GET'} {path} HTTP/1.1\r\nHost: localhost\r\n"
    return f"{start}{headers}Content-Length: {len(body)}\r\n\r\n".encode() + body


def receive(peer: socket.socket, room: memoryview) -> None:
    while room:
        if not (count := peer.recv_into(room)):
            raise EOFError
        room = room[count:]


class Wire:
    """A connection that does no more than it must. It keeps the last reply's head and body."""

    def __init__(self, port: int) -> None:
        self.socket = socket.create_connection(("127.0.0.1", port))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.head, self.body = b"", memoryview(b"")
        self._room = memoryview(bytearray())

    def exchange(self, request: bytes) -> None:
        self.socket.sendall(request)
        self.head, _, first = self.socket.recv(4096).partition(b"\r\n\r\n")
        if not self.head.startswith(b"HTTP/1.1 200"):
            raise SystemExit(f"moed answered {first!r}")
        size = int(self.head.partition(b"\nContent-Length: ")[2].partition(b"\r")[0])
        if size > len(self._room):
            self._room = memoryview(bytearray(2 * size))
        self.body = self._room[:size]
        self.body[: len(first)] = first
        receive(self.socket, self.body[len(first) :])

    def bare_milliseconds(self, request: bytes, seconds: float) -> float:
        """The last exchange again, with a process that only reads and writes the bytes. Only
        the last third of the runs count, since a new connection's buffers have yet to grow."""
        reply = self.head + b"\r\n\r\n" + self.body
        with socket.create_server(("127.0.0.1", 0)) as listener:
            echo = multiprocessing.get_context("fork").Process(
                target=answer, args=(listener, len(request), reply), daemon=True
            )
            echo.start()
            wire = Wire(listener.getsockname()[1])
        with wire.socket:
            times = timings(lambda: wire.exchange(request), seconds)
            echo.kill()
            echo.join()
        return median(times[-(len(times) // 3) :])


def answer(listener: socket.socket, request_size: int, reply: bytes) -> None:
    peer, _ = listener.accept()
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    room = memoryview(bytearray(request_size))
    while True:
        receive(peer, room)
        peer.sendall(reply)
