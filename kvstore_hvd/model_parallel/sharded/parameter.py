"""A Parameter that keeps only this rank's shard, and is whole to the script."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NoReturn

import mxnet as mx
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from kvstore_hvd import mxcompat
from kvstore_hvd.comm import handshake
from kvstore_hvd.comm.coalesced import broadcast_arrays
from kvstore_hvd.data_parallel import drift
from kvstore_hvd.frontends.gradient_reads import zeroing
from kvstore_hvd.model_parallel.sharded.lent import ShardedGradient, lend
from kvstore_hvd.model_parallel.sharded.pager import Pager
from kvstore_hvd.model_parallel.sharded.whole import Whole
from kvstore_hvd.mxcompat.shards import HeldInShards, ReadsLazily
from kvstore_hvd.params.placement import place, placement_of
from kvstore_hvd.plans.boxes import Box, shard_axis


class ShardedParameter(HeldInShards):
    """Its shape stays the whole one. A tensor with no axis as long as the ranks are many is kept
    whole, and otherwise treated like the rest."""

    pager: Pager
    label: str
    number: int
    is_in_graph = False  # whose call has gathered it, and is taking its arguments
    _whole: Whole | None = None
    _shards: list[NDArray] | None = None  # as they were when `_whole` was last looked at

    @property
    def whole(self) -> Whole:
        shards = mxcompat.data_of(self)
        if self._whole is None or shards is not self._shards:
            self._whole, self._shards = self._whole_for(mxcompat.legacy(shards[0])), shards
        if self._whole.is_trained != bool(mxcompat.grads_of(self)):
            with mxcompat.untracked():
                self._whole.set_trained(not self._whole.is_trained)
        return self._whole

    def own_shard(self) -> NDArray:
        whole, shard = self.whole, mxcompat.data_of(self)[0]
        with mxcompat.untracked():
            self.pager.forget(whole)
            return lend(type(shard), whole.shard.detach(), whole.lend_shard(), None, self)

    def set_shard(self, shard: NDArray) -> None:
        if not mxcompat.data_of(self):
            return super().set_shard(shard)
        with self.pager.changing():
            super().set_shard(shard)
            self.whole.changes[:] = 0

    def cast(self, dtype: Any) -> None:
        if self._whole:
            self.pager.forget(self._whole)
        super().cast(dtype)

    def grad(self, *_context: object, **_options: object) -> NDArray:
        return self.list_grad()[0]

    def list_grad(self) -> list[NDArray]:
        if mxcompat.grads_of(self) and not zeroing.get():
            return [ShardedGradient(self)]
        return super().list_grad()

    def __reduce_ex__(self, _protocol: object) -> NoReturn:
        raise TypeError(
            f"'{self.label}' is sharded, and cannot be copied or pickled. Make another model, "
            "and use save_parameters and load_parameters."
        )

    @mxcompat.untracked()
    def _whole_for(self, shard: NDArray) -> Whole:
        if self._whole and mxcompat.shares_memory(self._whole.shard, shard):
            return self._whole
        transport = self.pager.transport
        whole = Whole(self, transport.room, transport.loads, shard.detach())
        if self._whole:
            self.pager.forget(self._whole)
            self._whole.retire()
            self._whole.changes.copyto(whole.changes)
        ranks, settle = self.pager.group.ranks, functools.partial(transport.write_back, [whole])
        drift.watch(self, ranks, self.number, self.label, whole.changes, settle)
        return whole

    def _whole_value(self) -> NDArray:
        whole, kind = self.whole, type(mxcompat.data_of(self)[0])
        if self.is_in_graph:
            return whole.variable
        loan = whole.lend()
        self.pager.read(whole)
        if mxcompat.is_traced(None):
            self.pager.traced_loans.append(loan)
        else:
            self.pager.traced_loans.clear()
        return lend(kind, whole.variable, loan, whole, self)

    @mxcompat.untracked()
    def _own_shard(self, whole: NDArray) -> NDArray:
        """Of rank 0's value."""
        group, shape = self.pager.group, tuple(whole.shape)
        what = f"setting the sharded parameter '{self.label}' (all ranks must do so)"
        handshake.meet(group, what, shape=shape)
        value = mxcompat.legacy(whole)
        value = value.copy() if group.rank else value
        broadcast_arrays(group, "sharded_weights", [value], [0])
        if (axis := shard_axis(shape, group.size)) is not None:
            box = Box.whole(shape).shard(group.size, group.rank)
            value = mx.nd.slice_axis(
                value, axis, box.start[axis], box.start[axis] + box.shape[axis]
            )
        return mxcompat.like(value, whole)


def own_shard(parameter: Parameter) -> NDArray:
    """The part of a parameter's value that this rank keeps, to read or to write in place. That is
    all of it, unless it is sharded."""
    if not isinstance(parameter, Parameter):
        raise TypeError(f"own_shard() takes a Gluon Parameter, not {type(parameter).__name__}.")
    if isinstance(parameter, ShardedParameter) and mxcompat.data_of(parameter):
        return parameter.own_shard()
    return parameter.data()


def can_be_sharded(parameter: Parameter) -> bool:
    """BatchNorm's running statistics, constants and sparse tables stay as they are."""
    dense = mxcompat.stype_of(parameter) == mxcompat.grad_stype_of(parameter) == "default"
    plain = dense and not isinstance(parameter, (mx.gluon.Constant, ShardedParameter))
    return (
        plain and mxcompat.is_differentiable(parameter) and not placement_of(parameter).sums_itself
    )


def shard(parameter: Parameter, pager: Pager, label: str) -> None:
    """In place, since blocks and ties refer to this very object."""
    place(parameter, dataclasses.replace(placement_of(parameter), shards=pager.group, pager=pager))
    kind: type = type(parameter)
    parameter.__class__ = _with_shards(kind)
    vars(parameter).update(pager=pager, label=label, number=next(pager.numbers))
    if isinstance(parameter, ShardedParameter):
        pager.parameters[parameter.number] = parameter
        parameter.drop_the_rest()


@functools.cache
def _with_shards(kind: type) -> type:
    """A subclass, such as a sliced parameter, goes on to work on what it takes for its arrays."""
    own = () if kind is Parameter else (kind,)
    return type(kind.__name__, (ReadsLazily, *own, ShardedParameter), {})
