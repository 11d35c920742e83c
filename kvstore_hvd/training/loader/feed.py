"""Takes what the first rank reads from a source to all ranks.

On a Mesh that is the first rank of the whole model, so that the ranks which compute one batch
together get the same part.
"""

from __future__ import annotations

import pickle
import time
from collections.abc import Iterator, Sequence
from typing import Any, Callable, NamedTuple

import mxnet as mx
import numpy as np

from kvstore_hvd import messages, mxcompat
from kvstore_hvd.arrays import empty_like
from kvstore_hvd.comm import blocking, handshake
from kvstore_hvd.data_parallel.balancer import Balancer
from kvstore_hvd.mxcompat import loaders, pickling
from kvstore_hvd.plans.layout import Span
from kvstore_hvd.randomness.draw_log import GENERATORS
from kvstore_hvd.store import Horovod, internals
from kvstore_hvd.training.loader import parts
from kvstore_hvd.training.loader.reader import END, Reader

# The other ranks hear so often from one that catches up, lest the watchdog take it for stuck.
_SECONDS = 1
_SLOW_ROUNDS = 60


class Delivery(NamedTuple):
    """One batch."""

    content: Any  # all of a DataLoader's indices, or this rank's part of any other batch
    spans: Sequence[Span]  # each rank's samples
    checksum: int  # of the pass, up to here

    @property
    def size(self) -> int:
        return self.spans[-1][1]


class Feed:
    """All ranks call its methods together. Of a plain DataLoader it reads only the indices."""

    def __init__(self, store: Horovod, source: Any, balance: bool) -> None:
        self.length: int | None = None  # the first rank's, whose sampler may roll samples over
        self.is_behind = False  # whether a checkpoint has been loaded, and `catch_up` is due
        self._group, self._source = internals(store).model_group, source
        self._rank = store.rank
        self.balancer = Balancer(self._group, store.rank, store.num_workers, balance)
        self.samples: int | None = None  # in a plain DataLoader's data set
        self._facts: dict[str, object] = {"balance": balance}  # on which the ranks must agree
        if loaders.is_plain(source):
            self._reader = Reader(loaders.batch_sampler(source), loaders.dataset(source))
            self.samples = len(loaders.dataset(source))
            self._facts["the data set's length"] = self.samples
            self._facts["the DataLoader's prefetch (or twice its num_workers)"] = loaders.prefetch(
                source
            )
        else:
            self._reader = Reader(source, None)
        self._owners: list[int] = []  # for each rank of the model, the number of its part
        self._outgoing: list[bytes] = []

    def begin(self, opening: str) -> None:
        def begin() -> int | None:
            length = self._reader.length()
            self._reader.begin(opening)
            return length

        self.length = self._ask("a new pass", begin)

    def is_own_iterator(self) -> bool:
        """Whether the source's `__iter__` has returned the source."""
        return self._ask("the iterator", self._reader.is_own_iterator)

    def deliveries(self) -> Iterator[Delivery]:
        while isinstance(found := self._ask("the next batch", self._read), Delivery):
            if self.samples is None and self._group.size > 1:
                found = found._replace(content=self._scatter(found.content))
            self.balancer.count_batch()
            self.balancer.start()  # the wait for the other ranks is no part of a lap
            yield found
        self.length = found

    def catch_up(self, taken: int | None, checksum: int) -> None:
        calls = self._reader.catch_up(taken)

        def go_on() -> int | None:
            deadline = time.monotonic() + _SECONDS
            for _ in calls:
                if time.monotonic() > deadline:
                    return None
            return self._reader.checksum

        rounds = 0
        while (found := self._ask("the resume", go_on)) is None:
            if (rounds := rounds + 1) == _SLOW_ROUNDS:
                messages.warn(
                    "To resume exactly, DistributedLoader is reading its source again from the "
                    "first epoch on, which is slow for this one. To begin an epoch at once, in "
                    "another order, load the checkpoint without the loader and call set_epoch."
                )
        self.is_behind = False
        if taken and found != checksum:
            raise ValueError(
                f"The first {taken} batches of this epoch are not those that the checkpoint's run "
                "had, so it cannot go on after them. Make the source from the same data, settings "
                "and seeds, and let it shuffle by NumPy or Python in its __iter__ or reset. Or "
                "skip the rest of the epoch, by set_epoch(loader.epoch + 1) after the load."
            )

    def saved(self) -> dict[str, Any]:
        return {
            "batches": self.length,
            "source": None if self._group.rank else self._reader.saved(),
        }

    def resume(self, saved: dict[str, Any]) -> None:
        self.length, self.is_behind = saved["batches"], True
        self._reader.resume(saved["source"])

    def _ask(self, what: str, read: Callable[[], Any]) -> Any:
        group = self._group
        handshake.meet(
            group, f"{what} of a DistributedLoader (all ranks must take it)", **self._facts
        )
        self._owners = self._owners or group.gather_objects(self._rank)
        if group.size == 1:
            return read()
        answer: Any = None
        failure = None
        if group.rank == 0:
            try:
                answer = read(), self._reader.moves
            except Exception as error:
                failure = error
        answer = group.broadcast_object(answer, 0)
        if not answer:
            # Only now, since it would cost each batch another message.
            with handshake.failing_together(group):
                if failure:
                    raise failure
        found, moves = answer
        for generator, move in zip(GENERATORS, moves):
            if move:
                move.follow(generator)
        return found

    def _read(self) -> Delivery | int | None:
        """At the end of a pass, the source's length."""
        if (batch := self._reader.next()) is END:
            return self._reader.length()
        if self.samples is not None:
            return Delivery(batch, self.balancer.spans(len(batch)), self._reader.checksum)
        size = parts.size_of(batch, self._source)
        spans = self.balancer.spans(size)
        if self._group.size > 1:
            cut = [pickling.dumps(parts.part_of(batch, self._source, size, one)) for one in spans]
            self._outgoing = [cut[owner] for owner in self._owners]
            batch = list(map(len, self._outgoing))
        return Delivery(batch, spans, self._reader.checksum)

    @mxcompat.untracked()
    def _scatter(self, lengths: list[int]) -> Any:
        data, self._outgoing = np.frombuffer(b"".join(self._outgoing), "uint8"), []
        if data.size:
            sent = mx.nd.array(data, mx.cpu(), "uint8")
        else:
            sent = empty_like(mx.nd.empty(1, mx.cpu(), "uint8"), (0,))
        table = [lengths, *[[0] * len(lengths)] * (len(lengths) - 1)]
        return pickle.loads(blocking.alltoall(self._group, sent, table, "parts").asnumpy().data)
