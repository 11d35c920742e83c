"""Turns a checkpoint into MXNet's own params file, with no ranks and no model."""

from __future__ import annotations

from pathlib import Path

import mxnet as mx

from kvstore_hvd.checkpoint import owners, reader
from kvstore_hvd.comm.group import Group
from kvstore_hvd.files import local_path, open_atomically
from kvstore_hvd.mxcompat.params_writer import TensorChunk, write_params


def export(path: Path, target: Path, net: str | None) -> int:
    """Returns the number of tensors. One at a time is in memory."""
    with reader.opened(Group.alone(), local_path(path)) as saved:
        content, prefix = saved.content, "" if net is None else f"{net}/"
        nets = content.get("nets", [""])
        if prefix not in nets:
            choices = ", ".join(one[:-1] for one in nets)
            advice = f"Choose one with --net: {choices}." if choices else "Leave out --net."
            raise ValueError(f"The checkpoint in {path} holds {len(nets)} net(s). {advice}")
        firsts = {name: name for name in content["parameters"]} | content.get("aliases", {})
        names = {
            name.removeprefix(prefix): first
            for name, first in firsts.items()
            if name.startswith(prefix) and f"weight/{first}" in saved.tensors
        }
        pieces = (_piece(saved, name, first) for name, first in names.items())
        numpy_shape = content.get("numpy_shape", mx.is_np_shape())
        with mx.np_shape(numpy_shape), open_atomically(target) as file:
            write_params(file, list(names), pieces)
    return len(names)


def _piece(saved: reader.Reader, label: str, name: str) -> TensorChunk:
    tensor = f"weight/{name}"
    if "statistic" in saved.content["parameters"][name]:
        return TensorChunk(label, saved.shape(tensor), owners.average(saved, name))
    if owners.places_of(saved, tensor):
        raise ValueError(
            f"Each rank had its own '{name}', and a params file holds one. Load the checkpoint on "
            "the ranks that saved it, and call save_parameters on the one that you want."
        )
    return TensorChunk(label, saved.shape(tensor), saved.read(tensor))
