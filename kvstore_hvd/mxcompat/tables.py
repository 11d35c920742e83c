"""The private side of a Parameter that holds some rows of a table."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import mxnet as mx
from mxnet.context import Context
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from kvstore_hvd.mxcompat.autograd import untracked
from kvstore_hvd.mxcompat.parameters import GRAD, PartialParameter, attach_grads


class RowsParameter(PartialParameter):
    """Has one device, and a row_sparse gradient even in NumPy mode, where Gluon refuses that."""

    _drawn: NDArray | None = None  # a part that nothing else refers to, and so needs no copy

    def _has_new_gradient(self) -> None:
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        """In NumPy mode a sparse array has no pickle."""
        return {**vars(self), GRAD: None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._data:
            self._init_grad()

    def cast(self, dtype: Any) -> None:
        if self._data and self._data[0].dtype == dtype:
            return
        self._grad = None
        super().cast(dtype)
        if self._data:
            self._init_grad()

    def reset_ctx(self, ctx: Context | Sequence[Context] | None) -> None:
        """Gluon's own goes by way of the whole tensor."""
        if not self._data:
            raise ValueError(f"Cannot move '{self.name}', because it has not been initialized.")
        contexts = [ctx or mx.current_context()] if not isinstance(ctx, Sequence) else ctx
        with mx.autograd.pause():
            self._init_impl(self._data[0], contexts)

    def reset_device(self, device: Context | Sequence[Context] | None) -> None:
        self.reset_ctx(device)

    @untracked()
    def _reduce(self) -> NDArray:
        """Gluon's own would ask `data`, which is not an array here."""
        return self._gather_whole(self.list_data()[0])

    def _init_impl(self, data: NDArray, contexts: Sequence[Context]) -> None:
        drawn, self._drawn = self._drawn, None
        if len(contexts) > 1:
            raise ValueError(
                f"A rank keeps its rows of '{self.name}' on one device, not on {list(contexts)}. "
                "Initialize the table apart from the rest, and give it a Trainer of its own."
            )
        if data is not drawn or data.context != contexts[0]:
            return super()._init_impl(data, contexts)
        Parameter._init_impl(self, data[:1], contexts)
        self._data = [data]
        self._init_grad()

    def _init_grad(self) -> None:
        self._grad = None
        if self._data and self.grad_req != "null":
            own = self._data[0].as_nd_ndarray()
            self._grad = [mx.nd.sparse.zeros("row_sparse", own.shape, own.context, own.dtype)]
            attach_grads(self)
            self._has_new_gradient()
