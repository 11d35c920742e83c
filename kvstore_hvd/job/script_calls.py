"""Counts the collectives that the script asks of Horovod itself.

A rank that has ended keeps Horovod alive for the others, so a lone call of the script's own would
wait for ever if the watchdog did not know of it.
"""

from __future__ import annotations

import contextlib
import ctypes
from typing import Any, Callable

from kvstore_hvd import hooks
from kvstore_hvd.comm.collective_log import CollectiveLog
from kvstore_hvd.comm.library import operations, process_sets
from kvstore_hvd.comm.process_set import NAME_PREFIX
from kvstore_hvd.events import horovod_summed

# The position of the process set among the arguments of each of Horovod's C entry points.
_SET_ARGUMENT = {"allreduce": 8, "allgather": 4, "broadcast": 5, "alltoall": 6, "reducescatter": 4}


def count(log: CollectiveLog, until: contextlib.ExitStack) -> None:
    for operation in _SET_ARGUMENT:
        name = f"horovod_mxnet_{operation}_async"
        counted = _counting(log, operation, getattr(operations(), name))
        reason = "Counts the script's own collectives, for the watchdog and the gradients' sums."
        until.enter_context(hooks.assigned(operations(), name, counted, reason))


def _counting(log: CollectiveLog, operation: str, entry: Callable[..., int]) -> Callable[..., int]:
    def counted(*arguments: Any) -> int:
        if not (getattr(arguments[2], "value", None) or b"").startswith(NAME_PREFIX.encode()):
            ranks = process_sets().get(arguments[_SET_ARGUMENT[operation]].value, ())
            log.record(ranks, f"the script's own hvd.{operation}")
            if operation == "allreduce":
                outputs = ctypes.cast(arguments[1], ctypes.POINTER(ctypes.c_void_p))
                horovod_summed.emit(ranks, [outputs[n] for n in range(arguments[7].value)])
        return entry(*arguments)

    return counted
