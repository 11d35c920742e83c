"""Reads lists of hosts, as people write them for mpirun, for horovodrun and for Slurm."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from kvstore_hvd.plans.layout import even_spans

_HOST = re.compile(r"([\w.-]+)(?:\s*:\s*(\d+))?((?:\s+[\w-]+\s*=\s*\d+)*)", re.ASCII)
_SETTING = re.compile(r"([\w-]+)\s*=\s*(\d+)")
_SLOTS = "slots", "count", "cpu", "max_slots"  # the first that a line has is the one that counts
_MOST_SLOTS = 1 << 16


class HostEntry(NamedTuple):
    """One line of a list."""

    host: str
    slots: int | None


def lines_of(data: bytes) -> list[str]:
    return data.decode("utf-8-sig", "replace").splitlines()


def parse(lines: Iterable[str]) -> list[HostEntry]:
    """Raises ValueError, which names the line that it cannot read."""
    entries = []
    for number, line in enumerate(lines, 1):
        if not (text := " ".join(line.partition("#")[0].split())):
            continue
        found = _HOST.fullmatch(text)
        pairs = _SETTING.findall(found[3]) if found else []
        settings = {name.lower().replace("-", "_"): count for name, count in pairs}
        if not found or not settings.keys() <= set(_SLOTS):
            raise ValueError(
                f"cannot read line {number}, {line[:80]!r}. Give one host a line, in UTF-8: "
                "`host slots=4`, `host:4`, or its name once for each slot."
            )
        counts = [found[2], *map(settings.get, _SLOTS)]
        slots = next((int(count) for count in counts if count), None)
        if slots and slots > _MOST_SLOTS:
            raise ValueError(
                f"cannot use line {number}, {line[:80]!r}. Give at most {_MOST_SLOTS:,} slots."
            )
        entries.append(HostEntry(found[1], slots))
    return entries


def add_up(entries: Iterable[HostEntry], default: int = 1) -> dict[str, int]:
    """The slots of each host that has any, under the first spelling of its name."""
    spellings: dict[str, str] = {}
    slots: dict[str, int] = {}
    for name, count in entries:
        host = spellings.setdefault(name.lower(), name)
        slots[host] = slots.get(host, 0) + (default if count is None else count)
    return {host: count for host, count in slots.items() if count}


def from_file(entries: list[HostEntry], per_host: int | None, ranks: int) -> dict[str, int]:
    """A list of different names alone sets no limits, so the ranks are spread evenly over it."""
    slots = add_up(entries, per_host or 1)
    only_names = len(slots) == len(entries) and all(entry.slots is None for entry in entries)
    if per_host or not (slots and only_names):
        return slots
    shares = [stop - start for start, stop in even_spans(ranks, len(slots))]
    return add_up(map(HostEntry, slots, shares))


def from_script(entries: list[HostEntry], per_host: int | None) -> dict[str, int]:
    """As for horovodrun, a host whose slots are known counts once, however often it is printed."""
    counted: dict[object, HostEntry] = {}
    for line, (host, slots) in enumerate(entries):
        if slots is None and not per_host:
            counted[line] = HostEntry(host, 1)
        else:
            counted[host.lower()] = HostEntry(host, per_host if slots is None else slots)
    return add_up(counted.values())
