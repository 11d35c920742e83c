"""Checks that the ranks of a pipeline are working on one batch.

The first stage reads the inputs and the last the labels. If each has shuffled by itself, inputs
meet other samples' labels, and nothing is learnt. Most scripts give every rank the whole batch, so
what a rank does not read shows which batch it has. A rank may pass None for that instead.
"""

from __future__ import annotations

from mxnet.ndarray import NDArray

from kvstore_hvd import mxcompat
from kvstore_hvd.comm.group import Group
from kvstore_hvd.data_parallel.drift import fingerprint

_REMEDY = (
    "Give all stages the same batch: use DistributedSampler(data, mesh.data), or seed NumPy by "
    "mesh.data.rank. Pass None for what a stage does not read, if that is meant to differ."
)


def check_training_batch(group: Group, last_rank: int, inputs: object, labels: object) -> None:
    """Either part will do, since the other may be augmented at random, or be a placeholder."""
    if group.size == 1:
        return
    is_end = group.rank in (0, last_rank)
    found = group.gather_objects((_digest(inputs), _digest(labels)) if is_end else ([], []))
    first, last = found[0], found[last_rank]
    matches = [one == other for one, other in zip(first, last) if one and other]
    if last[1] and matches and not any(matches):
        raise ValueError(
            f"Ranks {group.ranks[0]} and {group.ranks[last_rank]} gave the Pipeline different "
            f"batches, so its inputs would meet other samples' labels. {_REMEDY}"
        )


def check_inputs(group: Group, inputs: object) -> None:
    """Every rank gets the predictions for the first one's inputs."""
    if group.size == 1:
        return
    first, *others = group.gather_objects(_digest(inputs))
    for rank, other in zip(group.ranks[1:], others):
        if other and other != first:
            raise ValueError(
                f"Ranks {group.ranks[0]} and {rank} gave the Pipeline different batches, so the "
                f"second would get predictions for other samples than its own. {_REMEDY}"
            )


def _digest(given: object) -> list[int]:
    arrays = given if isinstance(given, (list, tuple)) else [given]
    return [fingerprint(mxcompat.legacy(a)) for a in arrays if isinstance(a, NDArray) and a.size]
