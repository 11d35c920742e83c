"""A DistributedLoader's passes, and its place in them."""

from __future__ import annotations

import collections
import contextlib
import itertools
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from mxnet.gluon.data import DataLoader, Dataset

from kvstore_hvd import job, messages, randomness
from kvstore_hvd.mxcompat import loaders
from kvstore_hvd.params import short_batches
from kvstore_hvd.params.provenance import history
from kvstore_hvd.plans.layout import even_spans
from kvstore_hvd.randomness import held
from kvstore_hvd.reach import DataReach
from kvstore_hvd.store import Horovod, internals
from kvstore_hvd.training import loading, passes
from kvstore_hvd.training.loader import empty, orders, parts
from kvstore_hvd.training.loader.feed import Delivery, Feed
from kvstore_hvd.training.loader.reader import (
    END,
    ITER,
    NEXT,
    RESET,
    USUAL,
    has_reset,
    is_data_iter,
)
from kvstore_hvd.training.sampler import DistributedSampler, Saved


class Place(NamedTuple):
    """How far the script has come. It is the same on all ranks."""

    has_ended: bool  # whether the next batch needs a new pass
    epoch: int = 0
    passes: int = 0  # that have begun, whether or not they count as epochs
    taken: int = 0  # the batches of the latest
    checksum: int = 0  # of those
    opening: str = USUAL  # the call with which the latest has begun

    @property
    def is_midway(self) -> bool:
        return self.taken > 0 and not self.has_ended

    def left(self) -> Place:
        return self._replace(has_ended=True, epoch=self.epoch + self.is_midway)


class _Look(NamedTuple):
    """The first batch since the start or a load, which a script may want only for its shapes."""

    before: Place
    delivery: Delivery
    steps: int


class DistributedLoader(DataLoader):  # since the Estimator takes nothing else
    """This rank's part of each batch that one process would get from `batches`.

    That is a DataLoader, a DataIter, or anything else that can be iterated again, over all the
    data. All ranks must take the batches together. `batch_size` is the number of samples in the
    whole of the latest batch, which is what `Trainer.step` needs. With `balance`, a faster rank
    gets a larger part.
    """

    def __init__(
        self, batches: Iterable[Any], kvstore: Horovod | None = None, balance: bool = False
    ) -> None:
        _check_source(batches)
        if not (kvstore is None or isinstance(kvstore, Horovod)):
            raise TypeError(f"kvstore must be the Horovod store or None, not {kvstore!r}.")
        store = Horovod() if kvstore is None else kvstore
        self._source: Any = loaders.in_python(batches)
        self._rank, self._ranks = store.rank, store.num_workers
        self._members = internals(store).group.ranks
        self._by_indices = loaders.is_plain(batches)
        if self._by_indices:
            loaders.stop_reloading(self._source)
        self._feed = Feed(store, self._source, bool(balance))
        in_sampler = loaders.batch_size(loaders.batch_sampler(batches))
        self.batch_size: int = getattr(batches, "batch_size", in_sampler)
        self._at = self._before = Place(has_ended=not is_data_iter(batches))
        self._mirrors_calls = has_reset(batches) and not is_data_iter(batches)
        self._owes_reset = False  # whether `Module.fit` was about to reset it at the save
        self._pass: Iterator[Delivery] | None = None
        self._record: passes.Pass | None = None  # of the latest pass that has given a batch
        self._is_resumed = False  # until the first batch after a load
        self._look: _Look | None = None
        self._may_look = True
        self._is_ahead = False  # whether the latest batch has yet to be trained on
        self._worker_seeds: list[int] = []
        self._receiving_thread = threading.get_ident()

    @property
    def epoch(self) -> int:
        """The number of the pass that is under way, or else of the next."""
        return self._at.epoch

    def set_epoch(self, epoch: int) -> None:
        """Numbers the next pass, and leaves the one under way. The source decides the order."""
        self._forget_look()
        self._record = None
        if self._at.is_midway and not (self._is_resumed and epoch == self.epoch):
            self._at = self._at.left()
        self._at = self._at._replace(epoch=int(epoch))

    def __len__(self) -> int:
        return len(self._source) if self._feed.length is None else self._feed.length

    def __bool__(self) -> bool:
        return True

    def __del__(self) -> None:
        """The source has the workers."""

    def __iter__(self) -> Iterator[Any]:
        if is_data_iter(self._source):
            return self
        if not self._mirrors_calls:
            return self._parts()
        current = self._pass_for_loop()
        return self if self._feed.is_own_iterator() else self._parts(current)

    def _pass_for_loop(self) -> Iterator[Delivery]:
        self._forget_look()
        if self._owes_reset:
            self.reset()
        if not self._is_resumed or (self._at.opening == RESET and not self._at.taken):
            self._at = self._at.left()
        return self._current_pass(ITER)

    def _parts(self, current: Iterator[Delivery] | None = None) -> Iterator[Any]:
        current = current or self._pass_for_loop()
        try:
            while (part := self._take(current)) is not END:
                yield part
        except GeneratorExit:
            # A loop over `zip` or `islice` may take the last batch and never ask for another.
            is_last = current is self._pass and self._at.taken == self._feed.length
            if is_last and messages.loop_has_run_out():
                self._at = self._at.left()
            raise

    # What a DataIter has.

    def __next__(self) -> Any:
        if (part := self._take(self._current_pass(NEXT))) is END:
            raise StopIteration
        return part

    next = __next__

    def reset(self) -> None:
        """Begins a new pass, unless that of a checkpoint has yet to go on."""
        self._forget_look()
        if self._at.has_ended or not self._is_resumed:
            self._at = self._at.left()
            if self._mirrors_calls or is_data_iter(self._source):
                self._current_pass(RESET)

    @property
    def provide_data(self) -> list[Any]:
        return self._resized(self._source.provide_data)

    @property
    def provide_label(self) -> list[Any] | None:
        return self._source.provide_label and self._resized(self._source.provide_label)

    def __getattr__(self, name: str) -> Any:
        """The source's settings, such as `default_bucket_key`."""
        if name.startswith("_") or callable(found := getattr(self._source, name)):
            raise AttributeError(f"A DistributedLoader has no attribute {name!r}.")
        return found

    def _resized(self, descriptions: Sequence[Any]) -> list[Any]:
        found = []
        for one in descriptions:
            if (axis := parts.axis_of(one)) >= 0:
                if (size := one[1][axis]) < self._ranks:
                    raise ValueError(
                        f"A Module cannot be bound to a batch of {size} on {self._ranks} ranks, "
                        "since each needs a sample. Give the iterator all ranks' batch_size."
                    )
                start, stop = even_spans(size, self._ranks)[self._rank]
                one = parts.resized(one, stop - start)
            found.append(one)
        return found

    # The passes.

    def _current_pass(self, opening: str) -> Iterator[Delivery]:
        """If there is none, the script's call `opening` begins one."""
        at = self._at
        if self._feed.is_behind:
            self._feed.catch_up(None if at.has_ended else at.taken, at.checksum)
        if at.has_ended:
            opening = opening if self._mirrors_calls else USUAL
            self._pass = None
            self._feed.begin(opening)
            self._at = Place(False, at.epoch, at.passes + 1, opening=opening)
            self._is_resumed = self._owes_reset = False
        if self._pass is None:
            self._pass = self._loaded(self._at) if self._by_indices else self._feed.deliveries()
        return self._pass

    def _take(self, current: Iterator[Delivery]) -> Any:
        if current is not self._pass:
            raise RuntimeError(
                "This iterator's pass is over, since checkpoint.load or a newer pass has moved the "
                "DistributedLoader. Make the iterator after the load, and give a loop inside the "
                "loop a loader of its own."
            )
        self._feed.balancer.start()
        at, delivery = self._at, next(current, None)
        self._look = None
        if delivery and self._may_look:
            self._look = _Look(at, delivery, job.steps())
        self._may_look = self._is_resumed = False
        self._receiving_thread = threading.get_ident()
        if not delivery:
            self._feed.balancer.stop_at_step(0)
            if self._record:
                self._record.end()
            self._at = at._replace(has_ended=True, epoch=at.epoch + (not at.has_ended))
            return END
        self._before, self._at = at, at._replace(taken=at.taken + 1, checksum=delivery.checksum)
        self.batch_size = delivery.size
        if not (self._record and at.taken):
            self._record = passes.Pass()
        self._record.enter()
        self._record.batch = at.passes, at.taken
        self._record.drawn_directly += delivery.size
        start, stop = delivery.spans[self._rank]
        self._feed.balancer.stop_at_step(stop - start)
        is_short = any(a == b for a, b in delivery.spans)
        if short_batches.note_batch(self._members, is_short, is_idle=start == stop):
            history.after_mark()
        if start == stop:
            empty.note(self, delivery.content, delivery.size)
        return delivery.content

    def _forget_look(self) -> None:
        look, self._look = self._look, None
        if not (look and self._pass and self._at.is_midway and look.steps == job.steps()):
            return
        if look.before.is_midway:  # the checkpoint's pass goes on, from that batch
            self._at, self._is_resumed = look.before, True
            self._pass = itertools.chain([look.delivery], self._pass)
        else:
            self._at = self._at._replace(has_ended=True)

    def _loaded(self, at: Place) -> Iterator[Delivery]:
        """The DataLoader is given this rank's indices, which its workers ask for ahead."""
        fetched: collections.deque[Delivery] = collections.deque()
        has_workers = loaders.has_workers(self._source)

        def own_indices() -> Iterator[loading.Placed]:
            for number, delivery in enumerate(self._feed.deliveries(), at.taken):
                fetched.append(delivery)
                if (has_workers or self._ranks > 1) and not self._worker_seeds:
                    self._worker_seeds += randomness.digests()
                start, stop = delivery.spans[self._rank]
                # A rank with no sample loads one, to learn the form of a batch.
                indices = delivery.content[start:stop] or delivery.content[:1]
                yield loading.Placed(indices, self._worker_seeds, (at.passes, number, self._rank))

        if has_workers or self._ranks == 1:
            batches = loading.with_batch_sampler(self._source, own_indices(), self._source.__iter__)
        else:
            batches = (self._load_apart(indices) for indices in own_indices())
        for batch in batches:
            delivery = fetched.popleft()
            part = parts.emptied(batch) if self._is_empty(delivery) else batch
            yield delivery._replace(content=part)

    def _load_apart(self, indices: loading.Placed) -> Any:
        """Keeps the transforms off the script's generators, which may be alike on all ranks."""
        dataset = loaders.dataset(self._source)
        own = DataReach([dataset, loaders.batchify(self._source)]).generators
        with randomness.for_loading(self._rank), held.branched(own, indices.place):
            # MXNet's generators take milliseconds to seed, so they just go on in this stream.
            randomness.seed_shared(indices.seeds, indices.place)
            return loaders.make_batch(self._source, [dataset[index] for index in indices])

    def _is_empty(self, delivery: Delivery) -> bool:
        start, stop = delivery.spans[self._rank]
        return start == stop

    @contextlib.contextmanager
    def _fetching_ahead(self) -> Iterator[None]:
        """For `Module.fit`, which takes the next batch before it calls back."""
        self._is_ahead = True
        try:
            yield
        finally:
            self._is_ahead = False

    # What a checkpoint asks of a sampler.

    def _settings(self) -> Saved:
        return {"kind": "loader", "length": self._feed.samples, "seed": None, "shuffle": None}

    def _saved(self) -> Saved:
        if self._at.is_midway and self._receiving_thread != threading.get_ident():
            raise RuntimeError(
                "Another thread takes this loader's batches, perhaps ahead of the training, so a "
                "resumed run would skip samples. Let the source prefetch, or save between epochs."
            )
        if self._record:
            self._record.check_trained(ranks=1)  # it has counted all ranks' samples
        at = self._before if self._is_ahead and self._at.is_midway else self._at
        # `Module.fit` resets after an epoch's callbacks, and a resumed one begins without that.
        owes_reset = self._owes_reset or (self._mirrors_calls and self._is_ahead and at.has_ended)
        own = {"position": at._asdict(), "owes_reset": owes_reset}
        return {**self._settings(), **own, **self._feed.saved()}

    def _resumed_position(self, everyones: Sequence[Saved]) -> Saved:
        for one in everyones:
            if one["source"]:
                return one
        raise ValueError("its loader was saved without its first rank, which reads the source")

    def _resume(self, saved: Saved, first: Saved, seeds: list[int]) -> None:
        self._feed.resume(saved if saved["source"] else first)
        self._at, self._worker_seeds = Place(**saved["position"]), list(seeds)
        self._owes_reset = saved.get("owes_reset", False)
        self._pass = self._record = self._look = None
        self._may_look = self._is_resumed = True
        self._receiving_thread = threading.get_ident()


fetching_ahead = DistributedLoader._fetching_ahead  # noqa: SLF001


def _check_source(batches: object) -> None:
    inside = [batches, *(owner[key] for _, (owner, key) in orders.slots(batches))]
    if any(isinstance(one, (DistributedSampler, DistributedLoader)) for one in inside):
        raise ValueError(
            "These batches are one rank's share already, so most of the data would be left out. "
            "Use either DistributedSampler or DistributedLoader, and that once."
        )
    if isinstance(batches, Iterator) and not has_reset(batches):
        raise TypeError(
            f"A {type(batches).__name__} gives its batches only once, and DistributedLoader needs "
            "them for each epoch and for a resume. Give it a list, or an object whose __iter__ "
            "returns a new iterator."
        )
    if not isinstance(batches, Iterable) or isinstance(batches, (str, bytes, Dataset)):
        raise TypeError(
            "DistributedLoader takes batches, such as a DataLoader, a DataIter or a list, and not "
            f"a {type(batches).__name__}."
        )
