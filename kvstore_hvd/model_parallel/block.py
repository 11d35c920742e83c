"""What all layers that communicate have in common.

A collective that Python makes cannot be a node of MXNet's graphs, so its layer runs imperatively,
even inside a hybridized block (frontends/graphs.py). It must also make its collectives when this
rank has no samples. MXNet's operators refuse empty arrays, so it then computes on padding, and
empties the result.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Protocol, Union

import mxnet as mx
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from kvstore_hvd import mxcompat
from kvstore_hvd.comm.group import Group
from kvstore_hvd.frontends import graphs
from kvstore_hvd.frontends.graphs import Communicates
from kvstore_hvd.model_parallel import functions
from kvstore_hvd.mxcompat.blocks import is_hybridized
from kvstore_hvd.store import Horovod, internals


class Model(Protocol):
    """A Block or a Pipeline."""

    def collect_params(self) -> Mapping[str, Parameter]: ...


Parameters = Union[Model, Mapping[str, Parameter], Iterable[Parameter], Parameter]


def by_name(net: Parameters, call: str) -> dict[str, Parameter]:
    given = net.collect_params() if hasattr(net, "collect_params") else net
    if hasattr(given, "items"):
        named = dict(given.items())
    else:
        listed = given if isinstance(given, Iterable) else [given]
        named = {f"parameter {index}": parameter for index, parameter in enumerate(listed)}
    for parameter in named.values():
        if not isinstance(parameter, mx.gluon.Parameter):
            raise TypeError(
                f"{call} takes a Block, or a Gluon Parameter, or a list or dict of them, "
                f"not {type(parameter).__name__}."
            )
    return named


def group_of(kvstore: Horovod | None) -> Group:
    if kvstore is None:
        return Group.alone()
    if not isinstance(kvstore, Horovod):
        raise TypeError(
            f"kvstore must be a Horovod store, such as mesh.tensor, or None; not {kvstore!r}."
        )
    return internals(kvstore).group


class CommunicatingBlock(mx.gluon.HybridBlock, Communicates):
    """A HybridBlock, so that it may sit in any other, though it runs imperatively.

    Subclasses define `_compute` on `mx.nd` arrays, and may define `_graph` for `export`.
    """

    _group: Group

    def forward(self, x: NDArray, *others: NDArray | None) -> NDArray:
        rest = [None if array is None else mxcompat.legacy(array) for array in others]
        if mxcompat.is_traced(x):
            graphs.check_graph(type(self).__name__, self._is_exportable())
            operators = mx.nd if isinstance(x, NDArray) else mx.symbol
            return mxcompat.in_gluon_class(self._graph(operators, mxcompat.legacy(x), *rest))
        if not isinstance(x, NDArray):
            raise TypeError(f"{type(self).__name__} takes MXNet's arrays, not {type(x).__name__}.")
        if is_hybridized(self):
            graphs.hold_back(self, (x, *others))
        deferred = list(filter(mxcompat.deferred_init, mxcompat.own_parameters(self)))
        if deferred:
            self.infer_shape(x)
            for parameter in deferred:
                mxcompat.finish_deferred_init(parameter)
        compute = self._compute if x.size else self._compute_empty
        return mxcompat.like(compute(mxcompat.legacy(x), *rest), x)

    if not mxcompat.MXNET_2:  # where a graph of this very block starts

        def hybrid_forward(self, _operators: Any, *inputs: NDArray, **_weights: NDArray) -> NDArray:
            return self.forward(*inputs)

    def _is_exportable(self) -> bool:
        return hasattr(self, "_graph") and self._group.size == 1

    def _compute_empty(self, x: NDArray, *others: NDArray | None) -> NDArray:
        """Goes through the same collectives as any batch, and leaves gradients of zero."""
        inputs = [None if array is None else functions.padded(array) for array in (x, *others)]
        return functions.emptied(self._compute(*inputs), self._empty_output_axes(x))

    def _empty_output_axes(self, x: NDArray) -> list[int]:
        return [axis for axis, length in enumerate(x.shape) if not length]

    def infer_shape(self, x: NDArray, *others: NDArray | None) -> None:
        """Completes the shapes of this block's own parameters."""


def value(parameter: Parameter, beside: NDArray) -> NDArray:
    """Its array on the device of `beside`, or beside a symbol its variable."""
    found = parameter.data(beside.context) if isinstance(beside, NDArray) else parameter.var()
    return mxcompat.legacy(found)
