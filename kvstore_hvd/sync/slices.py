"""The sharded update of an element-wise optimizer: each rank takes an equal slice of each bucket.

    weights -> own slice -> optimizer -> allgather -> weights

The slice is copied from the weights in every step, so the user's edits take effect. Neighbours
in a bucket with the same rate, decay and step count are updated in one call.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import mxnet as mx
from mxnet.ndarray import NDArray

from kvstore_hvd import compat
from kvstore_hvd.comm.collectives import dtype_name
from kvstore_hvd.comm.group import Group, Landing
from kvstore_hvd.plans.layout import Span, overlap
from kvstore_hvd.sync.buckets import Bucket, Slot
from kvstore_hvd.sync.optimizers import map_state
from kvstore_hvd.sync.param import Param
from kvstore_hvd.sync.parcels import ring
from kvstore_hvd.sync.update import Replicated, Shard, StateReader


class _Rates(NamedTuple):
    lr: float
    wd: float
    updates: int


class _Piece(NamedTuple):
    """The part of one parameter that lies in this rank's slice."""

    slot: Slot
    of_param: Span
    of_slice: slice
    weights: NDArray


class _Slice:
    def __init__(self, bucket: Bucket, own: NDArray, gathered: NDArray) -> None:
        self.bucket = bucket
        self.own = own
        self.views = [gathered[slice(*slot.span)].reshape(slot.shape) for slot in bucket.slots]
        self.gathered = Landing(gathered)
        self.pieces = {piece.slot.param.key: piece for piece in self._pieces()}
        self.keys_with_state: set[int] = set()
        self._state: Any = None

    def state(self, part: slice) -> Any:
        return map_state(lambda array: array[part], self._state)

    def set_state(self, key: int, state: Any) -> None:
        if not self.keys_with_state:
            size, context = self.own.size, self.own.context
            self._state = map_state(lambda array: mx.nd.zeros(size, context, array.dtype), state)
        map_state(NDArray.copyto, state, self.state(self.pieces[key].of_slice))
        self.keys_with_state.add(key)

    def _pieces(self) -> Iterator[_Piece]:
        origin = self.bucket.own_span[0]
        for slot in self.bucket.slots:
            if shared := overlap(slot.span, self.bucket.own_span):
                start, stop = shared
                part = slice(start - origin, stop - origin)
                weights = self.own[part].reshape(slot.shape if shared == slot.span else -1)
                yield _Piece(slot, (start - slot.span[0], stop - slot.span[0]), part, weights)


class BySlice(Replicated):
    scatters = True

    def __init__(self, updater: Any, group: Group) -> None:
        super().__init__(updater)
        self._group = group
        self._slices: list[_Slice] = []
        self._slice_of: dict[int, _Slice] = {}

    def add(self, buckets: Sequence[Bucket]) -> None:
        # First layers first, as the next forward pass needs them.
        buckets = buckets[::-1]
        own = ring([(b.share, b.flat.context, dtype_name(b.flat)) for b in buckets])
        gathered = ring([(b.flat.size, b.flat.context, dtype_name(b.flat)) for b in buckets])
        for part in map(_Slice, buckets, own, gathered):
            self._slices.append(part)
            for slot in part.bucket.slots:
                key = slot.param.key
                self._slice_of[key] = part
                if key in self.updater.states:
                    self.adopt(key, _reader(self.updater.states.pop(key)))

    def apply(self, params: Sequence[Param]) -> None:
        if not params:
            return
        rates = self._count(params)
        for part in self._slices:
            slots = zip(part.bucket.slots, part.views)
            changed = [(s, view) for s, view in slots if s.active and s.param.key in rates]
            if changed:
                self._update_slice(part, rates)
                self._group.allgather_into(part.own, part.gathered, f"{part.bucket.name}.updated")
                for slot, view in changed:
                    view.copyto(slot.param.weight())

    def shards(self) -> list[Shard]:
        return [
            Shard(key, piece.of_param, part.state(piece.of_slice))
            for part in self._slices
            for key, piece in part.pieces.items()
            if key in part.keys_with_state and not piece.slot.abandoned
        ]

    def adopt(self, key: int, read: StateReader) -> None:
        if key not in self._slice_of:
            super().adopt(key, read)
        elif piece := self._slice_of[key].pieces.get(key):
            self._slice_of[key].set_state(key, read(piece.of_param))

    def _count(self, params: Sequence[Param]) -> dict[int, _Rates]:
        """Does the real optimizer's bookkeeping for all parameters, in the order that it would."""
        optimizer = self.updater.optimizer
        compat.select_device(optimizer, params[0].weight().context.device_id)
        at_once = int(min(max(optimizer.aggregate_num, 1), len(params)))
        rates = {}
        for start in range(0, len(params), at_once):
            batch = params[start : start + at_once]
            keys = [param.key for param in batch if param.key in self._slice_of]
            optimizer._update_count(keys)
            if keys:
                for key, lr, wd in zip(keys, optimizer._get_lrs(keys), optimizer._get_wds(keys)):
                    rates[key] = _Rates(lr, wd, optimizer._index_update_count[key])
            self._update([param for param in batch if param.key not in self._slice_of])
        return rates

    def _update_slice(self, part: _Slice, rates: dict[int, _Rates]) -> None:
        def rates_of(piece: _Piece) -> _Rates | None:
            return rates.get(piece.slot.param.key) if piece.slot.active else None

        for shared, run in itertools.groupby(part.pieces.values(), rates_of):
            if shared is None:
                continue
            pieces = list(run)
            for piece in pieces:
                self._load(part, piece)
            span = slice(pieces[0].of_slice.start, pieces[-1].of_slice.stop)
            updater = mx.optimizer.get_updater(self._fixed_at(shared))
            updater.states[0], updater.states_synced[0] = part.state(span), True
            updater(0, part.bucket.own_sum[span], part.own[span])

    def _load(self, part: _Slice, piece: _Piece) -> None:
        weight, key = piece.slot.param.weight(), piece.slot.param.key
        if piece.weights.size == weight.size:
            weight.copyto(piece.weights)
        else:
            # Unlike copyto, an operator can read part of a weight that is in an MKLDNN layout.
            mx.nd.identity(weight.reshape(-1)[slice(*piece.of_param)], out=piece.weights)
        if key not in part.keys_with_state:
            create = self.updater.optimizer.create_state_multi_precision
            part.set_state(key, create(key, part.own[piece.of_slice]))

    def _fixed_at(self, rates: _Rates) -> Any:
        """A copy of the optimizer that applies just these rates, to whatever it is given."""
        fixed = copy.copy(self.updater.optimizer)
        fixed.lr, fixed.wd, fixed.begin_num_update = rates.lr, rates.wd, rates.updates - 1
        fixed.lr_scheduler = None
        fixed.param_dict, fixed.lr_mult, fixed.wd_mult, fixed.idx2name = {}, {}, {}, {}
        fixed._all_index_update_counts = {}
        return fixed


def _reader(whole: Any) -> StateReader:
    return lambda span: map_state(lambda array: array.reshape(-1)[slice(*span or (None,))], whole)
