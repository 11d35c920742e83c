"""Notes what a script does during a sampler's or a loader's pass, to refuse two silent faults.

A pass that the script has drawn whole, as by `list(sampler)`, looks finished. A checkpoint in the
middle of it would skip the rest. And a pass with no step in it is an evaluation, whose metric must
not count the samples that are repeated to even the ranks' shares.
"""

from __future__ import annotations

import weakref

from kvstore_hvd import job
from kvstore_hvd.data_parallel import sampler_check

_latest: list[weakref.ref[Pass]] = []  # the one that the script has last had a sample of


class Pass:
    """One pass on one rank."""

    def __init__(self) -> None:
        self.has_repeats = False  # whether the script has had a repeated sample
        self.drawn_directly = 0  # samples that no batch sampler has asked for
        self.batch: tuple[int, int] | None = None  # a DistributedLoader's latest, as all name it
        self._first_step = job.steps()
        self._last_step: int | None = None  # before the script turned to other samples
        self._stepped: dict[str, float] | None = None  # at its end, if it was drawn whole

    @property
    def is_evaluation(self) -> bool:
        return self._first_step == (job.steps() if self._last_step is None else self._last_step)

    def enter(self) -> None:
        if latest() is not self:
            if last := latest():
                last._last_step = job.steps()  # noqa: SLF001
            _latest[:] = [weakref.ref(self)]
            self._last_step = None

    def end(self) -> None:
        self.batch = None
        if self.drawn_directly > 1 and job.steps() == self._first_step:
            self._stepped = dict(sampler_check.samples_stepped)

    def check_trained(self, ranks: int) -> None:
        """Steps whose batch sizes add up to the pass show that the script is done with it."""
        if self._stepped is None or job.steps() == self._first_step:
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


def latest() -> Pass | None:
    return _latest[0]() if _latest else None


def latest_batch() -> tuple[int, int] | None:
    return last.batch if (last := latest()) else None
