"""Dense gradients in a few large collectives. No array moves: a large gradient is summed where
it lies, and small ones are copied into a flat buffer and back."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from kvstore_hvd import devices, job
from kvstore_hvd.arrays import dtype_name
from kvstore_hvd.comm.group import Group, OutputBuffer
from kvstore_hvd.native.packing import Copies, Copy
from kvstore_hvd.params.param import Param
from kvstore_hvd.params.provenance import Gradient
from kvstore_hvd.plans.layout import Span, aligned, fill_buckets
from kvstore_hvd.reduce.codecs import Compression
from kvstore_hvd.reduce.encoded_sum import EncodedSum

# Below this, the two copies of a tensor cost less than a collective of its own.
_ALWAYS_SHARED_BYTES = 64 << 10
_FAR_SECONDS = 4e-3  # of a round trip


class Slot:
    """One parameter's place in a bucket."""

    def __init__(self, param: Param, span: Span) -> None:
        self.param, self.span = param, span
        weight = param.arrays()[0]
        self.shape, self.dtype, self.context = weight.shape, weight.dtype, weight.context

    @property
    def fits(self) -> bool:
        """False once the parameter has been cast, or has another shape or kind of device."""
        if not self.param.ready:
            return True
        weight = self.param.arrays()[0]
        same_device = weight.context.device_type == self.context.device_type
        return same_device and (weight.shape, weight.dtype) == (self.shape, self.dtype)


class Bucket:
    """Gradients that travel in one collective."""

    def __init__(
        self, group: Group, name: str, params: Sequence[Param], compression: Compression, parts: int
    ) -> None:
        """It is padded, so that it divides into `parts` equal shards."""
        self.name, self.compression = name, compression
        first = params[0].arrays()[0]
        itemsize = np.dtype(first.dtype).itemsize
        unit = max(devices.sizes(first.context).alignment // itemsize, 1)
        spans = aligned([math.prod(param.arrays()[0].shape) for param in params], unit)
        self.slots = [Slot(param, span) for param, span in zip(params, spans)]
        self.keys = [param.key for param in params]
        end = spans[-1][1]
        self.share = math.ceil(end / (parts * unit)) * unit if parts > 1 else end
        self.length = self.share * parts
        self.bytes = end * itemsize
        self.own_span = group.rank * self.share, (group.rank + 1) * self.share
        self.depth = 0  # how late the backward pass fills it, and so how soon the forward needs it
        self.gradients: list[NDArray | None] = []  # for each slot; None counts as zeros
        # Where this step's reducer has left the sum: in the flat buffer, or in `scattered`.
        self.holds_sum = self.holds_shard = False
        self.scattered: OutputBuffer | None = None
        self.encoded_sum: EncodedSum
        self._group = group
        self._in_place = len(params) == 1 and self.length == spans[0][1]
        self._flat: NDArray | None = None
        self._copies: tuple[Copies, Copies] | None = None
        self._wanted: frozenset[int] | None = None
        self.bind(frozenset(self.keys))
        if compression.keeps_residuals:
            self._prepare()

    def bind(self, wanted: frozenset[int]) -> list[list[Gradient]]:
        """Forgets the last sum, and returns the `wanted` keys' gradients on each device. `wanted`
        must be a new set whenever arrays have been replaced."""
        self.holds_sum = self.holds_shard = False
        if wanted is not self._wanted:
            found = [s.param.state.gradients if s.param.key in wanted else [] for s in self.slots]
            self._wanted, self._members = wanted, list(filter(None, found))
            arrays = [devices[0].array if devices else None for devices in found]
            if list(map(id, arrays)) != list(map(id, self.gradients)):
                self.gradients, self._copies = arrays, None
        return self._members

    def pack(self) -> NDArray:
        """The gradients, end to end."""
        flat, (packing, _) = self._prepare()
        packing.run(is_urgent=not self._group.one_host)
        return flat

    def start_sum(self, priority: int) -> None:
        """The sum of a slot with no gradient is thrown away, so it must not spend the residual."""
        idle = []
        if self.compression.keeps_residuals and any(one is None for one in self.gradients):
            params = {s.param for s, one in zip(self.slots, self.gradients) if one is None}
            idle = [(array.copy(), array) for param, _, array in self.memory() if param in params]
        self.encoded_sum.start(priority)
        for before, array in idle:
            before.copyto(array)

    def unpack(self) -> None:
        _, (_, unpacking) = self._prepare()
        unpacking.run()

    def own_sum(self) -> NDArray:
        """This rank's shard of the summed gradients."""
        if self.scattered and self.holds_shard:
            return self.scattered.array[:]
        return (self._prepare()[0] if self.holds_sum else self.pack())[slice(*self.own_span)]

    def memory(self) -> Iterator[tuple[Param, str, NDArray]]:
        """All that the codec carries from step to step."""
        if self._flat is None:
            return
        for index, (slot, _) in enumerate(self._tensors()):
            if slot is None:
                continue
            for kind, array in self.encoded_sum.codec.memory(index).items():
                yield slot.param, kind, array

    def _tensors(self) -> Iterator[tuple[Slot | None, tuple[int, ...]]]:
        """As a codec sees them, end to end. The gaps between the slots count as vectors."""
        end = 0
        for slot in self.slots:
            if slot.span[0] > end:
                yield None, (slot.span[0] - end,)
            yield slot, slot.shape
            end = slot.span[1]

    def _prepare(self) -> tuple[NDArray, tuple[Copies, Copies]]:
        """The flat buffer and the copies in and out, which not every reducer needs."""
        if self._flat is not None and self._copies:
            return self._flat, self._copies
        first, places = self.gradients[0], []
        if self._in_place and first is not None:
            flat = first.reshape(-1)
        else:
            kind = self.slots[0].context, self.slots[0].dtype
            flat = mx.nd.zeros(self.length, *kind) if self._flat is None else self._flat
            places = [(array, *slot.span) for array, slot in zip(self.gradients, self.slots)]
        if flat is not self._flat:
            self._travel_in(flat)
        inward = [Copy(array, flat, stop - start, 0, start) for array, start, stop in places]
        # A codec spreads a NaN over the padding too, where it would spoil every later sum.
        next_starts = [*(start for _, start, _ in places[1:]), self.length]
        gaps = ((stop, start - stop) for (*_, stop), start in zip(places, next_starts))
        inward += [Copy(None, flat, length, 0, start) for start, length in gaps if length]
        outward = [Copy(flat, a, stop - start, start) for a, start, stop in places if a is not None]
        # With nothing to copy, this still undoes an MKLDNN layout, which Horovod cannot read.
        self._copies = Copies(inward or [Copy(None, flat, 0)]), Copies(outward)
        return flat, self._copies

    def _travel_in(self, flat: NDArray) -> None:
        old = list(self.memory())
        if self._flat is not None:
            self._group.wait(self._flat, self.name)  # a name may be in flight only once
        self._flat, shapes = flat, [shape for _, shape in self._tensors()]
        self.encoded_sum = EncodedSum(
            self._group, self.name, flat, shapes, self.compression, lasting=True
        )
        for (*_, source), (*_, target) in zip(old, self.memory()):
            source.copyto(target)


def gradient_bytes(param: Param) -> int:
    """By its weight, which may be sparse, since a frozen parameter has no gradient."""
    weight = param.arrays()[0]
    return math.prod(weight.shape) * np.dtype(weight.dtype).itemsize


def in_forward_order(buckets: Iterable[Bucket]) -> list[Bucket]:
    return sorted(buckets, key=lambda bucket: -bucket.depth)


class Buckets:
    """Buckets are only added, so that sharded optimizer state stays where it is, until `clear`."""

    def __init__(self, group: Group, name: str, bucket_bytes: int | None, sharded: bool) -> None:
        self.all: list[Bucket] = []
        self.bytes = 0  # of them all
        self._group, self._name, self._bucket_bytes = group, name, bucket_bytes
        self.sharded = sharded
        self._round_trip = 0 if group.one_host else job.current().round_trip
        self.is_far = self._were_far = self._round_trip > _FAR_SECONDS
        self.rounds: dict[int, int] = {}  # for each key that has a slot, the call that placed it
        self._made = 0
        # The codec's memory for parameters that have no slot, such as frozen ones.
        self._set_aside: dict[tuple[Param, str], NDArray] = {}

    @property
    def fit(self) -> bool:
        fits = (slot.fits for bucket in self.all for slot in bucket.slots)
        return self.is_far == self._were_far and all(fits)

    def resume(self, was_far: bool) -> None:
        """The layout decides the order of a sum. So a resumed run keeps that of the saved one,
        unless the network has clearly changed."""
        self.is_far = self._round_trip > _FAR_SECONDS * (1 / 2 if was_far else 2)

    def memory(self) -> Iterator[tuple[Param, str, NDArray]]:
        for bucket in self.all:
            yield from bucket.memory()
        for (param, kind), array in self._set_aside.items():
            if kind != "residual" or (param.ready and array.shape == param.arrays()[0].shape):
                yield param, kind, array

    def clear(self) -> None:
        self._set_aside = {(param, kind): array for param, kind, array in self.memory()}
        self.all, self.bytes, self.rounds = [], 0, {}

    def place(self, params: Sequence[Param], compression: Compression) -> list[Bucket]:
        """Makes buckets for those of `params`, given in backward order, that have no slot."""
        new = [
            param
            for param in params
            if param.key not in self.rounds and not param.sparse_grad and gradient_bytes(param)
        ]
        sizes = list(map(gradient_bytes, new))
        if not new:
            return []
        most, large = self._limits(new[0].arrays()[0].context, sum(sizes))
        # The order of a sum depends on the place in the bucket. Copies of a parameter that are
        # summed in different groups stay bit-identical only in buckets that are laid out alike.
        kinds = [
            param.key
            if size >= large or param.sparse_weight or param.placement.copies
            else (dtype_name(param.arrays()[0]), param.placement.is_split)
            for param, size in zip(new, sizes)
        ]
        added, parts = [], self._group.size if self.sharded else 1
        for indices in fill_buckets(sizes, kinds, most):
            members = [new[index] for index in indices]
            more = f"+{len(members) - 1}" if len(members) > 1 else ""
            name = f"{self._name}.bucket{self._made}.{members[0].label}{more}"
            added.append(Bucket(self._group, name, members, compression, parts))
            self._made += 1
            for param, kind, array in added[-1].memory():
                old = self._set_aside.pop((param, kind), None)
                if old is not None and old.shape == array.shape:
                    old.copyto(array)
        self.all += added
        self._were_far = self.is_far
        self.bytes += sum(bucket.bytes for bucket in added)
        depths = {param.key: depth for depth, param in enumerate(params)}
        for bucket in self.all:
            bucket.depth = max(depths.get(key, -1 - key) for key in bucket.keys)
        self.rounds |= dict.fromkeys((param.key for param in new), len(set(self.rounds.values())))
        return added

    def _limits(self, context: mx.Context, total: int) -> tuple[int, int]:
        """The most bytes of a bucket, and the least of a gradient that gets its own."""
        usual = devices.sizes(context)
        if self.is_far and not self._bucket_bytes:
            # Horovod runs one sum at a time, and each leaves the link idle for a round trip. A few
            # buckets are still better than one, since they overlap the passes.
            most = min(max(total * 6 // 10, usual.bucket), usual.piece)
            return most, most
        most = self._bucket_bytes or usual.bucket
        return most, max(most // 8, _ALWAYS_SHARED_BYTES)
