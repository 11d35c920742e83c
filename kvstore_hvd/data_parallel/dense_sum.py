"""Chooses the reducer that sums each bucket of dense gradients, and queues its work.

`start` may be called twice in a step: before the header for the reducers that can do without it,
and after it for the rest. The sums are whole only after `finish`, since the last stage of a sum in
shared memory is held back, in case the step wants to `hand_over` that stage to the update.
"""

from __future__ import annotations

from collections.abc import Sequence

from mxnet.ndarray import NDArray

from kvstore_hvd.comm.group import Group
from kvstore_hvd.job import host
from kvstore_hvd.native import clock
from kvstore_hvd.native.packing import trace_of
from kvstore_hvd.native.passes import Sum
from kvstore_hvd.options import Options
from kvstore_hvd.params.provenance import Gradient, zero
from kvstore_hvd.process import log
from kvstore_hvd.reduce.buckets import Bucket, Buckets
from kvstore_hvd.reduce.host_gradients import HostGradients
from kvstore_hvd.reduce.reducers.allreduce import Allreduce
from kvstore_hvd.reduce.reducers.base import Reducer
from kvstore_hvd.reduce.reducers.messages import Messages
from kvstore_hvd.reduce.reducers.reduce_scatter import ReduceScatter
from kvstore_hvd.reduce.reducers.shared_memory import SharedMemory


class DenseSum:
    """Sums one model's buckets over this rank's devices, and then over the ranks."""

    def __init__(self, group: Group, name: str, options: Options, buckets: Buckets) -> None:
        self._group, self._name, self._buckets = group, name, buckets
        self.started: list[Bucket] = []  # in this step
        self._unspread: list[list[Gradient]] = []
        self._trace: NDArray | None = None
        self._spans: list[tuple[Bucket, clock.Span]] = []
        self.way = ""
        found = host.connect(group) if options.shared_memory else "shared_memory is False"
        self.shared_memory: HostGradients | None = None
        self._in_memory: SharedMemory | None = None
        # A bucket goes to the first of these that takes it.
        self._reducers: list[Reducer[Bucket]] = [Allreduce(group, options.average, name)]
        self._scattering = ReduceScatter(group, options.average, name)
        if isinstance(found, str):
            self._explain(f"all by Horovod's allreduce, since {found}")
        else:
            self.shared_memory = HostGradients(group, found)
            self._in_memory = SharedMemory(group, options.average, name, self.shared_memory)
            self._reducers.insert(0, self._in_memory)
        if options.shared_memory and not group.one_host:
            self._reducers.insert(0, Messages(group, options.average, name, buckets))

    def connect(self) -> None:
        """A collective call, once any rank's arrays have been replaced."""
        if self.shared_memory:
            self.shared_memory.connect(self._buckets.all)
            reasons, count = list(self.shared_memory.refused.values()), len(self._buckets.all)
            way = f"{count - len(reasons)} of {count} buckets in shared memory"
            if reasons:
                way += f", and the rest by Horovod's allreduce, since {reasons[0]}"
            self._explain(way)

    def follow_thread(self) -> None:
        if self.shared_memory:
            self.shared_memory.follow_thread()

    def begin_step(self) -> None:
        self.finish()  # the last one may have ended in an error
        self.started = []

    def start(self, keys: frozenset[int], scatter: bool, early: bool) -> list[list[Gradient]]:
        """Starts the sum of these parameters in each bucket that has not been started in this step,
        and returns their gradients on each device. `early` is before the header."""
        started = set(self.started)
        rest = [b for b in self._buckets.all if b not in started and not keys.isdisjoint(b.keys)]
        members: list[list[Gradient]] = []
        for reducer in [self._scattering] if scatter else self._reducers:
            taken, offered, rest = [], rest, []
            for bucket in offered:
                if reducer.takes(bucket):
                    taken.append(bucket)
                else:
                    rest.append(bucket)
            if taken and (reducer.starts_early or not early):
                own = [devices for bucket in taken for devices in bucket.bind(keys)]
                self._add_devices([devices for devices in own if len(devices) > 1], scatter)
                self._begin_spans(taken, counted=reducer is not self._in_memory)
                reducer.start(taken)
                self.started += taken
                members += own
        return members

    def gather_scattered(self, members: list[list[Gradient]]) -> None:
        self._scattering.gather(self.started)
        self._unspread += [devices for devices in members if len(devices) > 1]

    def hand_over(self, buckets: Sequence[Bucket]) -> Sum | None:
        """Returns the last stage of these buckets' sum, for the caller to do, unless that has been
        queued already. All other buckets are finished."""
        if buckets and self._in_memory and (last_stage := self._in_memory.hand_over(buckets)):
            self._in_memory.finish()
            return last_stage
        self.finish()
        return None

    def finish(self) -> None:
        """Queues whatever is left, after which every device's gradient is the sum."""
        for reducer in self._reducers:
            reducer.finish()
        for first, *others in self._unspread:
            for other in others:
                first.array.copyto(other.array)
        self._unspread = []
        while self._spans:
            bucket, span = self._spans.pop()
            scattered = bucket.scattered if bucket.holds_shard else None
            span.end(scattered.array if scattered else _last_gradient(bucket))

    def leave_trace(self) -> None:
        if self.started and self.shared_memory and self.started[-1] in self.shared_memory.buckets:
            self._trace = self.shared_memory.host.board
        elif self.started and self._group.size > 1:
            self._trace = trace_of(_last_gradient(self.started[-1]))

    def raise_earlier_error(self) -> None:
        """MXNet skips a collective whose input failed, and tells nobody until the result is
        read. Reading a trace of the last step's sum keeps the other ranks from waiting for it."""
        if self._trace is not None:
            self._group.wait(self._trace, f"the gradients of {self._name}")

    def _begin_spans(self, buckets: list[Bucket], counted: bool) -> None:
        """The sums delay a step by as long as the last bucket takes. A pass counts its own time."""
        if self._group.size == 1 or not (counted or clock.tracing):
            return
        timed = buckets if clock.tracing else buckets[-1:]
        for bucket in timed:
            account = clock.SUMS if counted and bucket is buckets[-1] else clock.NO_ACCOUNT
            span = clock.Span("buckets", bucket.name, _last_gradient(bucket), account)
            self._spans.append((bucket, span))

    def _add_devices(self, several: list[list[Gradient]], scatter: bool) -> None:
        for first, *others in several:
            for other in others:
                first.array += other.array.as_in_context(first.array.context)
            if scatter:  # they stay own parts, and have to add up to the same
                zero(other.array for other in others)
        if not scatter:
            self._unspread += several

    def _explain(self, way: str) -> None:
        if way != self.way and self._group.collective_log.verbose and self._group.size > 1:
            rank = self._group.ranks[self._group.rank]
            log.trace(f"kvstore_hvd rank {rank}: {self._name} sums its dense gradients: {way}")
        self.way = way


def _last_gradient(bucket: Bucket) -> NDArray:
    return next(array for array in reversed(bucket.gradients) if array is not None)
