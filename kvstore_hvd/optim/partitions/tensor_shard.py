"""Each tensor has one owner, which updates it and broadcasts it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from kvstore_hvd import devices
from kvstore_hvd.comm.coalesced import CoalescedBroadcast
from kvstore_hvd.comm.group import Group
from kvstore_hvd.mxcompat import optimizers as counting
from kvstore_hvd.native.passes import Sum
from kvstore_hvd.optim.optimizers import Division, own_numbers
from kvstore_hvd.optim.partitions.base import Partition
from kvstore_hvd.optim.state import OptimizerState, StateReader
from kvstore_hvd.params.param import Param
from kvstore_hvd.plans.layout import assign_owners
from kvstore_hvd.reduce.buckets import Bucket


class TensorShard(Partition):
    """For optimizers that need whole tensors, such as those that take their norms."""

    def __init__(
        self, state: OptimizerState, group: Group, division: Division, bucket_bytes: int | None
    ) -> None:
        super().__init__(state)
        self._group, self._division, self._bucket_bytes = group, division, bucket_bytes
        self._loads = [0] * group.size
        self._stand_ins: dict[int, tuple[NDArray, NDArray]] = {}
        self._broadcasts: list[tuple[list[Param], CoalescedBroadcast]] = []

    def add(self, buckets: Sequence[Bucket]) -> None:
        params = [slot.param for bucket in reversed(buckets) for slot in reversed(bucket.slots)]
        params = [param for param in params if not param.sparse_weight]
        if any(param.placement.is_split for param in params):
            # One replica must own all parts of a tensor, though their sizes and buckets differ.
            params.sort(key=lambda param: param.key)
        weights = [param.weight() for param in params]
        sizes = list(map(_mean_bytes, params))
        owners = assign_owners(sizes, self._loads)
        for param, weight, owner, size in zip(params, weights, owners, sizes):
            self._loads[owner] += size
            if owner == self._group.rank:
                self.state.owned.add(param.key)
            else:
                self.state.foreign.add(param.key)
                self.state.whole.pop(param.key, None)
                one = mx.nd.ones((1,) * weight.ndim, weight.context, weight.dtype)
                self._stand_ins[param.key] = one, one.copy()
        name = f"{buckets[0].name}.updated"
        most = self._bucket_bytes or devices.sizes(params[0].weight().context).bucket
        broadcast = CoalescedBroadcast(self._group, name, weights, owners, most)
        self._broadcasts.append((params, broadcast))

    def adopt(self, key: int, read: StateReader) -> None:
        if key not in self._stand_ins:
            super().adopt(key, read)

    def apply(self, params: Sequence[Param], last_stage: Sum | None) -> None:
        if self._division is Division.TENSORS_AND_STAND_INS:
            context = params[0].weight().context  # an optimizer counts its updates by device
            for key, pair in self._stand_ins.items():
                self._stand_ins[key] = (
                    pair[0].as_in_context(context),
                    pair[1].as_in_context(context),
                )
            self.by_optimizer(params, self._stand_ins)
        else:
            self._update_own(params)
        keys = {param.key for param in params}
        for members, broadcast in self._broadcasts:
            broadcast.send([param.weight() if param.key in keys else None for param in members])

    def _update_own(self, params: Sequence[Param]) -> None:
        optimizer = self.state.updater.optimizer
        before = own_numbers(optimizer)
        for foreign, run in itertools.groupby(params, lambda param: param.key in self._stand_ins):
            members = list(run)
            if not foreign:
                self.by_optimizer(members)
            elif self._division is Division.TENSORS:
                counting.select_device(optimizer, members[0].weight().context.device_id)
                counting.count(optimizer, [param.key for param in members])
        for name, value in own_numbers(optimizer).items():
            if repr(before.get(name)) != repr(value):
                raise RuntimeError(
                    f"{type(optimizer).__name__} has changed its attribute '{name}' in an update, "
                    "so it needs to see every tensor. Use update_on_kvstore=False."
                )


def _mean_bytes(param: Param) -> int:
    """The same on all ranks that hold a part of it."""
    placement = param.placement
    whole = math.prod(placement.whole_shape) * np.dtype(param.weight().dtype).itemsize
    return whole // (placement.parts.size if placement.parts else 1)
