"""Says where BatchNorm covers all ranks' samples, which so far is nowhere."""

from __future__ import annotations

import contextlib

import mxnet as mx


def covers(context: mx.Context) -> bool:
    return False


def local() -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()
