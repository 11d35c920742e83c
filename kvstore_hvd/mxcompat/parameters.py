"""The private side of a gluon.Parameter."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, Callable, NamedTuple, Union

import mxnet as mx
from mxnet.context import Context
from mxnet.gluon import Parameter
from mxnet.initializer import Initializer
from mxnet.ndarray import NDArray

from kvstore_hvd.mxcompat.autograd import untracked
from kvstore_hvd.mxcompat.shards import HeldInShards
from kvstore_hvd.mxcompat.version import MXNET_2

Init = Union[Initializer, str, None]

# The keys in `vars(parameter)` of its two lists of arrays, for code that cannot afford a call.
# A Parameter makes a new list whenever it replaces an array.
DATA, GRAD = "_data", "_grad"
# How the names of running statistics end, in Gluon and in a symbol.
STATISTICS = "running_mean", "running_var", "moving_mean", "moving_var"

stype_of: Callable[[Parameter], str] = attrgetter("_stype")
grad_stype_of: Callable[[Parameter], str] = attrgetter("_grad_stype")
is_differentiable: Callable[[Parameter], bool] = attrgetter("_differentiable")


def data_of(parameter: Parameter) -> list[NDArray]:
    """One for each device, or none yet. Unlike `list_data`, this does not count as a use."""
    return parameter._data or []


def grads_of(parameter: Parameter) -> list[NDArray]:
    return parameter._grad or []


def contexts_of(parameter: Parameter) -> list[Context]:
    return parameter.list_device() if MXNET_2 else parameter.list_ctx()


def reset_contexts(parameter: Parameter, contexts: object) -> None:
    getattr(parameter, "reset_device" if MXNET_2 else "reset_ctx")(contexts)


def was_in_trainer(parameter: Parameter) -> bool:
    """Even in one that is gone."""
    return bool(parameter._trainer)


def has_trainer(parameter: Parameter) -> bool:
    trainer = parameter._trainer
    return (trainer() if isinstance(trainer, weakref.ref) else trainer) is not None


class DeferredInit(NamedTuple):
    """What `initialize` was told, kept until the shape is known."""

    init: Init
    contexts: list[Context]
    default_init: Init
    data: NDArray | None


def deferred_init(parameter: Parameter) -> DeferredInit | None:
    return DeferredInit(*parameter._deferred_init) if parameter._deferred_init else None


def defer_init(parameter: Parameter, deferred: DeferredInit) -> None:
    parameter._deferred_init = tuple(deferred)


def finish_deferred_init(parameter: Parameter) -> None:
    parameter._finish_deferred_init()


def load_value(
    parameter: Parameter, value: NDArray, contexts: object = None, **options: Any
) -> None:
    """As `load_parameters` does: it initialises the parameter if need be."""
    parameter._load_init(value, contexts, **options)


def load_own_part(parameter: Parameter, value: NDArray) -> None:
    """Like `load_value`, but a PartialParameter is given its part and not the whole tensor."""
    if isinstance(parameter, HeldInShards):
        parameter.set_shard(value)
    else:
        Parameter._load_init(parameter, value, None)


def saved_value(parameter: Parameter) -> NDArray:
    """What `save_parameters` would write: the whole tensor, on the host."""
    return parameter._reduce()


def release(parameter: Parameter) -> None:
    """Makes it uninitialised again."""
    parameter._data, parameter._grad, parameter._deferred_init = None, None, ()


def attach_grads(parameter: Parameter) -> None:
    """Tells autograd where the gradients go, and whether it adds to them."""
    if parameter._grad is not None:
        mx.autograd.mark_variables(parameter._data, parameter._grad, parameter.grad_req)


def make_additive(parameter: Parameter) -> None:
    """Setting grad_req would replace the gradient's arrays, which the script may hold."""
    parameter._grad_req = "add"
    if parameter._grad is not None:
        parameter._grad = list(parameter._grad)  # a new list tells the step of the change
    attach_grads(parameter)


class PartialParameter(Parameter):
    """Holds a part of a tensor, but initialises, loads and saves as the whole. Subclasses say how
    by the first four methods."""

    def _set_whole_shape(self, shape: tuple[int, ...]) -> None:
        raise NotImplementedError

    def _own_part(self, data: NDArray) -> NDArray:
        """Takes the whole tensor, or the part."""
        raise NotImplementedError

    def _draw_whole(self, init: Init, default_init: Init) -> NDArray:
        raise NotImplementedError

    def _gather_whole(self, own: NDArray) -> NDArray:
        raise NotImplementedError

    def set_data(self, data: NDArray) -> None:
        """Takes the whole tensor, or this rank's part."""
        super().set_data(self._own_part(data))

    def _load_init(self, data: NDArray, *args: Any, **kwargs: Any) -> None:
        self._set_whole_shape(data.shape)
        super()._load_init(self._own_part(data), *args, **kwargs)

    def _init_impl(self, data: NDArray, contexts: Sequence[Context]) -> None:
        super()._init_impl(self._own_part(data), contexts)

    @untracked()
    def _finish_deferred_init(self) -> None:
        if (deferred := deferred_init(self)) and deferred.data is None:
            whole = self._draw_whole(deferred.init, deferred.default_init)
            defer_init(self, deferred._replace(data=self._own_part(whole)))
        super()._finish_deferred_init()

    @untracked()
    def _reduce(self) -> NDArray:
        return self._gather_whole(super()._reduce())
