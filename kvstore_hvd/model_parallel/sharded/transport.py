"""Queues the gathers of weights and the sums of gradients, in shared memory or by Horovod.

Nothing here waits. Every rank must queue the same loads and sums, in the same order.
"""

from __future__ import annotations

from collections.abc import Sequence

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from kvstore_hvd import mxcompat
from kvstore_hvd.comm.group import Group, OutputBuffer
from kvstore_hvd.job import host
from kvstore_hvd.model_parallel.sharded.whole import Whole
from kvstore_hvd.native.arena import Form
from kvstore_hvd.native.packing import Copies, Copy
from kvstore_hvd.native.paging import Action, Entry, Lane, Room
from kvstore_hvd.native.passes import board_row_bytes
from kvstore_hvd.options import Options
from kvstore_hvd.params.provenance import zero


class Transport:
    """Making one is a collective call."""

    def __init__(self, group: Group, name: str, options: Options) -> None:
        self.room, self._group, self._name = Room(), group, name
        self._scale = 1 / group.size if options.average else 1
        found = host.connect(group) if options.shared_memory and group.one_host else ""
        self._has_boards = isinstance(found, host.Host)
        # A backward pass queues all its loads before its first sum, so each kind needs a lane.
        if isinstance(found, host.Host):
            arrays = found.joint([Form((group.size, board_row_bytes()), np.dtype("uint8"))] * 2)
        else:
            arrays = [mx.nd.zeros(1, mx.cpu()) for _ in range(2)]
        self.loads, self._sums = (Lane(one, True, group.rank, group.size) for one in arrays)

    def load(self, wholes: Sequence[Whole], gradients: Sequence[Whole] = ()) -> None:
        """Gathers the weights once there is room, and gives the `gradients` memory with them."""
        self._write_back_from_devices(wholes)
        weights = [whole.entry for whole in wholes]
        entries = [*weights, *(Entry(whole.gradient) for whole in gradients)]
        if self._shares_memory(wholes):
            self._record("weights", sum(whole.weight.bytes for whole in wholes) // self._group.size)
            self.room.queue(Action.LOAD, entries, self.loads)
            return
        lane = self.loads._replace(has_board=False)
        self.room.queue(Action.LOAD, entries, lane)
        for whole in wholes:
            self._allgather(whole)
        self.room.queue(Action.NOTE_VALUES, weights, lane)

    def sum(self, wholes: Sequence[Whole], shards: Sequence[NDArray], adds: Sequence[bool]) -> None:
        """Puts this rank's part of each summed gradient into its shard, and frees the gradient."""
        if not wholes:
            return
        entries = list(map(Entry, (whole.gradient for whole in wholes), shards, adds))
        if self._shares_memory(wholes):
            self._record("gradients", sum(whole.gradient.bytes for whole in wholes))
            self.room.queue(Action.SUM, entries, self._sums, self._scale)
            return
        self.room.queue(Action.SEND, [Entry(whole.gradient) for whole in wholes])
        for whole, shard, is_added in zip(wholes, shards, adds):
            self._reduce_scatter(whole, shard, is_added)
        self.free_gradients(wholes)

    def watch(self, whole: Whole) -> None:
        if not whole.is_watched:
            whole.is_watched = True
            self.room.queue(Action.WATCH, [Entry(whole.weight)])

    def write_back(self, wholes: Sequence[Whole]) -> None:
        self._write_back_from_devices(wholes)
        self.room.queue(Action.WRITE_BACK, [whole.entry for whole in wholes if whole.is_watched])

    def free(self, wholes: Sequence[Whole]) -> None:
        self._write_back_from_devices(wholes)
        entries = [whole.entry if whole.is_watched else Entry(whole.weight) for whole in wholes]
        self.room.queue(Action.FREE, entries)
        for whole in wholes:
            whole.is_watched = False

    def free_gradients(self, wholes: Sequence[Whole]) -> None:
        self.room.queue(Action.FREE, [Entry(whole.gradient) for whole in wholes])

    def _shares_memory(self, wholes: Sequence[Whole]) -> bool:
        return self._has_boards and all(whole.on_host for whole in wholes)

    def _record(self, what: str, sent: int) -> None:
        self._group.record(f"the {what} of {self._name}", "shared memory", sent)

    def _write_back_from_devices(self, wholes: Sequence[Whole]) -> None:
        """Compiled code cannot tell whether an array on a GPU has changed."""
        for whole in wholes:
            if whole.is_watched and not whole.on_host:
                whole.weight.own_part().copyto(whole.shard.reshape(whole.weight.own_shape))

    def _allgather(self, whole: Whole) -> None:
        weight, name = whole.weight, f"{self._name}.weight{whole.number}.{whole.label}"
        if not weight.is_divided:
            whole.shard.copyto(weight.array)
        elif weight.is_one_run:
            output = _output(whole, "weight", weight.array)
            self._group.allgather_into(whole.shard.reshape(-1), output, name)
        else:  # an allgather joins its parts only end to end
            zero([weight.array])
            weight.set_own_part(whole.shard.reshape(weight.own_shape))
            self._group.allreduce(weight.array.reshape(-1), name)

    def _reduce_scatter(self, whole: Whole, shard: NDArray, adds: bool) -> None:
        gradient, name = whole.gradient, f"{self._name}.gradient{whole.number}.{whole.label}"
        Copies([Copy(None, gradient.array, 0)]).run()  # undoes an MKLDNN layout
        flat, own = gradient.array.reshape(-1), shard.reshape(gradient.own_shape)
        if self._scale != 1:
            flat *= self._scale
        if gradient.is_divided and gradient.is_one_run:
            rows = gradient.array.reshape(gradient.geometry[1:])
            if adds:  # so that the sum can arrive in the shard itself
                earlier = rows[slice(*gradient.own_span)]
                earlier += shard.reshape(earlier.shape)
            self._group.reducescatter_into(rows, _output(whole, "sum", shard, rows.shape[1]), name)
        else:
            self._group.allreduce(flat, name)
            (own + gradient.own_part() if adds else gradient.own_part()).copyto(own)


def _output(whole: Whole, role: str, array: NDArray, width: int = 0) -> OutputBuffer:
    """They last, since dropping one waits for its collective. With a `width` it has rows."""
    known = whole.outputs.get(role)
    if not (known and mxcompat.shares_memory(known.array, array)):
        whole.outputs[role] = OutputBuffer(array.reshape((-1, width) if width else -1))
    return whole.outputs[role]
