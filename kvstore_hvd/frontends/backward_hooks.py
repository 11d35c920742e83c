"""Tells the gradients' history of all that writes them: backward passes, and the script's sums."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence

from mxnet.ndarray import NDArray

from kvstore_hvd import hooks, job, mxcompat
from kvstore_hvd.comm.group import Group
from kvstore_hvd.events import backward_starting, horovod_summed, store_summed
from kvstore_hvd.mxcompat.c_api import LIB, check_call
from kvstore_hvd.params import table_gradient
from kvstore_hvd.params.provenance import history
from kvstore_hvd.plans.stalls import Ranks


def install() -> None:
    # Every pass comes through here, under whatever name the script has imported `backward`.
    hooks.assign(LIB, "MXAutogradBackwardEx", _backward, "Counts each backward pass exactly once.")
    store_summed.listen(_note_stores_sum)
    horovod_summed.listen(_note_horovods_sum)


def _backward(
    count: int, heads: Iterable[int], head_gradients: object, variables: int, *rest: object
) -> int:
    if not variables:  # with them it is autograd.grad, which writes to no parameter
        history.before_backward(heads)
    if table_gradient.by_storage:
        table_gradient.before_backward()
    if backward_starting.listeners:
        with contextlib.ExitStack() as stack:
            for context in backward_starting.emit(heads, not variables):
                stack.enter_context(context)
            status = mxcompat.BACKWARD(count, heads, head_gradients, variables, *rest)
            check_call(status)  # before our own calls can replace MXNet's message
    else:
        status = mxcompat.BACKWARD(count, heads, head_gradients, variables, *rest)
    if table_gradient.by_storage and not status:
        table_gradient.after_backward()
    return status


def _note_stores_sum(group: Group, outputs: Sequence[NDArray]) -> None:
    found = history.find(outputs)
    history.note_scripts_sum(group.ranks, group.rank == 0, found[:1])
    history.note_scripts_sum(group.ranks, False, found[1:])


def _note_horovods_sum(ranks: Ranks, outputs: list[int]) -> None:
    keeps = job.current().world.rank == ranks[0]
    history.note_scripts_sum(ranks, keeps, history.find_handles(outputs))
