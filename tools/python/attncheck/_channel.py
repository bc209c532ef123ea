"""The worker's end of tools/adapters/channel.h."""

import fcntl
import json
import os
import select
import socket
import struct
from collections.abc import Sequence
from typing import Any

from attncheck._arrays import Packed
from attncheck._pages import new_pages

PROTOCOL = 1
SIZES = struct.Struct("=QQ")
WORKER_SOCKET = 3
# Out of the way of a kernel that writes to descriptors by number.
HIGH_DESCRIPTOR = 100

Header = dict[str, Any]
# May be sent any number of times before a reply.
COMPILING = {"compiling": True}


class Channel:
    """Receiving and sending raise ConnectionError once the program has gone."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection

    def receive(self) -> tuple[Header, memoryview]:
        header_size, payload_size = SIZES.unpack(self._fill(memoryview(bytearray(SIZES.size))))
        header = self._fill(memoryview(bytearray(header_size)))
        return json.loads(bytes(header)), self._fill(new_pages(payload_size))

    def send(self, header: Header, payload: Sequence[memoryview] = ()) -> None:
        text = json.dumps(header, ensure_ascii=False).encode(errors="replace")
        start = SIZES.pack(len(text), sum(part.nbytes for part in payload)) + text
        for part in (memoryview(start), *payload):
            self._connection.sendall(part, socket.MSG_NOSIGNAL)

    def has_message(self) -> bool:
        """Or has been closed."""
        poller = select.poll()
        poller.register(self._connection, select.POLLIN)
        return bool(poller.poll(0))

    def _fill(self, memory: memoryview) -> memoryview:
        done = 0
        while done < len(memory):
            count = self._connection.recv_into(memory[done:])
            if count == 0:
                raise ConnectionError("the program has ended")
            done += count
        return memory


def inherited_channel() -> Channel:
    """In a process that the program started."""
    descriptor = fcntl.fcntl(WORKER_SOCKET, fcntl.F_DUPFD_CLOEXEC, HIGH_DESCRIPTOR)
    os.close(WORKER_SOCKET)
    return Channel(socket.socket(fileno=descriptor))


class Parcel:
    """Tensors that are laid one after another for sending."""

    # Of the widest element.
    ALIGNMENT = 8

    def __init__(self, start: memoryview) -> None:
        self.parts = [start]
        self.entries: list[Header] = []

    def add(self, name: str, packed: Packed) -> None:
        size = sum(part.nbytes for part in self.parts)
        padding = -size % self.ALIGNMENT
        self.entries.append(
            {"name": name, "dtype": packed.dtype, "shape": packed.shape, "begin": size + padding}
        )
        self.parts += [memoryview(bytes(padding)), packed.memory]
