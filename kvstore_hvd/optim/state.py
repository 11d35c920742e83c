"""The one owner of an optimizer's state on this rank, however it is divided."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any, Callable, NamedTuple, Optional

import mxnet as mx
from mxnet.ndarray import NDArray
from mxnet.optimizer import Updater

from kvstore_hvd import nested
from kvstore_hvd.comm.group import Group
from kvstore_hvd.optim.shared_states import SharedStates
from kvstore_hvd.plans.layout import Span

State = Any  # one parameter's: arrays in tuples, lists and dicts, as its optimizer likes
# Gives a parameter's saved state: whole, or flat and cut to a span of its elements.
StateReader = Callable[[Optional[Span]], State]


class Shard(NamedTuple):
    """State that one rank holds for the others."""

    key: int
    span: Span | None  # of the flattened parameter; None for the whole
    state: State


class OptimizerState:
    """Whole states lie in the dict of MXNet's updater, where its optimizers look for them."""

    def __init__(self, updater: Updater, hidden: bool) -> None:
        """States can be shared only while that dict is `hidden` from the script."""
        self.updater = updater
        self.owned: set[int] = set()  # keys whose whole state this rank alone holds
        self.foreign: set[int] = set()  # keys whose state in the updater is only a stand-in
        self.slices: dict[int, Shard] = {}
        self.sharing = SharedStates(updater, lambda state: map_state(NDArray.copy, state), hidden)

    @property
    def is_exposed(self) -> bool:
        return "states" in vars(self.updater)

    @property
    def whole(self) -> dict[int, State]:
        return vars(self.updater).get("states", self.sharing.own)

    @property
    def shared(self) -> dict[int, State]:
        """States that are one memory on the host's ranks."""
        return {} if self.is_exposed else self.sharing.shared

    def of(self, key: int, weight: NDArray) -> State:
        """The whole state, which is made at its first use."""
        if key in self.shared:
            return self.shared[key]
        if key not in self.whole:
            self.whole[key] = self.updater.optimizer.create_state_multi_precision(key, weight)
            self.updater.states_synced[key] = True
        return self.whole[key]

    def put(self, key: int, state: State) -> None:
        self.whole[key], self.updater.states_synced[key] = state, False

    def share(self, key: int, state: State) -> None:
        self.whole.pop(key, None)
        self.sharing.shared[key], self.updater.states_synced[key] = state, False

    def unshare(self) -> None:
        if self.shared:
            self.sharing.unshare()

    @contextlib.contextmanager
    def in_updater(self) -> Iterator[Updater]:
        """Lets the updater use the whole states, without exposing them."""
        exposed, self.updater.states = self.is_exposed, self.whole
        try:
            yield self.updater
        finally:
            if not exposed:
                del self.updater.states

    def common(self) -> dict[int, State]:
        """The states that every rank can read whole."""
        divided = self.owned | self.foreign
        return {k: s for k, s in (*self.whole.items(), *self.shared.items()) if k not in divided}

    def shards(self) -> list[Shard]:
        states = self.whole.items()
        return [*(Shard(k, None, s) for k, s in states if k in self.owned), *self.slices.values()]

    def gather(self, group: Group, shapes: Mapping[int, tuple[int, ...]]) -> dict[int, State]:
        """All states, whole, on every rank."""
        shards = self.shards()
        found: dict[int, list[Shard]] = {}
        for root, count in enumerate(group.gather_counts(len(shards))):
            # A few at a time: one message holds at most 2 GiB.
            for start in range(0, count, 16):
                for shard in group.broadcast_object(shards[start : start + 16], root):
                    found.setdefault(shard.key, []).append(shard)
        whole = self.common()
        for key, parts in sorted(found.items()):
            join, states = functools.partial(_join, shapes[key]), [part.state for part in parts]
            whole[key] = states[0] if parts[0].span is None else map_state(join, *states)
        return whole


def map_state(function: Callable[..., object], state: State, *others: State) -> State:
    """Applies `function` to each array in a state."""

    def on_arrays(leaf: object, *matching: object) -> object:
        return function(leaf, *matching) if isinstance(leaf, NDArray) else leaf

    return nested.map_leaves(on_arrays, state, *others)


def cut(state: State, span: Span | None) -> State:
    """Flat views of some elements of a whole state."""
    return map_state(lambda array: array.reshape(-1)[slice(*span or (None,))], state)


def arrays_of(state: State) -> list[NDArray]:
    return [leaf for leaf in nested.leaves(state) if isinstance(leaf, NDArray)]


def _join(shape: tuple[int, ...], *parts: NDArray) -> NDArray:
    return mx.nd.concat(*(part.as_in_context(mx.cpu()) for part in parts), dim=0).reshape(shape)
