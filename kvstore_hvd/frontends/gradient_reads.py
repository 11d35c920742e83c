"""Keeps a script from taking its rank's own part of a gradient for the sum.

A step by reduce-scatter leaves the gradients as they were. That saves a third of its bytes, and so
is done only while the script has never asked for a gradient. If its first request comes right
after such a step, the sum is not there, and the request is refused.
"""

from __future__ import annotations

import contextvars
from typing import Any

from kvstore_hvd import hooks
from kvstore_hvd.hooks import Method, wrap
from kvstore_hvd.mxcompat.methods import ZERO_GRAD_OWNER
from kvstore_hvd.params.param import ParamState
from kvstore_hvd.params.provenance import history

# Gluon's zero_grad asks for the gradients like any script, but does not read them.
zeroing = contextvars.ContextVar("zeroing", default=False)


@hooks.feature("for the first sharded optimizer or weights")
def install() -> None:
    def zero_grad(original: Method, *args: Any) -> None:
        """Tells the zeroing of gradients from a look at them."""
        before = zeroing.set(True)
        try:
            original(*args)
        finally:
            zeroing.reset(before)

    wrap(ZERO_GRAD_OWNER, "zero_grad")(zero_grad)


def note_read(state: ParamState | None, name: str) -> None:
    for gradient in state.gradients if state else ():
        if zeroing.get():
            gradient.was_scattered = False
        elif gradient.was_scattered and not gradient.fresh:
            raise RuntimeError(
                f"The last step has summed the gradient of '{name}' by reduce-scatter, so this "
                "rank has only its own part. Call allreduce_grads() and update() in place of "
                "step(), or call grad() once before the second step, after which every step "
                "leaves the sum."
            )
    history.has_shown_gradients |= not zeroing.get()
