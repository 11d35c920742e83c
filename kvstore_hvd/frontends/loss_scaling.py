"""Dynamic loss scaling for a model of which each rank holds a part.

MXNet's scaler looks at one rank's gradients, and `amp.scale_loss` tells only the Trainer of the
rank that computes the loss.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Sequence

from mxnet.gluon import Parameter, Trainer

from kvstore_hvd import mxcompat
from kvstore_hvd.comm.group import Group
from kvstore_hvd.hooks import Method, wrap
from kvstore_hvd.mxcompat import amp, trainers
from kvstore_hvd.params.placement import placement_of

_trainers: weakref.WeakKeyDictionary[Trainer, None] = weakref.WeakKeyDictionary()  # oldest first


def note(trainer: Trainer) -> None:
    if any(placement_of(parameter).pipeline for parameter in trainers.parameters(trainer)):
        _trainers[trainer] = None


def install() -> None:
    @wrap(amp.LossScaler, "has_overflow")
    def has_overflow(original: Method, scaler: object, params: Sequence[Parameter]) -> bool:
        """Looks for an overflow on all the ranks that hold parts of the model."""
        groups = _holders_of_the_rest(params)
        # In NumPy mode MXNet's own test refuses a table's sparse gradient, even on one rank.
        if not (groups or any(placement_of(p).sums_itself for p in params)):
            return original(scaler, params)
        with mxcompat.untracked():
            overflow = not amp.all_finite([g for p in params for g in mxcompat.grads_of(p)[:1]])
            for group in groups:
                overflow = bool(group.sum_numbers([overflow], "the test for an overflow")[0])
            return original(scaler, amp.stand_in(overflow))


def _holders_of_the_rest(parameters: Sequence[Parameter]) -> list[Group]:
    """The pipeline comes last, since only some of its stages may be sliced."""
    placements = [placement_of(parameter) for parameter in parameters]
    groups = [getattr(one, axis) for axis in ("shards", "parts", "pipeline") for one in placements]
    return list({group.ranks: group for group in groups if group and group.size > 1}.values())


class PipelineScale:
    """The loss scale of one call of `forward_backward`, and the Trainers that must undo it."""

    def __init__(self, parameters: Iterable[Parameter]) -> None:
        own = set(parameters)
        scaling = filter(trainers.loss_scaler, list(_trainers))
        self.trainers = [one for one in scaling if own.intersection(trainers.parameters(one))]
        self.factor = 1.0

    @contextlib.contextmanager
    def shared(self, group: Group, last_stage: int) -> Iterator[None]:
        """What `scale_loss` does to the last stage's Trainers in the block, it does to all."""
        before = list(map(amp.gradient_scale, self.trainers))
        yield
        # By identity, since it sets a new number even where the scale has not changed.
        told = [amp.gradient_scale(one) is not old for one, old in zip(self.trainers, before)]
        for trainer, was_told in zip(
            self.trainers, told and group.broadcast_object(told, last_stage)
        ):
            if was_told:
                self.factor *= amp.expect_scaled_loss(trainer)
