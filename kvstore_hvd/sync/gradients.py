"""Sums one model's gradients across ranks: dense buckets first, sparse rows last."""

from __future__ import annotations

from collections.abc import Sequence

from mxnet.ndarray import NDArray

from kvstore_hvd.comm.group import Group
from kvstore_hvd.options import Options
from kvstore_hvd.sync import sparse
from kvstore_hvd.sync.buckets import Buckets
from kvstore_hvd.sync.param import Param
from kvstore_hvd.sync.parcels import broadcast_arrays

Fresh = dict[int, list[bool]]


class Gradients:
    def __init__(self, group: Group, name: str, options: Options) -> None:
        self.buckets = Buckets(group, name, options.bucket_bytes)
        self._group, self._name, self._average = group, name, options.average
        self._started = 0
        self._witness: NDArray | None = None

    def begin(self) -> None:
        self._started = 0

    def start_dense(self, fresh: Fresh, scatter: bool) -> None:
        """Queues the sum of each bucket that has not been queued in this step."""
        for index in range(self._started, len(self.buckets.all)):
            bucket = self.buckets.all[index]
            if any(slot.active for slot in bucket.slots):
                bucket.start_sum(fresh, scatter, self._average, priority=-index)
        self._started = len(self.buckets.all)

    def raise_earlier_error(self) -> None:
        """MXNet skips a collective whose input failed, and tells nobody until the result is
        read. Reading a trace of the last step's sum keeps the other ranks from waiting for it."""
        if self._witness is not None:
            self._group.wait(self._witness, f"the gradients of {self._name}")

    def leave_witness(self) -> None:
        if self.buckets.all and self._group.size > 1:
            self._witness = self.buckets.all[-1].flat[:1].copy()

    def fresh_anywhere(self, params: Sequence[Param], fresh: Fresh, total: float) -> list[Param]:
        """Those that any rank has a gradient for. `total` counts them over all ranks."""
        if total == len(params) * self._group.size:
            return list(params)
        own = [any(fresh.get(param.key, ())) for param in params]
        counts = self._group.sum_numbers(own, f"{self._name}.fresh")
        return [param for param, count in zip(params, counts) if count]

    def sum_sparse(self, params: Sequence[Param], fresh: Fresh) -> None:
        chosen = {f"{param.key}.{param.label}": param for param in params if param.sparse_grad}
        if not chosen:
            return
        sums = {}
        for label, param in chosen.items():
            used = [grad for grad, new in zip(param.grads(), fresh.get(param.key, ())) if new]
            sums[label] = sparse.add_up(used) if used else sparse.no_rows(param.grads()[0])
        sparse.sum_rows(self._group, f"{self._name}.sparse", sums, self._average)
        for label, param in chosen.items():
            for grad in param.grads():
                if grad is not sums[label]:
                    sums[label].copyto(grad)

    def copy_from(self, root: int, params: Sequence[Param]) -> None:
        """Gives followers the sums as the user has left them, clipped perhaps."""
        dense = [param.grads()[0] for param in params if not param.sparse_grad]
        broadcast_arrays(self._group, f"{self._name}.edited_gradients", dense, [root] * len(dense))
        for grad in (param.grads()[0] for param in params if param.sparse_grad):
            self._group.broadcast_object(grad, root).copyto(grad)
