"""An embedding that is larger than a rank."""

from __future__ import annotations

from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray
from numpy.typing import DTypeLike

from kvstore_hvd import mxcompat
from kvstore_hvd.model_parallel import functions
from kvstore_hvd.model_parallel.block import CommunicatingBlock, group_of
from kvstore_hvd.model_parallel.table.parameter import TableParameter
from kvstore_hvd.mxcompat.parameters import Init
from kvstore_hvd.mxcompat.scratch import from_host
from kvstore_hvd.params.table_gradient import Rows, TableGradient
from kvstore_hvd.store import Horovod


class ShardedEmbedding(CommunicatingBlock):
    """Embedding with a sparse gradient, whose rows and their optimizer state are divided among the
    ranks of the Trainer's store. Each rank looks up its own ids."""

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        dtype: DTypeLike = "float32",
        weight_initializer: Init = None,
        sparse_grad: bool = True,
        *,
        kvstore: Horovod | None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        group, shape = group_of(kvstore), (int(input_dim), int(output_dim))
        if not sparse_grad:
            raise ValueError(
                "ShardedEmbedding has only a sparse gradient, so leave sparse_grad out. To update "
                "every row in each step, give the optimizer lazy_update=False."
            )
        if input_dim < group.size or output_dim < 1:
            raise ValueError(
                f"A table of {input_dim} x {output_dim} cannot give each of {group.size} ranks a "
                "row. For so small a table, use Gluon's Embedding."
            )
        options = {"shape": shape, "init": weight_initializer, "dtype": dtype}
        mxcompat.add_parameter(self, "weight", TableParameter, group=group, **options)

    def _compute(self, ids: NDArray) -> NDArray:
        table: TableParameter = self.weight
        found = table.look_up(ids.asnumpy() if ids.size else np.arange(0))
        with mxcompat.untracked():
            if ids.size:
                rows = found.values.as_in_context(ids.context)
                places = from_host(found.places.reshape(ids.shape), ids.context)
            else:  # few operators take an empty array, so a row that is no row stands in
                rows = mx.nd.zeros((1, table.shape[1]), ids.context, table.dtype)
                places = mx.nd.zeros([max(length, 1) for length in ids.shape], ids.context)
        if mx.autograd.is_recording() and table.table_gradient and table.grad_req != "null":
            _record(table.table_gradient, found.rows, rows)
        output = mx.nd.Embedding(places, rows, *rows.shape, dtype=rows.dtype)
        return output if ids.size else functions.emptied(output, self._empty_output_axes(ids))

    _compute_empty = _compute  # type: ignore[assignment]


def _record(table_gradient: TableGradient, numbers: np.ndarray, rows: NDArray) -> None:
    """Puts the rows of a lookup on the tape, from where a backward pass hands on their gradient."""
    arrived, context = table_gradient.arrived, table_gradient.anchor.context

    def backward(gradient: NDArray) -> list[NDArray]:
        arrived.append(Rows(numbers, gradient.asnumpy()[: len(numbers)]))
        return [mx.nd.zeros(1, context)]

    functions.record([table_gradient.anchor], [rows], backward)
