"""Each rank updates an equal slice of each bucket.

    weights -> own slice -> rule -> allgather -> weights

The slice is read from the weights in every step, so the user's edits take effect.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from kvstore_hvd.comm.coalesced import ring
from kvstore_hvd.comm.group import Group, OutputBuffer
from kvstore_hvd.mxcompat.optimizers import select_device
from kvstore_hvd.native.packing import Copies, Copy
from kvstore_hvd.native.passes import Pass, Piece, Sum
from kvstore_hvd.optim import replaced
from kvstore_hvd.optim.partitions.base import Partition
from kvstore_hvd.optim.rules import stock
from kvstore_hvd.optim.rules.fused import FusedRule
from kvstore_hvd.optim.rules.rates import advance
from kvstore_hvd.optim.state import (
    OptimizerState,
    Shard,
    State,
    StateReader,
    arrays_of,
    cut,
    map_state,
)
from kvstore_hvd.params.param import Param
from kvstore_hvd.plans.layout import Span, overlap
from kvstore_hvd.reduce.buckets import Bucket, Slot


class _Overlap(NamedTuple):
    """The part of one parameter that lies in this rank's slice."""

    slot: Slot
    span: Span  # of the parameter
    of_slice: slice

    def load(self, own: NDArray) -> Copy:
        start, stop = self.span
        return Copy(self.slot.param.weight(), own, stop - start, start, self.of_slice.start)


class _Slice:
    """This rank's slice of one bucket, with its buffers and one flat state for all its parts."""

    def __init__(self, bucket: Bucket, own: NDArray, gathered: NDArray) -> None:
        self.bucket, self.own, self.gathered = bucket, own, OutputBuffer(gathered)
        self.parts = {part.slot.param.key: part for part in self._parts()}
        self.state: State = None
        self.has_state = False

    def state_of(self, part: slice) -> State:
        return map_state(lambda array: array[part], self.state)

    def unload(self, rows: Mapping[int, int], spans: Sequence[Span]) -> Iterator[Copy]:
        """The copies of these spans of the bucket into the weights."""
        for slot, span in itertools.product(self.bucket.slots, spans):
            if slot.param.key in rows and (shared := overlap(slot.span, span)):
                start, stop = shared
                weight = slot.param.weight()
                yield Copy(self.gathered.array, weight, stop - start, start, start - slot.span[0])

    def _parts(self) -> Iterator[_Overlap]:
        origin = self.bucket.own_span[0]
        for slot in self.bucket.slots:
            if shared := overlap(slot.span, self.bucket.own_span):
                start, stop = shared
                span = start - slot.span[0], stop - slot.span[0]
                yield _Overlap(slot, span, slice(start - origin, stop - origin))


class FlatShard(Partition):
    """For element-wise optimizers (ZeRO stage 1). One huge tensor does not unbalance the ranks."""

    def __init__(self, state: OptimizerState, group: Group) -> None:
        super().__init__(state)
        self._group = group
        self._slices: list[_Slice] = []
        self._slice_of: dict[int, _Slice] = {}
        self._unloads: dict[tuple[_Slice, bool], Copies] = {}
        self._params: Sequence[Param] = ()

    @property
    def needs_whole_sum(self) -> bool:
        """Once the script has replaced a method, another partition takes this step over."""
        return bool(replaced.of_updater(self.state.updater))

    def add(self, buckets: Sequence[Bucket]) -> None:
        # First layers first, as the next forward pass needs them.
        buckets = [b for b in buckets[::-1] if not b.slots[0].param.sparse_weight]
        needs = [(b.length, b.slots[0].context, np.dtype(b.slots[0].dtype).name) for b in buckets]
        gathered = ring(needs)
        if all(self._group.gathers_in_place(context) for _, context, _ in needs):
            own = [whole[slice(*b.own_span)] for b, whole in zip(buckets, gathered)]
        else:
            own = ring([(b.share, *need[1:]) for b, need in zip(buckets, needs)])
        for one in map(_Slice, buckets, own, gathered):
            self._slices.append(one)
            for slot in one.bucket.slots:
                key = slot.param.key
                self._slice_of[key] = one
                if key in self.state.whole:
                    self.adopt(key, _reader(self.state.whole.pop(key), slot))

    def adopt(self, key: int, read: StateReader) -> None:
        if key not in self._slice_of:
            super().adopt(key, read)
        elif part := self._slice_of[key].parts.get(key):
            self._set_state(self._slice_of[key], part, read(part.span))

    def apply(self, params: Sequence[Param], last_stage: Sum | None) -> None:
        optimizer, keys = self.state.updater.optimizer, [param.key for param in params]
        if params is not self._params:
            self._params, self._unloads = params, {}
        select_device(optimizer, params[0].weight().context.device_id)
        rates = advance(optimizer, keys, self._slice_of, lambda k: self.update_keys(params, k))
        rule, rows = FusedRule.of(self.state.updater), {key: row for row, key in enumerate(keys)}
        for one in self._slices:
            if any(key in rows for key in one.bucket.keys):
                parts = [part for key, part in one.parts.items() if key in rows]
                self._make_states(one, parts)
                fused = rule is not None and self._update_fused(rule, one, parts, rows, rates)
                if not fused:
                    self._update_by_optimizer(one, rows, rates)
                self._group.allgather_into(one.own, one.gathered, f"{one.bucket.name}.updated")
                self._unload(one, rows, fused)

    def _update_fused(
        self,
        rule: FusedRule,
        one: _Slice,
        parts: Sequence[_Overlap],
        rows: Mapping[int, int],
        rates: np.ndarray,
    ) -> bool:
        """Updates this rank's elements where they are. False if the arrays do not fit the rule."""
        operands = rule.operands(one.state, one.own) if parts and rule.takes(one.own) else None
        if not operands:
            return False
        own_sum = one.bucket.own_sum()
        pieces = [
            Piece(
                gradient=own_sum,
                length=stop - start,
                weight=slot.param.weight(),
                row=rows[slot.param.key],
                master=operands.master,
                states=operands.states,
                weight_offset=start,
                offset=of_slice.start,
                copy=one.own,
            )
            for slot, (start, stop), of_slice in parts
        ]
        Pass(pieces).update(rule.kernel, rates)
        return True

    def _update_by_optimizer(self, one: _Slice, rows: Mapping[int, int], rates: np.ndarray) -> None:
        """Neighbours with the same rates go in one call."""

        def rates_of(key: int) -> list[float] | None:
            return rates[rows[key]].tolist() if key in rows else None

        Copies([part.load(one.own) for key, part in one.parts.items() if key in rows]).run()
        own_sum, optimizer = one.bucket.own_sum(), self.state.updater.optimizer
        for shared, run in itertools.groupby(one.parts, rates_of):
            if shared is not None:
                parts = [one.parts[key] for key in run]
                span = slice(parts[0].of_slice.start, parts[-1].of_slice.stop)
                stock.update_at(shared, optimizer, own_sum[span], one.own[span], one.state_of(span))

    def _unload(self, one: _Slice, rows: Mapping[int, int], others_only: bool) -> None:
        if (one, others_only) not in self._unloads:
            start, stop = one.bucket.own_span if others_only else (0, 0)
            spans = (0, start), (stop, one.bucket.length)
            self._unloads[one, others_only] = Copies(list(one.unload(rows, spans)))
        self._unloads[one, others_only].run()

    def _make_states(self, one: _Slice, parts: Sequence[_Overlap]) -> None:
        create = self.state.updater.optimizer.create_state_multi_precision
        for part in parts:
            if (key := part.slot.param.key) not in self.state.slices:
                Copies([part.load(one.own)]).run()
                self._set_state(one, part, create(key, one.own[part.of_slice]))

    def _set_state(self, one: _Slice, part: _Overlap, state: State) -> None:
        if not one.has_state:
            size, context = one.own.size, one.own.context
            one.state = map_state(lambda array: mx.nd.zeros(size, context, array.dtype), state)
            one.has_state = True
        shard = Shard(part.slot.param.key, part.span, one.state_of(part.of_slice))
        map_state(NDArray.copyto, state, shard.state)
        # Or MXNet would hold every parameter's `state` at once, as much again as the shard.
        map_state(NDArray.wait_to_read, one.state)
        self.state.slices[shard.key] = shard


def _reader(whole: State, slot: Slot) -> StateReader:
    for array in arrays_of(whole):
        if array.shape != slot.shape:  # it was loaded while the shape was deferred
            raise ValueError(
                f"The optimizer state that was loaded for '{slot.param.label}' has shape "
                f"{array.shape}, not {slot.shape}. Load it into the model that saved it."
            )
    return functools.partial(cut, whole)
