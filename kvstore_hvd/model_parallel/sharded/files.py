"""load_parameters and save_parameters of a sharded model, which hold one tensor at a time."""

from __future__ import annotations

import os
from typing import Any

import mxnet as mx
from mxnet.gluon import Block, Parameter
from mxnet.ndarray import NDArray

from kvstore_hvd import hooks, mxcompat
from kvstore_hvd.files import StrPath, open_atomically
from kvstore_hvd.hooks import Method, wrap
from kvstore_hvd.mxcompat import methods, params_reader
from kvstore_hvd.mxcompat.params_reader import Stored
from kvstore_hvd.mxcompat.params_writer import TensorChunk, write_params
from kvstore_hvd.params.placement import placement_of


def install() -> None:
    @wrap(Parameter, methods.LOAD_VALUE)
    def load(original: Method, own: Parameter, data: NDArray | Stored, *a: Any, **k: Any) -> None:
        """Reads a tensor when its turn comes."""
        original(own, data.read() if isinstance(data, Stored) else data, *a, **k)

    wrap(Block, "load_parameters")(load_parameters)
    wrap(Block, "save_parameters")(save_parameters)


def load_parameters(original: Method, block: Block, filename: StrPath, *a: Any, **k: Any) -> None:
    """Loads one tensor at a time.

    MXNet's own code matches the names, but is handed tensors that are still in the file.
    """
    stored = params_reader.index(os.fspath(filename)) if _has_shards(block) else None
    if stored is None:
        return original(block, filename, *a, **k)
    reason = "Leaves the tensors in the file, during load_parameters."
    with hooks.assigned(mx.nd, "load", lambda _: stored, reason):  # noqa: SIM117
        with hooks.assigned(mx.npx, "load", lambda _: stored, reason):
            original(block, filename, *a, **k)


def save_parameters(
    original: Method, block: Block, filename: StrPath, deduplicate: bool = False
) -> None:
    """Gathers and writes one tensor at a time."""
    named = mxcompat.named_parameters(block)
    if not _has_shards(block) or any(mxcompat.stype_of(p) != "default" for p in named.values()):
        return original(block, filename, deduplicate)
    if deduplicate:
        named = {name: p for p, name in {p: name for name, p in named.items()}.items()}
    values = ((name, mxcompat.saved_value(p).asnumpy()) for name, p in named.items())
    with open_atomically(filename) as file:
        write_params(file, list(named), (TensorChunk(name, one.shape, one) for name, one in values))


def _has_shards(block: Block) -> bool:
    return any(placement_of(p).shards for p in mxcompat.named_parameters(block).values())
