"""Makes whole lines of what a launcher has cut up, and reads the ranks' events in them.

mpirun passes on each rank's output in pieces, and puts a tag before each piece. A rank's events
(rank.py) travel in the same stream, as JSON behind a mark that is new for each start. Only those
decide what `launch` does. The last line of a traceback is read only to quote it as the cause.
"""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterator
from typing import Any

# How Open MPI, and Horovod under Gloo, mark each piece of a rank's output, with or without a time.
_TIME = rb"(?:\w{3} \w{3} [ \d]\d \d\d:\d\d:\d\d \d{4})?"
_TAG = re.compile(_TIME + rb"(\[(?:[\w.@-]+,)?\d+\]<std(?:out|err)>:)")
_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\n|\r)")
# The last line of a Python traceback. A script may fail before it has made the store.
_EXCEPTION = re.compile(rb"[\w.]*(Error|Exception|Interrupt)\b")


class Lines:
    """One stream of the launcher's. A rank's unfinished line waits while other ranks' pass."""

    def __init__(self) -> None:
        self._tail = b""
        self._speaker = b""  # the tag of the rank whose line is being read; empty for the launcher
        self._unfinished: dict[bytes, bytes] = {}

    def feed(self, data: bytes) -> Iterator[bytes]:
        data, self._tail = self._tail + data, b""
        # A tag may be cut in two, so nothing is read beyond the last end of a line.
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        data, self._tail = data[:end], data[end:]
        for line in _LINE.findall(data):
            self._take(line)
            whole = self._unfinished.pop(self._speaker)
            if whole.endswith(b"\n"):
                self._speaker = b""
            yield whole

    def rest(self) -> Iterator[bytes]:
        self._take(self._tail)
        yield from (line + b"\n" for line in self._unfinished.values() if line)

    def _take(self, text: bytes) -> None:
        start = 0
        for tag in _TAG.finditer(text):
            self._append(text[start : tag.start()])
            self._speaker, start = tag[1], tag.end()
            self._unfinished.setdefault(self._speaker, tag[0])
        self._append(text[start:])

    def _append(self, piece: bytes) -> None:
        self._unfinished[self._speaker] = self._unfinished.get(self._speaker, b"") + piece


class JobState:
    """What the events of one start have said."""

    def __init__(self, mark: str, has_one_voice: bool = False) -> None:
        self.hosts: list[str] = []  # for each rank that has started, its host's own name
        self.cause = ""
        self.is_ending = False  # whether a rank has given the job up
        self.have_ranks_met = False
        self.listening_sizes: set[int] = set()  # of the stores that `preempted` was called on
        self.has_settled = False  # whether it has been called for some minutes
        self.has_stopped_to_grow = False  # whether it was true because we had asked
        self._has_seen_signal = False  # whether it was true because of a signal
        self._is_signalled = False
        self.status = 0  # of the first rank that has failed
        self.first_end = ""  # which rank that was, and how it ended
        self.have_all_failed = False  # under --split, where rank 0 then speaks for them
        self._mark, self._has_one_voice = mark.encode(), has_one_voice

    @property
    def is_preempted(self) -> bool:
        """A job that is saving in order to grow will not call `preempted` again."""
        return self._has_seen_signal or (self.has_stopped_to_grow and self._is_signalled)

    def read(self, line: bytes) -> bytes:
        """Returns what the user is to see of the line."""
        text, is_event, record = line.partition(self._mark)
        words = _TAG.sub(b"", text).strip()
        if not self.cause and b"<stdout>:" not in text and _EXCEPTION.match(words):
            self.cause = text.decode(errors="replace").strip()
        if not is_event:
            return line
        try:
            self._note(json.loads(record))
        except ValueError:  # the launcher has cut it short, or has put words of its own in it
            return line
        if self._has_one_voice:  # which may be in the middle of a line
            return text
        # MPICH's tag is a number in brackets.
        return text + b"\n" if words.strip(b"[0123456789]") else b""

    def ending(self, status: int) -> str:
        return f"status {status}: {self.cause}".rstrip(": ")

    def _note(self, record: dict[str, Any]) -> None:
        event, status = record["event"], record.get("status", 0)
        if event == "started":
            self.hosts.append(record["host"])
        elif event == "preempted":
            self._has_seen_signal = True
        elif event == "signalled":
            # After a failure, the signal is the launcher's own, which ends the other ranks.
            self._is_signalled |= not (self.status or self.is_ending)
        elif event == "met":
            self.have_ranks_met = True
        elif event == "listening":
            self.listening_sizes.add(int(record["text"]))
        elif event == "settled":
            self.has_settled = True
        elif event == "stopping to grow":
            self.has_stopped_to_grow = True
        elif event == "all failed":
            self.have_all_failed = True
        elif event == "failed":
            self.is_ending = True
            self.cause = self.cause or record["text"].partition("\n")[0]
        elif status:
            how = f"was killed by signal {-status}" if status < 0 else "has failed"
            self.first_end = self.first_end or f"rank {record['rank']} {how}"
            self.cause = self.cause or self.first_end
            self.status = self.status or status


def say(text: str) -> None:
    print(f"kvstore-hvd launch: {text}", file=sys.stderr, flush=True)
