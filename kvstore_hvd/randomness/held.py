"""The generators that a script keeps in its blocks and data sets, beside the global ones."""

from __future__ import annotations

import contextlib
import pickle
import random
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from mxnet.gluon import Block

from kvstore_hvd.mxcompat.blocks import attributes, descendants

KINDS = np.random.Generator, np.random.RandomState, random.Random


def held_by(nets: Mapping[str, Block]) -> dict[str, Any]:
    """The generators in these nets, by a path that starts with the net's key."""
    return {
        f"{prefix}{path}.{name}": value
        for prefix, net in nets.items()
        for path, block in descendants(net).items()
        for name, value in attributes(block).items()
        if is_generator(value)
    }


def is_generator(value: object) -> bool:
    return isinstance(value, KINDS) and not isinstance(value, random.SystemRandom)


def is_own_generator(value: object) -> bool:
    """One that is not global. `from random import uniform` binds a method of that."""
    shared = vars(random)["_inst"], vars(np.random.mtrand)["_rand"]
    return is_generator(value) and value not in shared


def state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.setstate(state)


@contextlib.contextmanager
def branched(generators: Sequence[Any], place: Sequence[int]) -> Iterator[None]:
    """Inside, each draws numbers that follow from its state and from a batch's place, so that its
    copies on other ranks and in other workers draw other ones. Afterwards, it has drawn nothing."""
    states = list(map(state_of, generators))
    for generator, state in zip(generators, states):
        set_state(generator, _seeded_like(generator, [zlib.crc32(pickle.dumps(state)), *place]))
    try:
        yield
    finally:
        for generator, state in zip(generators, states):
            set_state(generator, state)


def _seeded_like(generator: Any, seed: list[int]) -> Any:
    if isinstance(generator, random.Random):
        return random.Random(repr(seed)).getstate()
    return type(generator._bit_generator)(seed).state  # noqa: SLF001
