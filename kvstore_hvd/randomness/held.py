"""The generators that a script keeps as attributes of its blocks, beside the global ones."""

from __future__ import annotations

import random
from collections.abc import Mapping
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
