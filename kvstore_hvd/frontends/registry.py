"""The names under which MXNet finds the store."""

from __future__ import annotations

import functools
import sys

import mxnet as mx

from kvstore_hvd import hooks, job, messages
from kvstore_hvd.options import switch_variable
from kvstore_hvd.process import launcher
from kvstore_hvd.store import Horovod, derive

_names = {"horovod"}


def register() -> None:
    # Not through register(), which warns about replacing 2.0's built-in class.
    mx.kv.KVStoreBase.kv_registry["horovod"] = Horovod
    hooks.note("kv_registry['horovod']", "Lets mx.kv.create make our store.")


def replace(name: str) -> None:
    """Makes one of MXNet's own names give the Horovod store."""
    name = name.strip().lower()
    if not name or "async" in name:
        raise ValueError(
            f"cannot replace {name!r}: the Horovod store is synchronous. "
            "Have the script use dist_sync, and replace that."
        )
    add_name(name, "The command's --replace asks for it.")


def add_name(name: str, reason: str) -> None:
    _names.add(name)
    mx.kv.KVStoreBase.kv_registry[name] = functools.partial(named, name)
    hooks.note(f"kv_registry[{name!r}]", reason)


def named(name: str) -> Horovod:
    return derive(Horovod(), type_name=name)


def is_our_name(kvstore: object) -> bool:
    return isinstance(kvstore, str) and kvstore.strip().lower() in _names


def resolve(kvstore: object) -> Horovod | None:
    """The store that a `kvstore` argument stands for, if it is ours."""
    if is_our_name(kvstore):
        return named(str(kvstore).strip().lower())
    return kvstore if isinstance(kvstore, Horovod) else None


def job_size() -> int:
    return launcher.announced_size()[1]


def warn_if_alone(trainer: object, kind: str, kvstore: object) -> None:
    """For a Trainer or a Module that was given something other than our store."""
    name = kvstore if isinstance(kvstore, str) else getattr(kvstore, "type", "")
    is_distributed = "dist" in name or getattr(kvstore, "num_workers", 1) > 1
    uses_horovod_itself = "horovod.mxnet" in sys.modules and not job.running
    if job_size() > 1 and not (is_distributed or uses_horovod_itself):
        subclass = "" if type(trainer).__name__ == kind else f" ({type(trainer).__name__})"
        messages.warn(
            f"This {kind}{subclass} has kvstore={name or None!r} in a job of {job_size()} ranks, "
            "so the Horovod store does not keep its weights the same on all of them. Unless each "
            "rank is meant to have a model of its own, pass kvstore=mx.kv.create('horovod')."
        )


def wants_sharding(store: Horovod, update_on_kvstore: bool | None) -> bool:
    if update_on_kvstore is None:
        update_on_kvstore = switch_variable("MXNET_UPDATE_ON_KVSTORE")
    return "dist" in store.type if update_on_kvstore is None else bool(update_on_kvstore)
