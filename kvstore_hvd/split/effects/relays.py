"""A stream that only rank 0 has, such as stdin, a pipe or a download, for all ranks to read."""

from __future__ import annotations

import io
from typing import Any

from kvstore_hvd.split.effects import meetings, roles

_BUFFER_BYTES = 1 << 20


def relayed(what: str, source: Any, start: bytes = b"", is_terminal: bool = False) -> Any:
    """`source` is a binary stream, of which only rank 0's is read. `start` comes before it."""
    return io.BufferedReader(_Relay(what, source, start, is_terminal), _BUFFER_BYTES)


class _Relay(io.RawIOBase):
    """Each read is a meeting. A thread cannot have one, so on the other ranks it finds the end."""

    def __init__(self, what: str, source: Any, start: bytes, is_terminal: bool) -> None:
        self.name = what
        self._source, self._start, self._is_terminal = source, io.BytesIO(start), is_terminal

    def readinto(self, buffer: Any, /) -> int:
        if count := self._start.readinto(buffer):
            return count

        def read() -> bytes:
            size = min(len(buffer), _BUFFER_BYTES)
            return getattr(self._source, "read1", self._source.read)(size)

        if roles.is_together():
            data = meetings.call(f"a read of {self.name}", read)
        else:
            data = read() if meetings.is_first() else b""
        buffer[: len(data)] = data
        return len(data)

    def readable(self) -> bool:
        return True

    def isatty(self) -> bool:
        return self._is_terminal

    def fileno(self) -> int:
        return self._source.fileno()

    def close(self) -> None:
        super().close()
        self._source.close()
