"""Warnings for what a script might mean, given once and pointing at the script's own line."""

from __future__ import annotations

import dis
import os
import sys
import warnings
from collections.abc import Hashable
from types import FrameType

import mxnet as mx

_LIBRARIES = tuple(os.path.dirname(file) + os.sep for file in (__file__, mx.__file__))


class Once:
    """Remembers which warnings its owner, such as a store or a Trainer, has given."""

    def __init__(self) -> None:
        self._given: set[Hashable] = set()

    def warn(self, topic: Hashable, text: str) -> None:
        if topic not in self._given:
            self._given.add(topic)
            warn(text)


def warn(text: str) -> None:
    warnings.warn(text, stacklevel=script_frame()[1] - 1)


def loop_has_run_out() -> bool:
    """For an iterator that is being dropped: whether the script's `for` has ended by itself."""
    frame = script_frame()[0]
    # In Python 3.12, f_lasti may point into the cache that follows an instruction.
    begun = [one for one in dis.get_instructions(frame.f_code) if one.offset <= frame.f_lasti]
    return begun[-1].opname == "FOR_ITER"


def script_frame() -> tuple[FrameType, int]:
    """The innermost frame outside MXNet and the plugin, and its depth if this one's is 1."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame, level = frame.f_back, level + 1
    return frame, level
