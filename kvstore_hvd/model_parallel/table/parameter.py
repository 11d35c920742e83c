"""A Parameter that holds one rank's rows, but initialises, loads and saves as the whole table."""

from __future__ import annotations

import functools
import weakref
from dataclasses import dataclass
from typing import Any, cast

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from kvstore_hvd import mxcompat
from kvstore_hvd.comm import handshake
from kvstore_hvd.comm.group import Group
from kvstore_hvd.data_parallel.drift import fingerprint
from kvstore_hvd.job import pickling
from kvstore_hvd.model_parallel import drawing
from kvstore_hvd.model_parallel.table.lookups import Lookup, Lookups
from kvstore_hvd.model_parallel.table.views import SummedGradient, WholeTable
from kvstore_hvd.mxcompat.parameters import Init
from kvstore_hvd.mxcompat.scratch import HostArray
from kvstore_hvd.mxcompat.tables import RowsParameter
from kvstore_hvd.params.placement import Placement, place, placement_of, set_whole_shape
from kvstore_hvd.params.table_gradient import TableGradient
from kvstore_hvd.plans.boxes import Shape
from kvstore_hvd.plans.row_shards import RowShard


@dataclass(frozen=True)
class RowSharded(Placement):
    """The placement of a table whose rows are divided among the ranks that sum its gradient."""

    sums_itself = True

    def box_of(self, part: int) -> RowShard:
        return RowShard(self.whole_shape, part, self.parts.size if self.parts else 1)


class TableParameter(RowsParameter):
    """One rank's rows of a table. `shape` is given whole, and afterwards is that of these rows."""

    def __init__(self, name: str, group: Group, shape: Shape, **options: Any) -> None:
        placement = RowSharded(shape, parts=group)
        super().__init__(name, shape=placement.box.shape, grad_stype="row_sparse", **options)
        place(self, placement)
        self.table_gradient: TableGradient | None = None
        self._group, self._part = group, pickling.RankGuard(group, f"some rows of '{name}'")
        self._offer(f"table {group.next_number('table')} of {shape[0]} x {shape[1]}")

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "table_gradient": None, "_lookups": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # Numbered apart from new tables, since a rank may make a copy that the others lack.
        self._offer(f"copy {self._group.next_number(self._service)} of {self._service}")

    def look_up(self, ids: np.ndarray) -> Lookup:
        super().list_data()  # a use, before which a Trainer may have weights to spread
        return self._lookups.fetch(ids, "a lookup in")

    def data(self, *args: Any, **kwargs: Any) -> Any:
        """Stands for the whole table. `list_data` has this rank's rows."""
        self._refuse_recording()
        own = super().data(*args, **kwargs)
        if self._group.size == 1:
            return own
        whole = functools.partial(mxcompat.saved_value, self)
        return WholeTable(self.name, own, self._row_shard, self._lookups, whole)

    def list_data(self) -> list[NDArray]:
        self._refuse_recording()
        return super().list_data()

    def grad(self, *args: Any, **kwargs: Any) -> Any:
        summed = super().grad(*args, **kwargs)
        found = self._unsent_or(summed)
        if found is summed and self._group.size > 1:
            return SummedGradient(self, summed, self._row_shard)
        return found

    def list_grad(self) -> list[NDArray]:
        return list(map(self._unsent_or, super().list_grad()))

    def zero_grad(self) -> None:
        if mxcompat.grads_of(self):
            (gradient,) = self.list_grad()
            mx.nd.zeros_like(gradient, out=gradient)

    @property
    def _row_shard(self) -> RowShard:
        return cast(RowShard, placement_of(self).box)

    def _offer(self, service: str) -> None:
        # With no cycle, a dropped table frees its memory at once.
        table = weakref.proxy(self)
        self._service = service
        self._lookups = Lookups(
            self._group,
            service,
            self._row_shard,
            lambda: mxcompat.legacy(mxcompat.data_of(table)[0]),
            self.name,
        )

    def _refuse_recording(self) -> None:
        if mx.autograd.is_recording():
            raise RuntimeError(
                f"'{self.name}' holds only this rank's rows of a ShardedEmbedding, so a recorded "
                "pass cannot use it directly, or tie it to another kind of layer. Call the layer "
                "on the ids that you need. To look at the rows, use autograd.pause()."
            )

    @mxcompat.untracked()
    def _unsent_or(self, summed: NDArray) -> NDArray:
        unsent = self.table_gradient.show() if self.table_gradient else None
        if unsent is None:
            return summed
        vars(unsent)["gradient_of"] = self  # for clipping
        return unsent

    @mxcompat.untracked()
    def _has_new_gradient(self) -> None:
        arrays = mxcompat.data_of(self)[0], mxcompat.grads_of(self)[0]
        self.table_gradient = TableGradient(self._row_shard, *arrays, adds=self.grad_req == "add")

    def _set_whole_shape(self, shape: Shape) -> None:
        set_whole_shape(self, shape)

    def _draw_whole(self, init: Init, default_init: Init) -> NDArray:
        group, whole = self._group, self._row_shard.whole
        facts = {"the table's shape": whole, "its dtype": np.dtype(self.dtype).name}
        handshake.meet(group, "initializing a ShardedEmbedding (all ranks must do it)", **facts)
        if group.size == 1 or not drawing.is_large(self):
            self._drawn = self._own_part(drawing.draw_whole(group, self, init, default_init))
        else:
            self._drawn = drawing.draw_part(group, self, init, default_init)
        if self._drawn is None:
            raise ValueError(
                f"The initializer of '{self.name}' would need the whole table on each rank. Give "
                "the layer the same weight_initializer on all ranks: Uniform, Normal, Xavier, "
                "MSRAPrelu, Zero, One or Constant. Constant also takes an array, or a np.memmap."
            )
        self._lookups.loaded = 0
        return self._drawn

    def _gather_whole(self, own: NDArray) -> NDArray:
        length, width = self._row_shard.whole
        whole, step = HostArray.empty((length, width), own.dtype), drawing.LEAST_PIECE // width + 1
        for start in range(0, length, step):
            found = self._lookups.fetch(np.arange(start, min(start + step, length)), "saving")
            whole.memory[found.rows] = found.values.asnumpy()
        return mxcompat.like(whole.array, own)

    @mxcompat.untracked()
    def _own_part(self, data: NDArray | np.ndarray) -> NDArray:
        if not isinstance(data, NDArray):
            data = mxcompat.in_gluon_class(mx.nd.array(data, mx.cpu(), self.dtype))
        if tuple(data.shape) == tuple(self.shape):
            return data
        set_whole_shape(self, data.shape)
        whole = mxcompat.legacy(data)
        whole = whole if whole.stype == "default" else whole.tostype("default")
        self._lookups.loaded = 1 + fingerprint(whole)
        rows = mx.nd.array(self._row_shard.rows(np.arange(self.shape[0])), whole.context, "int64")
        return mxcompat.like(whole.take(rows), data)
