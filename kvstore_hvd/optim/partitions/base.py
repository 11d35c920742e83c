"""What a partition is: a way to divide the update, and the optimizer's state, among the ranks."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence

from mxnet.ndarray import NDArray

from kvstore_hvd.native.passes import Sum
from kvstore_hvd.optim import split_tensors
from kvstore_hvd.optim.state import OptimizerState, StateReader
from kvstore_hvd.params.param import Param
from kvstore_hvd.reduce.buckets import Bucket


class Partition(abc.ABC):
    """What it does not divide, such as a table with a sparse gradient, every rank updates whole."""

    def __init__(self, state: OptimizerState) -> None:
        self.state = state

    @property
    def needs_whole_sum(self) -> bool:
        return True

    @abc.abstractmethod
    def add(self, buckets: Sequence[Bucket]) -> None:
        """Takes on new buckets, with any whole state that there is for their parameters."""

    def adopt(self, key: int, read: StateReader) -> None:
        """Takes this rank's part of a saved state."""
        self.state.put(key, read(None))

    def plan(self, params: Sequence[Param]) -> Sequence[Bucket]:
        """Comes before each `apply`. Returns the buckets whose sum that can finish on its way."""
        return ()

    @abc.abstractmethod
    def apply(self, params: Sequence[Param], last_stage: Sum | None) -> None:
        """Updates `params`, given in the order of their keys, on their first device. It is the
        same list for as long as their arrays are the same. `last_stage` is what remains to be
        done of the sum of the buckets that `plan` has named."""

    def update_keys(self, params: Sequence[Param], keys: Sequence[int]) -> None:
        wanted = set(keys)
        self.by_optimizer([param for param in params if param.key in wanted])

    def by_optimizer(
        self, params: Sequence[Param], stand_ins: Mapping[int, tuple[NDArray, NDArray]] = {}
    ) -> None:
        """MXNet's own update, unless that would take a part of a tensor for the whole."""
        if split_tensors.is_needed(self.state.updater.optimizer, params):
            split_tensors.update(self.state, [p for p in params if not p.sparse_grad], stand_ins)
            params = [param for param in params if param.sparse_grad]
        if params:
            pairs = [stand_ins.get(p.key) or (p.grads()[0], p.weight()) for p in params]
            with self.state.in_updater() as updater:
                scale = updater.optimizer.rescale_grad
                updater([param.key for param in params], *map(list, zip(*pairs)))
                if isinstance(updater.optimizer.rescale_grad, NDArray):  # as 2.0's AdamW leaves it
                    updater.optimizer.rescale_grad = scale
