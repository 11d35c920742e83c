"""A Gluon Parameter as the step sees it."""

from __future__ import annotations

import weakref

from mxnet.gluon import Parameter

from kvstore_hvd import mxcompat
from kvstore_hvd.mxcompat.parameters import DATA, GRAD
from kvstore_hvd.params.param import Param, ParamState
from kvstore_hvd.params.placement import Placement, placement_of
from kvstore_hvd.params.provenance import Gradient

CREATION_NUMBER = "_creation_number"  # our attribute on a Parameter

# By the id of each Parameter that a Trainer of ours has held. They are kept apart from it, so
# that its copies and pickles are MXNet's own.
states: dict[int, ParamState] = {}
_taking_shape: set[int] = set()


def state_of(parameter: Parameter) -> ParamState | None:
    return states.get(id(parameter))


def is_taking_shape(parameter: Parameter) -> bool:
    """Whether we are initializing it from another rank's shape."""
    return id(parameter) in _taking_shape


class GluonParam(Param):
    """A Parameter in one Trainer."""

    def __init__(self, key: int, label: str, parameter: Parameter) -> None:
        if id(parameter) not in states:
            states[id(parameter)] = ParamState()
            weakref.finalize(parameter, states.pop, id(parameter)).atexit = False
        sparse = (of(parameter) != "default" for of in (mxcompat.stype_of, mxcompat.grad_stype_of))
        super().__init__(key, label, states[id(parameter)], *sparse)
        self.parameter, self._fields = parameter, vars(parameter)

    @property
    def state(self) -> ParamState:
        state, fields = self._state, self._fields
        data, grad = state.sources
        if fields[DATA] is not data or fields[GRAD] is not grad:
            refresh(state, self.parameter)
        return state

    def multipliers(self) -> tuple[float, ...]:
        return self.parameter.lr_mult, self.parameter.wd_mult

    @property
    def placement(self) -> Placement:
        return placement_of(self.parameter)

    def initialize(self, shape: tuple[int, ...]) -> None:
        self.parameter.shape = shape
        _taking_shape.add(id(self.parameter))
        try:
            mxcompat.finish_deferred_init(self.parameter)
        finally:
            _taking_shape.remove(id(self.parameter))


class RepeatedParam(GluonParam):
    """1.9 lets a list name a Parameter twice. Its gradient is used up by the first."""

    @property
    def trainable(self) -> bool:
        return False


@mxcompat.untracked()
def refresh(state: ParamState, parameter: Parameter) -> None:
    data, grads = vars(parameter)[DATA], vars(parameter)[GRAD]
    if data is state.sources[0] and grads is state.sources[1]:
        return
    state.sources = data, grads
    adds = parameter.grad_req == "add"
    state.replace(
        [mxcompat.legacy(array) for array in data or ()],
        [
            Gradient(mxcompat.legacy(grad), adds, array)
            for grad, array in zip(grads or (), data or ())
        ],
    )
