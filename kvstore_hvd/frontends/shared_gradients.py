"""Puts the new gradients of a Parameter or a Module where the host's other ranks can read them. An
array that a script or a graph may have seen never moves, so this is the only moment for it."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from kvstore_hvd import hooks, mxcompat
from kvstore_hvd.hooks import Method, wrap
from kvstore_hvd.job import host
from kvstore_hvd.native import arena
from kvstore_hvd.params.provenance import history
from kvstore_hvd.reduce.host_gradients import can_sum

if TYPE_CHECKING:
    from mxnet.executor import Executor
    from mxnet.module import ExecutorGroup


def place(parameter: Parameter, has_values: bool) -> None:
    """Only the first device's is summed across ranks. With no room, it stays where it is."""
    grads = mxcompat.grads_of(parameter)
    if grads and (shared := _shared_zeros(own := mxcompat.legacy(grads[0]))) is not None:
        _watch_forks()
        with mxcompat.untracked():
            if has_values:
                own.copyto(shared)
            grads[0] = mxcompat.like(shared, grads[0])
            mxcompat.attach_grads(parameter)


def bind_again(executors: ExecutorGroup, executor: Executor) -> Executor:
    """Takes the new executor of a Module's first device, and returns the one to use in its place.

    Only binding tells the gradients' types, and which are sparse, so a first executor has to be
    made. The second takes over all its other memory. Further buckets, and executors for other
    shapes, get their gradients from that one.
    """
    grads = {name: grad for name, grad in executor.grad_dict.items() if grad is not None}
    found = {name: _shared_zeros(grads[name]) for name in executors.param_names if name in grads}
    shared = {name: array for name, array in found.items() if array is not None}
    if not shared:
        return executor
    return executors.symbol.bind(
        executors.contexts[0],
        executor.arg_arrays,
        {**grads, **shared},
        executors.grad_req,
        executor.aux_arrays,
        executors.group2ctxs[0],
        shared_exec=executor,
    )


def _shared_zeros(gradient: NDArray) -> NDArray | None:
    if host.expects_neighbours() and can_sum(gradient):
        with contextlib.suppress(OSError, ImportError):
            return arena.allocate(arena.Form.of(gradient))
    return None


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
