"""Puts a Parameter's new gradient where the host's other ranks can read it. An array that a script
or a graph may have seen never moves, so this is the only moment for it."""

from __future__ import annotations

import contextlib
from typing import Any

from mxnet.gluon import Parameter

from kvstore_hvd import hooks, mxcompat
from kvstore_hvd.hooks import Method, wrap
from kvstore_hvd.job import host
from kvstore_hvd.native import arena
from kvstore_hvd.params.provenance import history
from kvstore_hvd.reduce.host_gradients import can_sum


def place(parameter: Parameter, has_values: bool) -> None:
    """Only the first device's is summed across ranks. With no room, it stays where it is."""
    grads = mxcompat.grads_of(parameter)
    if grads and host.expects_neighbours() and can_sum(own := mxcompat.legacy(grads[0])):
        _watch_forks()
        with mxcompat.untracked(), contextlib.suppress(OSError, ImportError):
            shared = arena.allocate(arena.Form.of(own))
            if has_values:
                own.copyto(shared)
            grads[0] = mxcompat.like(shared, grads[0])
            mxcompat.attach_grads(parameter)


@hooks.feature("for the first gradient in shared memory")
def _watch_forks() -> None:
    hooks.at_fork("Keeps a child from reading a shared gradient.", after_in_child=_refuse_reads)


def _refuse_reads() -> None:
    """A child's writes stay its own, but pages that it has not written follow the parent's."""
    passes = history.passes

    def read(original: Method, parameter: Parameter, *args: Any, **kwargs: Any) -> Any:
        """Refuses a forked child a gradient that is not its own."""
        grads = mxcompat.grads_of(parameter)[:1]
        if history.passes == passes and any(arena.locate(mxcompat.legacy(g)) for g in grads):
            raise RuntimeError(
                "A forked process reads a gradient in shared memory, which changes as its parent "
                "trains on. Copy the gradient before the fork, or set KVSTORE_HVD_SHARED_MEMORY=0."
            )
        return original(parameter, *args, **kwargs)

    wrap(Parameter, "grad", "list_grad")(read)
