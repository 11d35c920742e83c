"""What is a rank's own, such as running statistics or a head that no store trains.

A save takes nothing for replicated without looking. Ranks that offer the same box of the same
tensor compare checksums, and one writes it for all that agree. A rank that differs writes its own
as `own/<rank>/<tensor>`, unless a store trains that weight, which makes the difference a fault.
On the same ranks, each gets its own back. On others there is no rank to give it to, so statistics
are averaged, gradients are summed (gradients.py), and the rest is refused.
"""

from __future__ import annotations

import zlib
from typing import Any, NamedTuple

import numpy as np

from kvstore_hvd.checkpoint.folder import TensorPart
from kvstore_hvd.checkpoint.reader import Reader
from kvstore_hvd.checkpoint.training import TrainingState
from kvstore_hvd.comm import handshake
from kvstore_hvd.plans.row_shards import Region
from kvstore_hvd.plans.stalls import Ranks, name_ranks


class RankCopy(NamedTuple):
    """One rank's values of a tensor that other ranks offer too."""

    checksum: object
    peers: Ranks = ()  # those with which a store keeps it equal
    trained: bool = False
    edited: bool = False  # by the script, so that the next pass will send it to the peers


def divide(
    training: TrainingState, parts: dict[str, TensorPart]
) -> tuple[dict[str, TensorPart], dict[str, str]]:
    """What this rank writes, and where its values lie of each tensor in which the ranks differ."""
    group = training.group
    offers = group.gather_objects({n: (p.shape, p.dtype, p.boxes) for n, p in parts.items()})
    holders = {name: _holders(name, offers, group.rank) for name in parts}
    with handshake.failing_together(group):
        own = {n: _copy(training, n, parts[n]) for n, ranks in holders.items() if len(ranks) > 1}
    everyones = group.gather_objects(own)
    written, places = {}, {}
    with handshake.failing_together(group):
        for name, part in parts.items():
            if name not in own:
                written[name] = part
                continue
            copies = {group.ranks[rank]: everyones[rank][name] for rank in holders[name]}
            writers, rank = _writers(name, copies), group.ranks[group.rank]
            is_common = writers[rank] == next(iter(writers.values()))
            place = name if is_common else f"own/{group.ranks.index(writers[rank])}/{name}"
            if writers[rank] == rank:
                written[place] = part
            if len(set(writers.values())) > 1:
                places[name] = place
    return written, places


def is_same_layout(training: TrainingState, saved: Reader, layout: dict[str, int]) -> bool:
    """A collective call: whether each rank has the part that the one of its number has saved."""
    ranks, everyones = saved.content.get("ranks", []), training.group.gather_objects(layout)
    return len(ranks) == len(everyones) and all(
        own.items() <= theirs["layout"].items() for own, theirs in zip(everyones, ranks)
    )


def take_own(saved: Reader, rank: int) -> None:
    """Makes the opened checkpoint show this rank's own values under the common names."""
    record, content = saved.content["ranks"][rank], saved.content
    own = {name: saved.tensors[place] for name, place in record["tensors"].items()}
    saved.tensors = {**saved.tensors, **own}
    content.update(record["trainers"], extra=record.get("extra", content["extra"]))
    for name, facts in record["parameters"].items():
        content["parameters"][name].update(facts)


def places_of(saved: Reader, tensor: str) -> list[str]:
    """Where each rank's values lie, if the ranks differed in this tensor."""
    records = saved.content.get("ranks", [])
    return [record["tensors"][tensor] for record in records if tensor in record["tensors"]]


def average(saved: Reader, name: str, box: Region | None = None) -> np.ndarray:
    """Of a running statistic, over all ranks and their devices."""
    tensors = statistic_names(name, saved.content["parameters"][name]["statistic"])
    places = [place for tensor in tensors for place in places_of(saved, tensor) or [tensor]]
    total = sum(saved.read(place, box).astype("float64") for place in places)
    return np.asarray(total / len(places), saved.tensors[tensors[0]]["dtype"])


def statistic_names(name: str, devices: int) -> list[str]:
    return [f"weight/{name}", *(f"device{number}/{name}" for number in range(1, devices))]


def own_in_optimizer(saved: Reader, prefix: str) -> str | None:
    """Something in which the ranks' optimizers differed."""
    common = saved.content[f"{prefix}trainer"]
    for record in saved.content.get("ranks", []):
        for tensor in record["tensors"]:
            if tensor.startswith((f"{prefix}state/", f"{prefix}attribute/")):
                return f"the optimizer's {tensor}"
        for name, facts in record["parameters"].items():
            if facts.keys() & {f"{prefix}updates", f"{prefix}has_state"}:
                return f"the number of updates of '{name}'"
        for role, described in record["trainers"].get(f"{prefix}trainer", {}).items():
            for name, tree in _attributes(described).items():
                if repr(tree) != repr(_attributes(common.get(role)).get(name)):
                    return f"the {role}'s {name}"
    return None


def _attributes(described: Any) -> dict[str, object]:
    return described.get("attributes", {}) if isinstance(described, dict) else {}


def _holders(name: str, offers: list[dict[str, Any]], own_rank: int) -> list[int]:
    found = {rank: offer[name] for rank, offer in enumerate(offers) if name in offer}
    if len({(shape, dtype) for shape, dtype, _ in found.values()}) > 1:
        return list(found)  # these are no parts of one whole
    return [rank for rank, offer in found.items() if offer == found[own_rank]]


def _copy(training: TrainingState, tensor: str, part: TensorPart) -> RankCopy:
    crc = 0
    for chunk in part.chunks():
        crc = zlib.crc32(np.ascontiguousarray(chunk).reshape(-1).data, crc)
    checksum, name = (part.shape, part.dtype, crc), tensor.removeprefix("weight/")
    state = training.state_of(name) if name != tensor and name in training.parameters else None
    if state is None:
        return RankCopy(checksum)
    syncs = list(state.syncs.items())
    peers = tuple({rank for sync, _ in syncs for rank in sync.group.ranks})
    edited = any(place in sync.edits for sync, place in syncs)
    return RankCopy(checksum, peers, bool(state.gradients), edited)


def _writers(tensor: str, copies: dict[int, RankCopy]) -> dict[int, int]:
    """For each rank, the first that has the values which it will train on."""
    if len({copy.checksum for copy in copies.values()}) == 1:
        return dict.fromkeys(copies, next(iter(copies)))
    sources = {rank: rank for rank in copies}
    reached: set[int] = set()
    for editor in (rank for rank, copy in copies.items() if copy.edited):
        due = {editor} - reached
        while due:  # an edit spreads from peer to peer, along all the axes of a mesh
            reached |= due
            sources.update(dict.fromkeys(due, editor))
            due = {peer for rank in due for peer in copies[rank].peers if peer in copies} - reached
    firsts: dict[object, int] = {}
    writers = {rank: firsts.setdefault(copies[s].checksum, s) for rank, s in sources.items()}
    for rank, copy in copies.items():
        odd = [
            peer for peer in sorted(copy.peers) if writers.get(peer, writers[rank]) != writers[rank]
        ]
        if odd and copy.trained:
            raise RuntimeError(
                f"The replicas have drifted apart: '{tensor.removeprefix('weight/')}' on "
                f"{name_ranks(odd)} differs from rank {rank}'s. Nothing has been saved. Look for "
                "code that writes to it in place on some ranks only, or that draws random numbers. "
                "To go on from rank 0's values, call kvstore_hvd.broadcast_parameters first."
            )
    return writers
