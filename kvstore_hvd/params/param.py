"""A model's parameter as the step sees it, whether Gluon or Module holds it."""

from __future__ import annotations

import abc
import weakref
from typing import Any, Protocol

from mxnet.ndarray import NDArray

from kvstore_hvd.comm.group import Group
from kvstore_hvd.params.placement import Placement
from kvstore_hvd.params.provenance import Gradient
from kvstore_hvd.params.rows import copy_rows, with_all_rows


class Sync(Protocol):
    """Keeps some parameters equal on a group's ranks, and knows each by its place among them.
    data_parallel/weights.py has the classes."""

    group: Group
    edits: set[int]
    passes_on: bool

    def edited(self, place: int) -> None: ...

    def initialized(self, place: int) -> None: ...

    def before_forward(self) -> None: ...


class Identity:
    """Stands for a weight in the checks for drift, and lives as long as anything can train that."""


class ParamState:
    """What we know of a parameter. It belongs to the parameter, so any Trainer can step it."""

    def __init__(self) -> None:
        self.identity = Identity()
        self.weights: list[NDArray] = []
        self.gradients: list[Gradient] = []
        # The framework's own holders of those arrays, which it replaces whenever it replaces them.
        self.sources: tuple[Any, Any] = (None, None)
        # A row_sparse weight's own arrays hold only the rows that were last pulled.
        self.table: NDArray | None = None
        # The newest comes last, each with its number for the parameter.
        self.syncs: weakref.WeakKeyDictionary[Sync, int] = weakref.WeakKeyDictionary()
        self.has_had_values = False
        self.has_news = False  # one of those has to meet the other ranks before a training pass
        # Its name, if another rank's value has come after a training pass had used this one's.
        self.outdated: str | None = None
        self.edited_after_pass = False  # its gradient belongs to the value before the edit
        self.first_multipliers: list[float] | None = None  # lr_mult and wd_mult in the first step

    def replace(self, weights: list[NDArray], gradients: list[Gradient]) -> None:
        for new, old in zip(gradients, self.gradients):
            new.succeed(old)
        self.weights, self.gradients = weights, gradients
        self.has_had_values |= bool(weights)
        if self.table is not None and weights:
            model = weights[0]
            self.table = self.table.astype(model.dtype, copy=False).as_in_context(model.context)


class Param(abc.ABC):
    """A parameter under the key and the name that one Trainer or Module has for it."""

    def __init__(
        self, key: int, label: str, state: ParamState, sparse_weight: bool, sparse_grad: bool
    ) -> None:
        self.key = key  # the optimizer's index
        self.label = label  # rank 0's name for it
        self.sparse_weight = sparse_weight
        self.sparse_grad = sparse_grad
        self._state = state

    @property
    @abc.abstractmethod
    def state(self) -> ParamState:
        """With the arrays as they are now."""

    @property
    def ready(self) -> bool:
        """False while its shape is deferred."""
        return bool(self.state.weights)

    @property
    def trainable(self) -> bool:
        """Ready, and not frozen."""
        return bool(self.state.gradients)

    def arrays(self) -> list[NDArray]:
        """The weight on each device."""
        return self.state.weights

    def grads(self) -> list[NDArray]:
        """The gradient on each device."""
        return [gradient.array for gradient in self.state.gradients]

    def multipliers(self) -> tuple[float, ...]:
        return ()

    def note_multipliers(self) -> None:
        if self.state.first_multipliers is None:
            self.state.first_multipliers = list(map(float, self.multipliers()))

    @property
    def placement(self) -> Placement:
        return Placement(tuple(self.arrays()[0].shape) if self.ready else ())

    @property
    def sums_itself(self) -> bool:
        return self.placement.sharded_over is not None

    def initialize(self, shape: tuple[int, ...]) -> None:
        """Ends deferred initialisation."""
        raise RuntimeError(f"'{self.label}' has no values on this rank.")

    def weight(self) -> NDArray:
        """The array that the optimizer updates."""
        state = self.state
        if not self.sparse_weight:
            return state.weights[0]
        if state.table is None:
            state.table = with_all_rows(state.weights[0].tostype("default"))
        return state.table

    def dense_weight(self) -> NDArray:
        return self.weight().tostype("default") if self.sparse_weight else self.weight()

    def assign(self, dense: NDArray) -> None:
        if self.sparse_weight:
            dense = self.state.table = with_all_rows(dense.as_in_context(self.arrays()[0].context))
        for array in self.arrays():
            dense.copyto(array)

    def spread(self, lazily: bool = False) -> None:
        """Copies the updated weight to this rank's other devices. `lazily` says that a sparse
        gradient has changed only its own rows."""
        if self.sparse_weight:
            return
        first, *others = self.arrays()
        for array in others:
            if lazily and self.sparse_grad:
                copy_rows(first, self.grads()[0].indices, array)
            else:
                first.copyto(array)
