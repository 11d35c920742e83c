"""Makes all ranks draw the numbers that one process would.

The global generators start as rank 0's. Whatever the script seeds later gets rank 0's seed, which
may come from its clock. Whatever it leaves unseeded asks the system for entropy, and gets the next
bytes of a stream that all ranks compute from one secret.
"""

from __future__ import annotations

import collections
import hashlib
import os
import random
import tempfile
from typing import Any

import mxnet as mx
import numpy as np

from kvstore_hvd import hooks
from kvstore_hvd.comm.group import Group
from kvstore_hvd.hooks import Method
from kvstore_hvd.randomness.state import State
from kvstore_hvd.split.effects import meetings, replacing, roles
from kvstore_hvd.split.effects.replacing import replace

_SEEDED = "RandomState", "SeedSequence", "MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"
_GENERATORS = tuple(getattr(np.random, name) for name in ("Generator", "BitGenerator", *_SEEDED))


def install(group: Group) -> None:
    if len(set(group.gather_objects(hash("a text")))) > 1:
        raise RuntimeError(
            "The ranks hash strings differently, so their sets would differ in order. Give all "
            "the same PYTHONHASHSEED, and run Python without -E and -I, which ignore it."
        )
    own = None if group.rank else (State.read().pack(), os.urandom(32))
    state, secret = group.broadcast_object(own, 0)
    State.unpack(state).write()
    _share_entropy(secret)
    _share_seeds()
    replacing.reach_copies()


def _draws_alike() -> bool:
    """Entropy needs no meeting, so a generator that a library makes in its import gets it too."""
    return roles.current(for_meeting=False) is roles.Role.TOGETHER


def _share_entropy(secret: bytes) -> None:
    draws: collections.Counter[str] = collections.Counter()

    @replace(os, "urandom")
    def urandom(original: Method, size: int) -> bytes:
        """It is the source for NumPy, `uuid` and `secrets`."""
        if size < 0 or not _draws_alike():
            return original(size)
        # Each line has its own stream, which a draw that only some ranks make elsewhere leaves be.
        place = roles.place()
        draws[place] += 1
        return hashlib.shake_256(secret + f"{place}: {draws[place]}".encode()).digest(size)

    @replace(tempfile, "_get_candidate_names")
    def names(original: Method) -> Any:
        """The usual generator of names also serves code that is out of step."""
        return type(original())() if roles.is_together() else original()


def _share_seeds() -> None:
    @hooks.wrap(random.Random, "seed")
    def seed_python(original: Method, generator: Any, a: Any = None, version: int = 2) -> None:
        """Rank 0's seed wins. Without one, Python would ask the system from C."""
        if a is None and _draws_alike():
            original(generator, os.urandom(32))
        else:
            original(generator, _first_ranks(a), version)

    global_generator = vars(random)["_inst"]
    hooks.assign(random, "seed", global_generator.seed, "It is bound to the earlier method.")
    replace(np.random, "seed", "default_rng")(_seed)
    replace(mx.random, "seed")(_seed)
    replace(mx.npx.random, "seed")(_seed)
    for name in _SEEDED:
        members = {"stands_in": True, "__module__": "numpy.random"}  # where pickle will look
        stand_in = _StandIn(name, (getattr(np.random, name),), members)
        hooks.assign(np.random, name, stand_in, "Rank 0's seed wins.")


def _seed(original: Method, /, *args: Any, **kwargs: Any) -> Any:
    """Rank 0's seed wins."""
    for keyword in kwargs.keys() & {"seed", "seed_state", "entropy"}:
        kwargs[keyword] = _first_ranks(kwargs[keyword])
    return original(*map(_first_ranks, args[:1]), *args[1:], **kwargs)


def _first_ranks(seed: Any) -> Any:
    if seed is None or isinstance(seed, _GENERATORS) or not roles.is_together():
        return seed
    everyones = meetings.meet("a seed", seed.tolist() if isinstance(seed, np.ndarray) else seed)
    return everyones[0] if everyones else seed


class _StandIn(type):
    """The constructor of a compiled class cannot be replaced, so a subclass takes its name. That
    makes NumPy's own objects, from rank 0's seed. A script's subclass of it works as usual."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if "stands_in" in vars(cls):
            return _seed(cls.__bases__[0], *args, **kwargs)
        return super().__call__(*args, **kwargs)

    def __instancecheck__(cls, value: object) -> bool:
        if "stands_in" in vars(cls):
            return isinstance(value, cls.__bases__[0])
        return super().__instancecheck__(value)
