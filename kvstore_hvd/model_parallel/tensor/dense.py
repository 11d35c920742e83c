"""Dense, sliced by the columns of its output or by the rows that its input multiplies.

A ColumnDense followed by a RowDense needs one allreduce in each direction:

    shared input -> ColumnDense -> own slice -> activation -> RowDense -> shared output
"""

from __future__ import annotations

import math
from typing import Any

import mxnet as mx
from mxnet.ndarray import NDArray
from numpy.typing import DTypeLike

from kvstore_hvd import mxcompat
from kvstore_hvd.model_parallel import functions, slice_noise
from kvstore_hvd.model_parallel.block import CommunicatingBlock, group_of, value
from kvstore_hvd.model_parallel.tensor.sliced_parameter import SlicedParameter
from kvstore_hvd.mxcompat.parameters import Init
from kvstore_hvd.params.placement import placement_of, set_whole_shape
from kvstore_hvd.store import Horovod


class _SlicedDense(CommunicatingBlock):
    """Dense's arguments, and a weight that is sliced along one axis."""

    _sliced_axis: int

    def __init__(
        self,
        units: int,
        activation: str | None = None,
        use_bias: bool = True,
        flatten: bool = True,
        dtype: DTypeLike = "float32",
        weight_initializer: Init = None,
        bias_initializer: Init = "zeros",
        in_units: int = 0,
        *,
        kvstore: Horovod | None,
        multiple_of: int = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._group, self._activation, self._flatten = group_of(kvstore), activation, flatten
        sliced = {"group": self._group, "axis": self._sliced_axis, "unit": multiple_of}
        weight = {"shape": (units, in_units), "init": weight_initializer, "dtype": dtype}
        mxcompat.add_parameter(self, "weight", SlicedParameter, **weight, **sliced)
        bias = {"shape": (units,), "init": bias_initializer, "dtype": dtype}
        if not use_bias:
            self.bias = None
        elif self._sliced_axis == 0:
            mxcompat.add_parameter(self, "bias", SlicedParameter, **bias, **sliced)
        else:
            mxcompat.add_parameter(self, "bias", mx.gluon.Parameter, **bias)
        if (units, in_units)[self._sliced_axis] % multiple_of:
            raise ValueError(f"The sliced length must be a multiple of {multiple_of}.")

    def _width(self, x: NDArray) -> int:
        return math.prod(x.shape[1:]) if self._flatten else x.shape[-1]

    def _empty_output_axes(self, x: NDArray) -> list[int]:
        if not self._width(x):
            raise ValueError(f"{type(self).__name__} got an input of no features: {x.shape}.")
        return super()._empty_output_axes(x)

    def _multiply(self, x: NDArray, bias: mx.gluon.Parameter | None) -> NDArray:
        weight = value(self.weight, x)
        operands = [x, weight] if bias is None else [x, weight, value(bias, x)]
        return mx.nd.FullyConnected(
            *operands, num_hidden=weight.shape[0], no_bias=bias is None, flatten=self._flatten
        )

    def _activate(self, x: NDArray) -> NDArray:
        return mx.nd.Activation(x, act_type=self._activation) if self._activation else x

    def _graph(self, operators: Any, x: NDArray) -> NDArray:
        weights = [value(one, x) for one in (self.weight, self.bias) if one is not None]
        y = operators.FullyConnected(
            x,
            *weights,
            num_hidden=self.weight.shape[0],
            no_bias=self.bias is None,
            flatten=self._flatten,
        )
        return operators.Activation(y, act_type=self._activation) if self._activation else y


class ColumnDense(_SlicedDense):
    """Dense, with each rank computing a slice of the units. `gather=True` joins the slices."""

    _sliced_axis = 0

    def __init__(self, *args: Any, gather: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._gather = gather
        self._shares_input = True
        if self._group.size > 1:
            slice_noise.install()

    def infer_shape(self, x: NDArray, *others: NDArray | None) -> None:
        set_whole_shape(self.weight, (placement_of(self.weight).whole_shape[0], self._width(x)))

    def _compute(self, x: NDArray) -> NDArray:
        x = functions.share(self._group, x) if self._shares_input else x
        own = self._activate(self._multiply(x, self.bias))
        if self._gather:
            return functions.gather(self._group, own, -1, self.weight.spans)
        if self._shares_input:
            slice_noise.note_slice(self._group, own)
        return own


def leave_sharing_to_caller(layer: ColumnDense) -> None:
    """Attention shares one input among three layers, so that its gradient is summed once. It
    also sees to the noise on their slices."""
    layer._shares_input = False  # noqa: SLF001


class RowDense(_SlicedDense):
    """Dense, with each rank holding a slice of the input. `scatter=True` takes a whole input.

    `in_units` counts the whole input, and every rank gets the whole output.
    """

    _sliced_axis = 1

    def __init__(self, *args: Any, scatter: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._scatter = scatter

    def infer_shape(self, x: NDArray, *others: NDArray | None) -> None:
        units, in_units = placement_of(self.weight).whole_shape
        if not in_units:
            widths = (
                [self._width(x)] if self._scatter else self._group.gather_counts(self._width(x))
            )
            set_whole_shape(self.weight, (units, sum(widths)))

    def _compute(self, x: NDArray) -> NDArray:
        _, expected = placement_of(self.weight).whole_shape if self._scatter else self.weight.shape
        if self._width(x) != expected:
            raise ValueError(
                f"RowDense expects {expected} input features on this rank, not {self._width(x)}. "
                "Feed it a ColumnDense's slice, or a whole input with scatter=True."
            )
        if self._flatten and x.ndim > 2:
            if not self._scatter and self._group.size > 1:
                raise ValueError("RowDense cannot flatten a sliced input. Pass flatten=False.")
            x = x.flatten()
        if self._scatter:
            x = functions.scatter(self._group, x, -1, self.weight.spans)
        total = functions.add_parts(self._group, self._multiply(x, None))
        if self.bias is not None:
            total = mx.nd.broadcast_add(total, value(self.bias, x))
        return self._activate(total)
