"""A Pipeline's parameters, to and from the file of the same blocks as one Sequential."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from kvstore_hvd import files, mxcompat
from kvstore_hvd.comm import handshake
from kvstore_hvd.model_parallel.pipeline.stages import Stages
from kvstore_hvd.mxcompat.params_reader import Stored
from kvstore_hvd.mxcompat.params_writer import TensorChunk, write_params

_PIECE_LENGTH = 1 << 20


def load(
    stages: Stages,
    saved: Mapping[str, NDArray | np.ndarray | Stored],
    source: str,
    allow_missing: bool,
    ignore_extra: bool,
    **options: Any,
) -> None:
    """Every rank checks the names of all stages, so that all raise the same error."""
    keys = {key[4:] if key.startswith(("arg:", "aux:")) else key: key for key in saved}
    known = stages.names
    if not (mxcompat.MXNET_2 or any("." in name for name in keys)):  # as `export` names them
        known = {parameter.name: parameter for parameter in stages.holders}
    found = {known[name]: key for name, key in keys.items() if name in known}
    for name, parameter in known.items():
        if parameter not in found and not allow_missing:
            raise ValueError(
                f"'{name}' is missing in {source}. To skip it, set allow_missing=True."
            )
    for name in keys:
        if name not in known and not ignore_extra:
            raise ValueError(
                f"'{name}' is in {source}, but not in the model. To skip it, set ignore_extra=True."
            )
    for parameter in filter(found.__contains__, stages.own):
        value = saved[found[parameter]]
        if isinstance(value, Stored):
            value = value.read()
        elif isinstance(value, np.ndarray):
            value = mx.nd.array(value, dtype="float32" if value.dtype == float else value.dtype)
        mxcompat.load_value(parameter, mxcompat.in_gluon_class(value), **options)


def save(stages: Stages, path: str, deduplicate: bool) -> None:
    """The first rank writes each piece as it comes, so no rank holds another's stage."""
    group, named = stages.group, stages.names
    handshake.meet(group, "Pipeline.save_parameters()", deduplicate=deduplicate)
    missing = [name for name, p in named.items() if p in stages.own and not mxcompat.data_of(p)]
    if names := [name for theirs in group.gather_objects(missing) for name in theirs]:
        raise RuntimeError(
            f"'{names[0]}' has no values to save yet. Initialize the Pipeline and, if shapes "
            "are deferred, run it once."
        )
    if deduplicate:  # Gluon keeps the last name
        named = {name: p for p, name in {p: name for name, p in named.items()}.items()}
    pieces = (piece for item in named.items() for piece in _pieces(stages, *item))
    with handshake.failing_together(group):
        try:
            if group.rank == 0:
                with files.open_atomically(path) as file:
                    write_params(file, list(named), pieces)
        finally:
            for _ in pieces:  # the others go on sending, even if the writing has failed
                pass


def _pieces(stages: Stages, name: str, parameter: Parameter) -> Iterator[TensorChunk]:
    group, holder = stages.group, stages.holders[parameter][0]
    own = _own_pieces(name, parameter) if group.rank == holder else iter(())
    if holder == 0:
        yield from own
        return
    while piece := group.broadcast_object(next(own, None), holder):
        yield piece


def _own_pieces(name: str, parameter: Parameter) -> Iterator[TensorChunk]:
    whole = mxcompat.legacy(mxcompat.saved_value(parameter))
    whole = whole if whole.stype == "default" else whole.tostype("default")
    length = math.prod(whole.shape)
    if length <= _PIECE_LENGTH:
        yield TensorChunk(name, whole.shape, whole.asnumpy())
        return
    for start in range(0, length, _PIECE_LENGTH):
        yield TensorChunk(
            name, whole.shape, whole.reshape(-1)[start : start + _PIECE_LENGTH].asnumpy()
        )
