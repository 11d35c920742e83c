"""Which GPU each rank of a host takes under `--split`."""

from __future__ import annotations

from collections.abc import Sequence


def choose(settings: Sequence[str | None], rank: int, is_scheduled: bool) -> str:
    """CUDA_VISIBLE_DEVICES for one of a host's ranks, given the value that each of them has.

    Ranks with the same list divide it in order, and one that is left over gets no GPU. A scheduler
    that shows each rank only its own GPU may call them all 0, so under one a single GPU stays.
    """
    lists = [_entries(setting) for setting in settings]
    own = lists[rank]
    turn = lists[:rank].count(own)
    if own is None:
        return str(turn)
    if is_scheduled and len(own) == 1:
        return own[0]
    return own[turn] if turn < len(own) else ""


def fault(counts: Sequence[int], hosts: Sequence[str]) -> str | None:
    """Why a job whose ranks see these numbers of GPUs cannot run."""
    if max(counts) > 1:
        return (
            "CUDA had started before --split could give each rank its own GPU. Keep sitecustomize "
            "and other start-up code from using it."
        )
    if min(counts) == max(counts):
        return None
    host = hosts[counts.index(0)]
    there = [count for count, name in zip(counts, hosts) if name == host]
    return (
        f"--split gives each rank a GPU of its own, but the {len(there)} ranks on {host} have "
        f"{sum(there)} between them. Start fewer ranks there, list more GPUs in "
        "CUDA_VISIBLE_DEVICES, or set it to nothing to train on CPUs."
    )


def _entries(setting: str | None) -> list[str] | None:
    """As in CUDA, the list ends at an entry that names no GPU, such as -1."""
    if setting is None:
        return None
    entries = []
    for entry in map(str.strip, setting.split(",")):
        if not (entry.isdecimal() or entry.startswith(("GPU-", "MIG-"))):
            break
        entries.append(entry)
    return entries
