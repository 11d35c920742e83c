"""Notes what a script does during a sampler's or a loader's pass, to refuse two silent faults.

A pass that the script has drawn whole, as by `list(sampler)`, looks finished. A checkpoint in the
middle of it would skip the rest. And a pass that trains nothing is an evaluation, whose metric must
not count the samples that are repeated to even the ranks' shares.

A script trains by the steps of a Trainer or Module, or else by summing gradients by hand. A sum
alone does not show that, since an evaluation may sum its figures at the end. Nor does a backward
pass alone, since an evaluation may need the gradient of its input.
"""

from __future__ import annotations

import weakref

from kvstore_hvd import job
from kvstore_hvd.data_parallel import sampler_check
from kvstore_hvd.events import horovod_summed, store_summed
from kvstore_hvd.params.provenance import history

_latest: list[weakref.ref[Pass]] = []  # the one that the script has last had a sample of


class Pass:
    """One pass on one rank."""

    def __init__(self) -> None:
        self.has_repeats = False  # whether the script has had a repeated sample
        self.drawn_directly = 0  # samples that no batch sampler has asked for
        self.batch: tuple[int, int] | None = None  # a DistributedLoader's latest, as all name it
        self._first_step = job.steps()
        self._first_backward, self._trains_by_hand = history.passes, False
        self._last_step: int | None = None  # before the script turned to other samples
        self._stepped: dict[str, float] | None = None  # at its end, if it was drawn whole

    @property
    def is_evaluation(self) -> bool:
        last_step = job.steps() if self._last_step is None else self._last_step
        return self._first_step == last_step and not self._trains_by_hand

    def enter(self) -> None:
        if latest() is not self:
            if last := latest():
                last._last_step = job.steps()  # noqa: SLF001
            _latest[:] = [weakref.ref(self)]
            self._last_step = None

    def note_sum(self) -> None:
        self._trains_by_hand |= history.passes > self._first_backward

    def end(self) -> None:
        self.batch = None
        if self.drawn_directly > 1 and not self._has_trained():
            self._stepped = dict(sampler_check.samples_stepped)

    def check_trained(self, ranks: int) -> None:
        """Steps whose batch sizes add up to the pass show that the script is done with it."""
        if self._stepped is None or not self._has_trained():
            return
        drawn = self.drawn_directly * ranks
        for name, samples in sampler_check.samples_stepped.items():
            done = samples - self._stepped.get(name, 0)
            if drawn - ranks + 0.5 < done < drawn + sampler_check.latest_batch[name]:
                return
        raise RuntimeError(
            "The script has drawn this sampler's or loader's whole epoch at once, as by list(), so "
            "a resumed run would skip what has not been trained on yet. Take each batch from a "
            "loader or a BatchSampler when it is needed. If the epoch is over, or was an "
            "evaluation, say so by sampler.set_epoch(sampler.epoch) before the save."
        )

    def _has_trained(self) -> bool:
        return job.steps() != self._first_step or self._trains_by_hand


def latest() -> Pass | None:
    return _latest[0]() if _latest else None


def latest_batch() -> tuple[int, int] | None:
    return last.batch if (last := latest()) else None


def _note_sum(*_: object) -> None:
    if last := latest():
        last.note_sum()


store_summed.listen(_note_sum)
horovod_summed.listen(_note_sum)
