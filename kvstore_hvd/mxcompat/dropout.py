"""In MXNet 1.9, cuDNN's dropout ignores `mx.random.seed`. It takes its seed once, from the C
library's `rand()`, which gives every process the same numbers."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterable
from typing import Any

import mxnet as mx
from mxnet.gluon import Block

from kvstore_hvd import hooks
from kvstore_hvd.mxcompat.version import MXNET_2

OPERATORS = (mx.nd, "Dropout"), (mx.npx, "dropout"), (mx.nd.npx, "dropout")  # on arrays


@functools.cache
def avoid_cudnn() -> None:
    """Makes dropout use MXNet's own kernel, for when masks must follow from a seed."""
    if _is_affected():
        switch_cudnn_off()


def seed_cudnn(stream: int) -> None:
    """For the dropout inside a recurrent layer, which has no other kernel."""
    if _is_affected():
        ctypes.CDLL(None).srand(stream + 1)  # a process begins with 1


def _is_affected() -> bool:
    return not MXNET_2 and mx.runtime.Features().is_enabled("CUDNN")


def switch_cudnn_off() -> None:
    for module, name in [*OPERATORS, (mx.sym, "Dropout"), (mx.sym.npx, "dropout")]:
        hooks.wrap(module, name)(_without_cudnn)


def refuse_recurrent(blocks: Iterable[Block], what: str) -> None:
    """For blocks on a GPU. A fused recurrent layer has no other kernel there."""
    if MXNET_2:
        return
    for block in blocks:
        if isinstance(block, mx.gluon.rnn.rnn_layer._RNNLayer) and block._dropout:
            raise ValueError(
                f"{what} runs {type(block).__name__} twice, and on a GPU MXNet 1.9 cannot repeat "
                "its dropout. Use layers of depth 1, with Dropout blocks between them."
            )


def _without_cudnn(operator: hooks.Method, /, *args: Any, **kwargs: Any) -> Any:
    """cuDNN's dropout ignores the seed."""
    return operator(*args, **{**kwargs, "cudnn_off": True})
