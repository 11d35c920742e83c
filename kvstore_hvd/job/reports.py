"""What a job tells about itself at its end: a table of the ranks' times, and a trace."""

from __future__ import annotations

import json
import operator
import os
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kvstore_hvd.comm.group import Group
from kvstore_hvd.files import local_path, write_atomically
from kvstore_hvd.native import clock
from kvstore_hvd.options import switch_variable
from kvstore_hvd.process import log

_TABLE, _TRACE = "KVSTORE_HVD_STATS", "KVSTORE_HVD_TRACE"
_NOTICEABLE = 0.1  # of the job's time


class Row(NamedTuple):
    """One rank's figures."""

    host: str
    steps: int
    waiting: float
    sums: float
    updates: float
    bytes_sent: int


class Reports:
    """Rank 0's variables decide what is written."""

    def __init__(self, rank: int) -> None:
        self._table = bool(switch_variable(_TABLE))
        name = os.environ.get(_TRACE, "").strip()
        self._file = local_path(name).absolute() if name else None
        if self._file and rank == 0 and (self._file.is_dir() or not self._file.parent.is_dir()):
            raise ValueError(f"{_TRACE} must name a file in a folder that exists, not {name!r}.")
        if self._file:
            clock.start_trace()
        self._start, self._before = time.monotonic(), clock.seconds()

    def write(self, world: Group) -> None:
        """A collective call."""
        waiting, sums, updates = map(operator.sub, clock.seconds(), self._before)
        records, events = world.collective_log, clock.take_events()
        row = Row(
            world.hosts[world.rank], records.steps, waiting, sums, updates, records.bytes_sent
        )
        table, trace = world.broadcast_object((self._table, bool(self._file)), 0)
        end = (
            time.monotonic()
        )  # the ranks have just met, which sets their clocks against each other
        rows = world.gather_objects(row) if table else []
        everyones = world.gather_objects((end, events)) if trace else []
        if world.rank == 0 and rows:
            log.trace(format_table(rows, end - self._start))
        if world.rank == 0 and self._file:
            bars = [
                bar
                for rank, (their_end, theirs) in enumerate(everyones)
                for bar in _bars(rank, theirs, end - their_end - self._start + 1)
            ]
            write_atomically(self._file, json.dumps({"traceEvents": bars}).encode())


def format_table(rows: Sequence[Row], elapsed: float) -> str:
    lines = [
        f"kvstore_hvd: seconds on each rank, in a job of {elapsed:.1f} s",
        f"{'rank':>5}{'steps':>9}{'waiting':>10}{'sums':>10}{'updates':>10}{'MB sent':>11}  host",
    ]
    for rank, row in enumerate(rows):
        times = "".join(f"{one:10.2f}" for one in (row.waiting, row.sums, row.updates))
        lines.append(f"{rank:5}{row.steps:9}{times}{row.bytes_sent / 1e6:11.1f}  {row.host}")
    # Horovod's allreduce does not tell waiting from summing.
    held_up = [row.waiting + row.sums for row in rows]
    slowest = held_up.index(min(held_up))
    lost = (sum(held_up) - len(rows) * held_up[slowest]) / max(len(rows) - 1, 1)
    if lost > _NOTICEABLE * elapsed:
        lines.append(f"The others waited for rank {slowest}, {lost:.1f} s each on average.")
        lines.append(
            "If it is slower, --balance or DistributedLoader(balance=True) gives it fewer samples."
        )
    else:
        lines.append("No rank held up the others.")
    return "\n".join(lines)


def _bars(rank: int, events: Sequence[clock.Event], shift: float) -> Iterator[dict[str, object]]:
    """In Chrome's trace event format, where the bars of one thread must not overlap."""
    yield {"ph": "M", "name": "process_name", "pid": rank + 1, "args": {"name": f"rank {rank}"}}
    lanes: dict[str, dict[int, float]] = {}  # for each track, until when its threads are busy
    for track, name, begin, end in sorted(events, key=lambda event: event.begin):
        own = lanes.setdefault(track, {})
        lane = next((lane for lane, until in own.items() if until <= begin), None)
        place = {"pid": rank + 1, "tid": lane or 1000 * (rank + 1) + sum(map(len, lanes.values()))}
        if lane is None:
            yield {"ph": "M", "name": "thread_name", **place, "args": {"name": track}}
        own[place["tid"]] = end
        times = {"ts": round((begin + shift) * 1e6, 3), "dur": round((end - begin) * 1e6, 3)}
        yield {"ph": "X", "cat": track, "name": name, **place, **times}
