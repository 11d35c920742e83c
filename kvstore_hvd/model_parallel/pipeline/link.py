"""Sends arrays between neighbouring stages: directly if they are small, or else by a broadcast on
the pair, since Horovod has no send."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence

import mxnet as mx
import numpy as np
from mxnet.context import Context
from mxnet.ndarray import NDArray

from kvstore_hvd import mxcompat
from kvstore_hvd.arrays import byte_size, dtype_name, flat_copy
from kvstore_hvd.comm import direct
from kvstore_hvd.comm.group import Group
from kvstore_hvd.mxcompat.scratch import HostArray

Layout = Sequence[tuple[Sequence[int], str]]
_LAYOUT_BYTES = 2048


def layout_of(arrays: Sequence[NDArray]) -> Layout:
    return [(array.shape, dtype_name(array)) for array in arrays]


class Link:
    """Sending never waits for the other end, and receiving does. A name must not be used again
    before the two ends have had a handshake."""

    def __init__(self, pair: Group) -> None:
        self._pair, self._other = pair, 1 - pair.rank

    @mxcompat.untracked()
    def announce(self, name: str, layout: Layout) -> None:
        """MXNet knows shapes before values, so this arrives while they are being computed."""
        text = json.dumps(layout).encode()
        if len(text) > _LAYOUT_BYTES:
            raise ValueError(
                f"The shapes of the {len(layout)} arrays between two stages take more than "
                f"{_LAYOUT_BYTES} bytes to describe. Stack some of the arrays."
            )
        message, memory = HostArray.empty((_LAYOUT_BYTES,), "uint8")
        memory[:] = np.frombuffer(text.ljust(_LAYOUT_BYTES), "uint8")
        self._send(f"the shapes of {name}", message)

    def await_layout(self, name: str) -> Layout:
        (message,) = self._receive(
            [f"the shapes of {name}"], [((_LAYOUT_BYTES,), "uint8")], mx.cpu()
        )
        return json.loads(message.asnumpy().tobytes())

    @mxcompat.untracked()
    def send(self, name: str, arrays: Sequence[NDArray]) -> None:
        for index, array in enumerate(arrays):
            array = array.astype("uint8") if dtype_name(array) == "bool" else array
            self._send(f"{name}.{index}", array)

    def receive(self, name: str, layout: Layout, context: Context) -> list[NDArray]:
        return self._receive([f"{name}.{index}" for index in range(len(layout))], layout, context)

    def flush(self) -> None:
        self._pair.flush("the next or the previous stage")

    def _send(self, name: str, array: NDArray) -> None:
        if self._is_direct(array.context, byte_size(array)):
            messenger, label = self._pair.start_message(name, byte_size(array))
            messenger.post(array.asnumpy(), self._other, label)
        else:
            self._pair.broadcast(flat_copy(array), self._pair.rank, name)

    @mxcompat.untracked()
    def _receive(self, names: Sequence[str], layout: Layout, context: Context) -> list[NDArray]:
        flats = []
        for name, (shape, dtype) in zip(names, layout):
            length, dtype = math.prod(shape), "uint8" if dtype == "bool" else dtype
            if self._is_direct(context, length * np.dtype(dtype).itemsize):
                flat, memory = HostArray.empty((length,), dtype, context)
                messenger, label = self._pair.start_message(name, 0)
                messenger.receive({self._other: memory}, label)
            else:
                flat = mx.nd.empty(length, context, dtype)
                self._pair.broadcast(flat, self._other, name)
            flats.append(flat)
        for name, flat in zip(names, flats):
            self._pair.wait(flat, name)
        return [
            flat.astype(dtype, copy=False).reshape(tuple(shape))
            for flat, (shape, dtype) in zip(flats, layout)
        ]

    def _is_direct(self, context: Context, size: int) -> bool:
        return size > 0 and direct.can_carry(self._pair, context, size)


class LocalLink(Link):
    """Between two stages of a lone rank."""

    def __init__(self) -> None:
        self._sent: dict[str, list[NDArray]] = {}

    def announce(self, name: str, layout: Layout) -> None:
        """The arrays themselves tell."""

    def await_layout(self, name: str) -> Layout:
        return layout_of(self._sent[name])

    def send(self, name: str, arrays: Sequence[NDArray]) -> None:
        self._sent[name] = [array.detach() for array in arrays]

    def receive(self, name: str, layout: Layout, context: Context) -> list[NDArray]:
        return self._sent.pop(name)

    def flush(self) -> None:
        self._sent.clear()
