"""A DNS server on loopback for which every name has both loopback addresses, IPv4 and IPv6."""

import socket
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from socketserver import DatagramRequestHandler, UDPServer

A, AAAA = 1, 28
ADDRESSES = {A: socket.inet_aton("127.0.0.1"), AAAA: socket.inet_pton(socket.AF_INET6, "::1")}


class Answer(DatagramRequestHandler):
    def handle(self) -> None:
        """A query is a 12-byte header, a name that ends with a zero, a type and a class."""
        query = self.rfile.read()
        end_of_name = query.index(0, 12) + 1
        [kind] = struct.unpack_from("!H", query, end_of_name)
        address = ADDRESSES[kind]

        no_error, name_in_question, internet, seconds_to_live = 0x8180, 0xC00C, 1, 60
        header = query[:2] + struct.pack("!5H", no_error, 1, 1, 0, 0)  # one question, one answer
        record = struct.pack(
            "!3HIH", name_in_question, kind, internet, seconds_to_live, len(address)
        )
        self.wfile.write(header + query[12 : end_of_name + 4] + record + address)


@contextmanager
def dual_stack_name_server() -> Iterator[int]:
    """Yields its UDP port."""
    with UDPServer(("127.0.0.1", 0), Answer) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()
