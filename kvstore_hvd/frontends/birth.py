"""Has a Parameter's gradient born where the host's other ranks can read it. An array that a script
or a graph may have seen never moves, so this is the only moment for it."""

from __future__ import annotations

import contextlib
import os
from typing import Any

from mxnet.gluon import Parameter

from kvstore_hvd import messages, mxcompat
from kvstore_hvd.frontends.wrapping import Method, wrap
from kvstore_hvd.job import host
from kvstore_hvd.mxcompat import methods
from kvstore_hvd.native import arena
from kvstore_hvd.params.provenance import history
from kvstore_hvd.reduce.reducers.shared_memory import can_sum


def install() -> None:
    @wrap(Parameter, methods.MAKE_GRADS)
    def make_grads(original: Method, parameter: Parameter) -> None:
        original(parameter)
        _place(parameter, has_values=False)

    @wrap(Parameter, "cast")
    def cast(original: Method, parameter: Parameter, *args: Any, **kwargs: Any) -> None:
        original(parameter, *args, **kwargs)
        _place(parameter, has_values=True)

    os.register_at_fork(after_in_child=_warn_of_reads)


def _warn_of_reads() -> None:
    """A child's writes stay its own, but pages that it has not written follow the parent's."""
    passes, once = history.passes, messages.Once()

    def read(original: Method, parameter: Parameter, *args: Any, **kwargs: Any) -> Any:
        grads = mxcompat.grads_of(parameter)[:1]
        if history.passes == passes and any(arena.locate(mxcompat.legacy(g)) for g in grads):
            once.warn(
                read,
                "A forked process reads a gradient in shared memory, which changes as its parent "
                "trains on. Copy the gradient before the fork, or set KVSTORE_HVD_SHARED_MEMORY=0.",
            )
        return original(parameter, *args, **kwargs)

    for name in ("grad", "list_grad"):
        wrap(Parameter, name)(read)


def _place(parameter: Parameter, has_values: bool) -> None:
    """Only the first device's is summed across ranks. With no room, it stays where it is."""
    grads = mxcompat.grads_of(parameter)
    if grads and host.expects_neighbours() and can_sum(own := mxcompat.legacy(grads[0])):
        with mxcompat.untracked(), contextlib.suppress(OSError, ImportError):
            shared = arena.allocate(arena.Form.of(own))
            if has_values:
                own.copyto(shared)
            grads[0] = mxcompat.like(shared, grads[0])
            mxcompat.attach_grads(parameter)
