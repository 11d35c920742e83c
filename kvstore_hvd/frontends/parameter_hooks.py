"""What we must see of every Gluon Parameter. A script may initialize a model, and take its
gradients, long before it makes a store, so these hooks come with the first Parameter."""

from __future__ import annotations

import itertools
from typing import Any

import mxnet as mx
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from kvstore_hvd import hooks, mxcompat, randomness
from kvstore_hvd.data_parallel import drift, weights
from kvstore_hvd.frontends import (
    backward_hooks,
    gluon_param,
    gradient_reads,
    graphs,
    initializers,
    shared_gradients,
    untrained,
)
from kvstore_hvd.hooks import Method, wrap
from kvstore_hvd.mxcompat import methods
from kvstore_hvd.mxcompat.parameters import DATA, GRAD
from kvstore_hvd.params.provenance import history


def watch() -> None:
    numbers = itertools.count(1)

    @wrap(Parameter, "__init__")
    def construct(original: Method, parameter: Parameter, *args: Any, **kwargs: Any) -> None:
        """Numbers the parameters in the order of their layers, since a Trainer sorts by name."""
        install()
        setattr(parameter, gluon_param.CREATION_NUMBER, next(numbers))
        original(parameter, *args, **kwargs)


@hooks.feature("for the first Parameter or store")
def install() -> None:
    wrap(Parameter, methods.FINISH_DEFERRED_INIT)(_initialize)
    wrap(Parameter, methods.MAKE_GRADS)(_make_grads)
    wrap(Parameter, "cast")(_cast)
    wrap(Parameter, "set_data", methods.LOAD_VALUE)(_edit)
    reason = "Sees which weights a forward pass uses, and which gradients the script reads."
    hooks.wrap_with(Parameter, methods.GET_ARRAYS, _reading, reason)
    backward_hooks.install()
    graphs.install()


def _initialize(original: Method, parameter: Parameter) -> None:
    """Has all ranks draw the same weights, also for a shape that is known late."""
    deferred = mxcompat.deferred_init(parameter)
    if not deferred:
        return original(parameter)
    drift.enter_dropped()  # an earlier model makes room
    state = gluon_param.state_of(parameter)
    had_values = state and state.has_had_values
    if deferred.data is None:
        with initializers.drawing(parameter):
            original(parameter)
    else:
        original(parameter)
    if state and not gluon_param.is_taking_shape(parameter):
        gluon_param.refresh(state, parameter)
        if had_values:  # force_reinit
            return weights.note_edit(state)
        for sync, place in weights.latest(state):
            sync.initialized(place)


def _make_grads(original: Method, parameter: Parameter) -> None:
    """Puts a new gradient in shared memory, and notes the GPUs in use."""
    original(parameter)
    for array in mxcompat.data_of(parameter):
        randomness.note_context(array.context)
    shared_gradients.place(parameter, has_values=False)


def _cast(original: Method, parameter: Parameter, *args: Any, **kwargs: Any) -> None:
    """Puts the gradient of the new type in shared memory."""
    original(parameter, *args, **kwargs)
    shared_gradients.place(parameter, has_values=True)


def _edit(original: Method, parameter: Parameter, *args: Any, **kwargs: Any) -> None:
    """Notes that the script has set a weight, on which the ranks must agree again."""
    if state := gluon_param.state_of(parameter):
        drift.before_edit(state.identity)
    original(parameter, *args, **kwargs)
    if state and mxcompat.data_of(parameter):
        gluon_param.refresh(state, parameter)
        weights.note_edit(state)
    elif mxcompat.is_differentiable(parameter):  # a buffer may be meant as each rank's own
        untrained.note_new_value(parameter)


def _reading(get: Method) -> Method:
    states, is_recording = gluon_param.states, mx.autograd.is_recording

    def read(parameter: Parameter, arrays: list[NDArray] | None, context: object) -> object:
        """Runs for every parameter in every forward pass, so it is short."""
        if states and arrays is (fields := parameter.__dict__)[DATA] and arrays is not None:
            state, recording = states.get(id(parameter)), is_recording()
            if recording and fields[GRAD] is None and mxcompat.is_differentiable(parameter):
                history.has_frozen_input = True
            if state is None:
                if context is not list and id(parameter) not in untrained.seen:
                    untrained.note_use(parameter)
            elif not recording:
                drift.DriftCheck.reads += 1
            elif state.has_news:
                weights.before_forward(state)
        if arrays is parameter.__dict__[GRAD] and arrays is not None:
            gradient_reads.note_read(states.get(id(parameter)), parameter.name)
        elif not history.has_open_pass:
            history.has_open_pass = is_recording()
        return get(parameter, arrays, context)

    return read
