"""Equal shards of a data set, so that all ranks take the same number of steps.

All ranks compute the same order for an epoch (plans/epochs.py), and take its samples in turn. The
subtle part is the position that a checkpoint saves. A DataLoader draws indices well ahead of the
training, so drawing one does not move the position. The loader notes each move, and hands it back
when the script gets that batch (batches.py).
"""

from __future__ import annotations

import contextlib
import itertools
import operator
import threading
from collections.abc import Iterator, Sequence, Sized
from typing import Any

import mxnet as mx

from kvstore_hvd import job, messages
from kvstore_hvd.data_parallel import sampler_check
from kvstore_hvd.plans.epochs import EpochOrder, EpochSplit
from kvstore_hvd.store import Horovod
from kvstore_hvd.training import batches, positions
from kvstore_hvd.training.batches import Move
from kvstore_hvd.training.passes import Pass
from kvstore_hvd.training.positions import Position

Saved = dict[str, Any]  # one rank's sampler, as a checkpoint holds it


class DistributedSampler(mx.gluon.data.Sampler):
    """This rank's indices for a DataLoader, reshuffled in every pass.

    `data` is a data set or its length. If the ranks do not divide it, a few samples are repeated,
    or with `drop_last` left out. With `pad=False` each comes exactly once, and the ranks' shares
    may differ by one. `seed` must be the same on all ranks.
    """

    def __init__(
        self,
        data: int | Sized,
        kvstore: Horovod | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        pad: bool = True,
    ) -> None:
        store = Horovod() if kvstore is None else kvstore
        self._rank, self._ranks = store.rank, store.num_workers
        self._length = len(data) if isinstance(data, Sized) else operator.index(data)
        self._shuffle, self._seed = bool(shuffle), operator.index(seed)
        self._division = EpochSplit(self._ranks, bool(drop_last), bool(pad))
        if self._length < (self._ranks if drop_last else 1):
            raise ValueError(f"{self._length} samples are too few for {self._ranks} ranks.")
        if self._seed < 0:
            raise ValueError(f"seed must not be negative, but is {seed}.")
        self._at = Position()
        self._resumed = False
        self._worker_seeds: list[int] = []  # chosen at the first fetch
        # The position and the job's steps before the first pass; () once it is past.
        self._before_look: tuple[Any, ...] | None = None
        self._version = 0  # counts the times that the position has been set from outside
        self._receiving_thread = threading.get_ident()
        self._pass: Pass | None = None  # the latest

    @property
    def epoch(self) -> int:
        """The number of the pass that is under way, or else of the next."""
        return self._at.epoch

    def set_epoch(self, epoch: int) -> None:
        """Chooses the next pass's order. Without this call the passes count up from 0."""
        self._pass = None
        if epoch != self._at.epoch or self._at.begun:
            self._at = Position(operator.index(epoch))
            self._version += 1

    def __len__(self) -> int:
        """That of a whole epoch, also where a resumed pass has only the rest of one."""
        return len(self._division.places(self._length, 0, self._rank))

    def __iter__(self) -> Iterator[int]:
        version, first_reader = self._version, batches.drawing()
        at = self._begin(first_reader)
        share = self._division.share(self._order(at), at.start, at.skipped, self._rank)
        try:
            for sample in itertools.chain(at.carried, itertools.islice(share, at.taken, None)):
                before, is_carried = at, bool(at.carried)
                taken = at.taken if is_carried else at.taken + 1
                at = at._replace(taken=taken, carried=at.carried[1:], begun=True)
                if sample in at.omitted and not is_carried:
                    continue
                if reader := batches.drawing():
                    reader.drew(self, before, Move(at, version), sample)
                else:
                    self._deliver(Move(at, version), is_direct=True)
                yield sample
        except GeneratorExit:
            self._dropped_at(at)
            raise
        finally:  # a batch sampler may also end its pass by dropping this iterator
            if (reader := batches.drawing()) and reader is first_reader and self in reader.draws:
                reader.draws[self].has_ended = True
        if reader and self in reader.draws:
            reader.draws[self].has_ended = True
        elif version == self._version:
            self._deliver(Move(Position(at.epoch + 1), version))

    def _begin(self, reader: batches.Batches | None) -> Position:
        if reader and self in reader.draws:
            at = Position(reader.draws[self].latest.epoch + 1)
        elif self._at.begun:  # the last pass was cut short
            at = self._at = Position(self._at.epoch + 1)
        elif self._resumed:
            at = self._at
        else:  # the batch sampler still has the samples that roll over
            at = self._at._replace(carried=())
        return reader.begin(self, at, self._version) if reader else at.settled()

    def _order(self, at: Position) -> EpochOrder:
        return EpochOrder(
            self._length, (self._seed, at.epoch) if self._shuffle else None, at.by_table
        )

    def _deliver(self, move: Move, is_direct: bool = False) -> None:
        at = move.position
        if not self._is_current(move):
            if self._resumed and at.begun:
                raise RuntimeError(
                    "These batches come from an iterator that was made before checkpoint.load, and "
                    "not from the checkpoint's position. Make the iterator after the load."
                )
            return
        if at.begun and not (self._at.begun and self._at.epoch == at.epoch) and self._ranks > 1:
            sampler_check.note(self, self._rank, self._ranks, self._describe(at))
        self._note(at, is_direct)
        self._at, self._resumed, self._receiving_thread = at, False, threading.get_ident()

    def _note(self, at: Position, is_direct: bool) -> None:
        if not at.begun:
            if self._pass and self._at.begun:
                self._pass.end()
            return
        if not (self._pass and self._at.begun and self._at.epoch == at.epoch):
            self._pass = Pass()
        self._pass.enter()
        self._pass.drawn_directly += is_direct
        places = self._own_places(at)
        if places and at.taken >= len(places) and places[-1] >= self._length - len(at.skipped):
            self._pass.has_repeats = True

    @contextlib.contextmanager
    def _unpadded(self) -> Iterator[None]:
        """For a pass that is known to be an evaluation."""
        before, self._division = self._division, self._division._replace(pad=False)
        try:
            yield
        finally:
            self._division = before

    def _dropped_at(self, at: Position) -> None:
        """A loop over `zip` or `islice` may take the last batch and never ask for another. If such
        a loop has run out, the epoch is over. One that `break` has left may have been stopped."""
        if at is not self._at or not at.begun or at.ahead or at.carried:
            return
        if at.taken >= len(self._own_places(at)) and messages.loop_has_run_out():
            self._at = Position(at.epoch + 1)

    def _own_places(self, at: Position) -> range:
        return self._division.places(self._length - len(at.skipped), at.start, self._rank)

    def _describe(self, at: Position) -> str:
        """All that the ranks must agree on. With unequal shares, one may reach an epoch first."""
        _, drop_last, pad = self._division
        text = f"{self._length} samples, drop_last={drop_last}, pad={pad}, "
        if not self._shuffle:
            return f"{text}shuffle=False"
        return f"{text}seed={self._seed}" + (f" in epoch {at.epoch}" if drop_last or pad else "")

    def _forget_first_look(self, batch_size: int) -> None:
        """Scripts often take one batch for its shapes, which must not count as an epoch."""
        before, self._before_look = self._before_look, ()
        if before is None:
            self._before_look = self._at, self._resumed, job.steps()
        elif before and self._at.begun and self._at.epoch == before[0].epoch:
            is_one_batch = self._at.taken - before[0].taken <= batch_size
            if is_one_batch and job.steps() == before[2]:
                self._at, self._resumed = before[:2]

    def _is_current(self, move: Move) -> bool:
        return move.version == self._version

    def _place_of(self, at: Position) -> tuple[int, ...]:
        """Tells a batch apart from all others of the run, on any rank."""
        place = self._seed, at.epoch, at.start + at.taken * self._ranks + self._rank
        return (*place, at.ahead.batches) if at.ahead else place

    def _resumed_carried(self) -> list[int] | None:
        return list(self._at.carried) if self._resumed else None

    def _saved(self) -> Saved:
        if self._at.begun and self._receiving_thread != threading.get_ident():
            raise RuntimeError(
                "Another thread takes this sampler's batches, perhaps ahead of the training, so a "
                "resumed run would skip samples. Let a DataLoader prefetch, by its num_workers and "
                "thread_pool, or save between epochs."
            )
        if self._pass:
            self._pass.check_trained(self._ranks)
        return {**self._settings(), "position": positions.to_plain(self._at)}

    def _settings(self) -> Saved:
        order = {"length": self._length, "seed": self._seed, "shuffle": self._shuffle}
        return {**order, **self._division._asdict(), "rank": self._rank}

    def _resumed_position(self, everyones: Sequence[Saved]) -> Position:
        """From the saved samplers of one division of the data."""
        first = everyones[0]
        if "position" not in first:  # format versions 1 to 3
            carried = tuple(first.get("carried", ()))
            joined = Position(first["epoch"], first["drawn"], carried=carried)
            joined = joined._replace(by_table=bool(first["drawn"]))
            return positions.divide(joined, self._division, self._rank)
        division = EpochSplit(first["ranks"], first["drop_last"], first["pad"])
        found = {one["rank"]: positions.from_plain(one["position"]) for one in reversed(everyones)}
        # A rank that has saved alone knows only how many turns all have had.
        assumed = found[first["rank"]]._replace(omitted=frozenset(), carried=(), ahead=None)
        saved = [found.get(rank, assumed) for rank in range(division.ranks)]
        if division == self._division:
            return saved[self._rank]
        if len({position.epoch for position in saved}) > 1:
            raise ValueError(f"its ranks were in different epochs. Load it on {division.ranks}")
        key = (first["seed"], saved[0].epoch) if first["shuffle"] else None
        joined = positions.join(saved, EpochOrder(self._length, key, saved[0].by_table), division)
        return positions.divide(joined, self._division, self._rank)

    def _resume(self, saved: Saved, position: Position, seeds: list[int]) -> None:
        self._worker_seeds, self._before_look = list(seeds), None
        self._seed, self._shuffle = saved["seed"], saved.get("shuffle", self._shuffle)
        self._at, self._resumed, self._pass = position, True, None
        self._version += 1


# For checkpoints and loaders. As public methods, they would be a part of the sampler's interface.
# ruff: noqa: SLF001
is_current, place_of = DistributedSampler._is_current, DistributedSampler._place_of
resumed_carried = DistributedSampler._resumed_carried
forget_first_look, unpadded = DistributedSampler._forget_first_look, DistributedSampler._unpadded
# A DistributedLoader has the rest too.
settings_of, saved_form = operator.methodcaller("_settings"), operator.methodcaller("_saved")
worker_seeds = operator.attrgetter("_worker_seeds")


def resumed_position(sampler: Any, everyones: Sequence[Saved]) -> Any:
    return sampler._resumed_position(everyones)


def resume(sampler: Any, saved: Saved, position: Any, seeds: list[int]) -> None:
    sampler._resume(saved, position, seeds)
