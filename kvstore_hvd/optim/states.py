"""MXNet's ordinary optimizer states file: a pickle of the states, or of (states, optimizer)."""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from typing import Any

import mxnet as mx
from mxnet.optimizer import Optimizer, Updater

from kvstore_hvd.mxcompat import optimizers as counting
from kvstore_hvd.mxcompat import pickling
from kvstore_hvd.optim.state import State

States = dict[Any, State]  # by a parameter's number or its name


def dump(states: Mapping[Any, State], optimizer: Optimizer | None) -> bytes:
    if optimizer is None:
        return pickling.dumps_for_a_file(dict(states))
    return pickling.dumps_for_a_file((dict(states), counting.portable(optimizer)))


def load(updater: Updater, data: bytes, path: str, device_id: int) -> None:
    install(updater, *parse(data, path), device_id)


def parse(data: bytes, path: str) -> tuple[States, Optimizer | None]:
    """The states, and the optimizer if the file has one."""
    try:
        found = pickle.loads(data)
    except Exception as error:  # unpickling can raise anything
        raise ValueError(f"{path} is not a whole optimizer states file: {error!r}") from error
    states, optimizer = found if isinstance(found, tuple) and len(found) == 2 else (found, None)
    if not isinstance(states, dict) or not isinstance(optimizer, (Optimizer, type(None))):
        raise ValueError(f"{path} is not a whole optimizer states file: it is some other pickle.")
    return states, optimizer


def install(updater: Updater, states: States, optimizer: Optimizer | None, device_id: int) -> None:
    updater.states, updater.states_synced = states, dict.fromkeys(states, False)
    if optimizer is not None:
        optimizer.param_dict = updater.optimizer.param_dict
        updater.optimizer = optimizer
        updater.aggregate_updates = mx.optimizer.get_updater(optimizer).aggregate_updates
        counting.set_counts(optimizer, counting.counts(optimizer), [device_id])
