"""A Gluon Parameter as the step sees it."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import mxnet as mx
from mxnet.ndarray import NDArray

from kvstore_hvd import compat
from kvstore_hvd.sync.param import Param
from kvstore_hvd.sync.weights import WeightSync

# By the id of the Parameter, which each entry keeps alive. The latest Trainer's entry wins.
trained: weakref.WeakValueDictionary[int, GluonParam] = weakref.WeakValueDictionary()
_moved: weakref.WeakSet[Any] = weakref.WeakSet()
_static_blocks: weakref.WeakSet[Any] = weakref.WeakSet()


class Communicates:
    """Marks a block with a collective in its forward pass. No graph can hold that, so `hybridize`
    compiles only the parts of a model that are free of such blocks."""


class GluonParam(Param):
    weights: WeightSync

    def __init__(self, key: int, label: str, parameter: Any) -> None:
        super().__init__(
            key, label, parameter._stype != "default", parameter._grad_stype != "default"
        )
        self.parameter = parameter
        self.initializing = False
        trained[id(parameter)] = self

    @property
    def ready(self) -> bool:
        return self.parameter._data is not None

    @property
    def trainable(self) -> bool:
        return self.parameter._grad is not None

    def arrays(self) -> list[NDArray]:
        return [compat.legacy(array) for array in self.parameter._data]

    def grads(self) -> list[NDArray]:
        return [compat.legacy(array) for array in self.parameter._grad]

    def take_fresh(self) -> list[bool]:
        fresh = [bool(array._fresh_grad) for array in self.parameter._data]
        for array in self.parameter._data:
            array._fresh_grad = False
        return fresh

    def has_gradient(self) -> bool:
        return self.trainable and any(array._fresh_grad for array in self.parameter._data)

    def multipliers(self) -> tuple[float, ...]:
        return self.parameter.lr_mult, self.parameter.wd_mult

    def is_sliced(self) -> bool:
        return is_sliced(self.parameter)

    def bucket_kind(self) -> object:
        return self.is_sliced(), getattr(self.parameter, "tie", None)

    def initialize(self, shape: tuple[int, ...]) -> None:
        self.parameter.shape = shape
        self.initializing = True
        try:
            self.parameter._finish_deferred_init()
        finally:
            self.initializing = False

    def storage(self) -> object:
        return self.parameter._grad

    def move_grads_to(self, views: Sequence[NDArray]) -> bool:
        parameter = self.parameter
        if trained.get(id(parameter)) is not self:
            return False  # they live in another Trainer's buckets
        for grad, view in zip(parameter._grad, views):
            compat.legacy(grad).copyto(view)
            # The Python object stays, since scripts keep lists of gradients to clip.
            twin = view.reshape(view.shape)
            grad.handle, twin.handle = twin.handle, grad.handle
        mx.autograd.mark_variables(parameter._data, parameter._grad, parameter.grad_req)
        _moved.add(parameter)
        return True


def is_sliced(parameter: Any) -> bool:
    return hasattr(parameter, "sliced_over") and parameter.sliced_over.size > 1


def note_hybridized(block: Any) -> None:
    if dict(vars(block).get("_flags", ())).get("static_shape"):
        _static_blocks.add(block)


def rebuild_static_graphs() -> None:
    """A graph with static_shape that has run a backward pass would go on writing to the old
    gradient arrays."""
    if _moved:
        for block in _static_blocks:
            if any(parameter in _moved for parameter in block.collect_params().values()):
                block._cached_op = None
        _moved.clear()
