"""The memory in which one dense key's sum travels, and stays for later pulls."""

from __future__ import annotations

import mxnet as mx
from mxnet.ndarray import NDArray

from kvstore_hvd import devices, mxcompat
from kvstore_hvd.arrays import byte_size
from kvstore_hvd.comm.group import Group
from kvstore_hvd.native.packing import copy_bytes, copy_cold
from kvstore_hvd.reduce.encoded_sum import EncodedSum

# Below this, a copy costs less than making a flat view of the script's array.
_LEAST_IN_PLACE_BYTES = 128 << 10
# From here on, the two arrays would crowd each other out of the cache.
_LEAST_COLD_BYTES = 8 << 20


class KeyBuffer:
    """MXNet orders its uses, and starts it after the key's buffer before it, so the same key can be
    in flight any number of times."""

    __slots__ = ("_bytes", "_context", "_form", "array", "flat", "reducer")

    def __init__(self, model: NDArray, previous: KeyBuffer | None) -> None:
        self.reducer: EncodedSum | None = None  # kept only if its codec has a state
        self._hold(mx.nd.empty(model.size, model.context, model.dtype), model.shape)
        if previous:
            previous.flat[:1].astype(model.dtype, copy=False).copyto(self.flat[:1])

    def fits(self, model: NDArray) -> bool:
        """A codec's state stays on its device, wherever later values come from."""
        at_home = model.context == self._context or self.reducer is not None
        return at_home and (model.shape, model.dtype) == self._form

    def is_like(self, array: NDArray) -> bool:
        """Whether `pushpull` takes it."""
        return devices.is_host(self._context) and array.stype == "default" and self.fits(array)

    def pushpull(
        self, group: Group, name: str, value: NDArray, out: NDArray, average: bool, priority: int
    ) -> None:
        """The sum must end up both here and in `out`, which the script may overwrite. So a sum in
        place takes one copy. Any other takes one more, as it would inside MPI."""
        device = self._context.device_id
        in_place = out is value and self._bytes >= _LEAST_IN_PLACE_BYTES
        # Even a copy of nothing gives `value` the plain layout, and waits for the key's last sum.
        copy_bytes(value, self.flat, 0 if in_place else self._bytes, device)
        if in_place or average:
            with mxcompat.untracked():
                total = value.reshape(-1) if in_place else self.flat
                group.allreduce(total, name, priority=priority)
                if average:
                    total /= group.size
        else:
            group.allreduce(self.flat, name, priority=priority)
        if in_place:
            keep = copy_cold if self._bytes >= _LEAST_COLD_BYTES else copy_bytes
            keep(out, self.flat, self._bytes, device)
        else:
            copy_bytes(self.flat, out, self._bytes, device)

    def release(self) -> None:
        """Keeps one element, which is enough for the next buffer to wait for."""
        if not self.reducer:
            self._hold(self.flat[:1].copy(), (1,))

    def _hold(self, flat: NDArray, shape: tuple[int, ...]) -> None:
        self.flat, self.array = flat, flat if len(shape) == 1 else flat.reshape(shape)
        self._form, self._context, self._bytes = (shape, flat.dtype), flat.context, byte_size(flat)
