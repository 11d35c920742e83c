"""Finds out whether a call can be split, and along which axes.

In a sandbox, each rank runs the whole batch, and then its own part of it, as a split call would.
The call can be split if no operator works along the samples, and the parts give the whole's
outputs and gradients. All ranks come to the same verdict.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, Callable, NamedTuple

import mxnet as mx
import numpy as np

from kvstore_hvd import devices, mxcompat
from kvstore_hvd.comm.group import Group
from kvstore_hvd.plans.layout import Span, even_spans
from kvstore_hvd.split import batch_norm, layout, sandbox
from kvstore_hvd.split.call import Call
from kvstore_hvd.split.exchange import Division
from kvstore_hvd.split.graphs import QUANTILES
from kvstore_hvd.split.layout import Axes, Layout
from kvstore_hvd.split.operators import UnreadyError, UnsplittableError
from kvstore_hvd.split.sandbox import Run, Sandbox, pattern

# A plan is tried again after so many uses, and then after every multiple of the last number.
_REPEATS = 1, 8, 32, 128, 512, 2048
_SHRINKING = 64  # little enough for float16


@dataclasses.dataclass
class Plan:
    """How to split calls like the one that was tried."""

    axes: Axes
    layouts: list[Layout | None]  # of the arrays that the call gives
    operators: set[Hashable]  # those that the trial has seen
    has_noise: bool
    written: list[int]  # the weights, by their places, that a forward pass writes into
    spans: Sequence[Span]  # each rank's samples
    wanted: Sequence[Span]  # those that were asked for, which differ if they have failed
    uses: int = 0
    is_doubted: bool = False  # since a call has left it

    def is_due(self, wanted: Sequence[Span]) -> bool:
        """Whether it needs another trial before its next use."""
        if self.is_doubted or wanted != self.wanted:
            return True
        return self.uses in _REPEATS or not self.uses % _REPEATS[-1]


class Refusal(NamedTuple):
    """Why a call runs whole."""

    reason: str
    is_located: bool = False  # whether the reason names the block at fault
    is_lasting: bool = True  # and not due to these values


_MIXES = "what it computes for a sample depends on the other samples, or on their number"


def examine(
    group: Group, call: Call, candidates: Sequence[Axes], divide: Callable[[int], Sequence[Span]]
) -> Plan | Refusal:
    """A collective call. If no candidate holds, the reason is the first one's. A call that fails
    on the parts that `divide` gives may still work on even ones."""
    with sandbox.opened(call) as opened:
        trials, refusals = [], []
        try:
            for quantile in QUANTILES:
                trials.append(_Trial(group, call, opened, quantile))
                trials[-1].run_whole()
                if not trials[-1].has_draws:
                    break
        except _RefusedError as error:
            return error.refusal
        for axes in candidates:
            samples = layout.count_samples(call.shapes, axes) or 0
            wanted, even = divide(samples), even_spans(samples, group.size)
            for spans in [even] if wanted == even else [wanted, even]:
                try:
                    return _common_plan(trials, axes, spans, wanted)
                except _RefusedError as error:
                    refusal = error.refusal
            refusals.append(refusal)
    return refusals[0]


def _common_plan(
    trials: Sequence[_Trial], axes: Axes, spans: Sequence[Span], wanted: Sequence[Span]
) -> Plan:
    """A trial whose outputs show nothing, as behind a mask of zeros, gives way to the others."""
    plans = []
    for trial in trials:
        try:
            plans.append(trial.run_part(axes, spans, wanted))
        except _RefusedError as error:
            if error.refusal.is_lasting or (trial is trials[-1] and not plans):
                raise
    if any(plan.layouts != plans[0].layouts for plan in plans):
        raise _RefusedError(Refusal(_MIXES))
    return plans[0]


class _RefusedError(Exception):
    """Is raised on all ranks."""

    def __init__(self, refusal: Refusal) -> None:
        self.refusal = refusal


class _Trial:
    """The run of the whole batch, and the runs of this rank's part that are compared with it."""

    def __init__(self, group: Group, call: Call, opened: Sandbox, quantile: float) -> None:
        self._group, self._call, self._sandbox, self._quantile = group, call, opened, quantile
        self._inputs = opened.inputs

    def run_whole(self) -> None:
        """With the BatchNorm that the parts will have. MXNet's own rounds otherwise, and a deep
        new model, such as a MobileNet, magnifies that beyond any useful tolerance."""
        self._whole = self._run(self._inputs, "it fails")
        self._has_batch_norm = self._whole.trace.has_batch_norm and mx.autograd.is_training()
        self.has_draws = self._whole.trace.has_draws
        self._head_gradients = [pattern(values.shape) for values in self._whole.values]
        try:
            self._gradients = self._backward(self._whole, self._head_gradients, None)
        except mx.MXNetError:  # through an output that the script cannot train on either
            self._gradients = None
            _clear_errors()
        self._written_by_both_passes = self._sandbox.written()
        if self._has_batch_norm and not batch_norm.covers(self._call.context):
            raise _RefusedError(Refusal("its BatchNorm cannot cover all ranks on this device"))

    def run_part(self, axes: Axes, spans: Sequence[Span], wanted: Sequence[Span]) -> Plan:
        division = Division(self._group, spans)
        if self._call.has_list_of(division.samples):
            raise _RefusedError(Refusal("it takes a list or a NumPy array that may go by sample"))
        with mxcompat.untracked():
            inputs = [
                array if axis is None else division.cut(array, Layout(axis))
                for array, axis in zip(self._inputs, axes)
            ]
        failure = "it fails on a part of the batch"
        if self._has_batch_norm:  # in which the others would wait for a rank that has failed
            with batch_norm.local():
                self._agree(self._compare_forms(self._run(inputs, failure), division.samples))
        part = self._run(inputs, failure)
        self._agree(self._compare_forms(part, division.samples))
        layouts = self._find_layouts(part, division)
        if self._gradients is not None:
            self._compare_gradients(part, axes, layouts, division)
            self._compare_writes(self._written_by_both_passes, self._sandbox.written())
        operators, has_noise = part.trace.operators, part.trace.has_noise
        return Plan(axes, layouts, operators, has_noise, list(part.written), spans, wanted)

    def _run(self, inputs: list[Any], failure: str) -> Run:
        refusal = None
        try:
            run = self._sandbox.run(inputs, self._quantile)
        except UnreadyError as error:
            refusal = Refusal(str(error), is_lasting=False)
        except UnsplittableError as error:
            refusal = Refusal(str(error), is_located=True)
        except Exception as error:
            lines = [
                line for line in str(error).splitlines() if not line.startswith(("Trace", " "))
            ]
            refusal = Refusal(f"{failure} ({type(error).__name__}: {''.join(lines[:1])[:200]})")
        if refusal:
            _clear_errors()
        self._agree(refusal)
        return run

    def _agree(self, refusal: Refusal | None) -> None:
        if found := next(filter(None, self._group.gather_objects(refusal)), None):
            raise _RefusedError(found)

    def _compare_forms(self, part: Run, samples: int) -> Refusal | None:
        whole = self._whole
        if one := whole.trace.suspects.find_mixing(part.trace.suspects, samples):
            return Refusal(f"{one.place} mixes the samples, in `{one.operator}`", True)
        if len(whole.arrays) != len(part.arrays) or not _are_equal(whole.plain, part.plain):
            return Refusal("what it returns beside arrays depends on the number of samples")
        return None

    def _find_layouts(self, part: Run, division: Division) -> list[Layout | None]:
        where = division.samples, division.span
        own = []
        for whole, found in zip(self._whole.values, part.values):
            options = layout.possible_layouts(whole.shape, found.shape, where[0], division.own)
            tolerance = self._tolerance(whole)
            own.append({o for o in options if layout.agrees(whole, found, o, *where, tolerance)})
        common = [set.intersection(*sets) for sets in zip(*self._group.gather_objects(own))]
        if not all(common):
            raise _RefusedError(Refusal(_MIXES))
        self._compare_writes(self._whole.written, part.written)
        # Values that are all alike, or are no numbers, agree with anything.
        is_void = any(v.dtype.kind == "f" and v.size and np.isnan(v).all() for v in part.values)
        is_open = is_void or any(len(options) > 1 for options in common)
        unclear = Refusal("its outputs do not show where their samples lie", is_lasting=False)
        self._agree(unclear if is_open else None)
        return [options.pop() for options in common]

    def _compare_writes(self, whole: dict[int, np.ndarray], part: dict[int, np.ndarray]) -> None:
        are_alike = whole.keys() == part.keys() and all(
            layout.agrees(values, part[n], None, 1, (0, 1), self._tolerance(values))
            for n, values in whole.items()
        )
        self._agree(None if are_alike else Refusal("it writes what it has seen into an array"))

    def _tolerance(self, values: np.ndarray) -> float:
        """BatchNorm magnifies rounding, and a GPU picks its algorithms by the batch's size."""
        if values.dtype == np.float16:
            return 1e-1
        return 1e-2 if self._has_batch_norm or devices.is_gpu(self._call.context) else 1e-3

    def _compare_gradients(
        self, part: Run, axes: Axes, layouts: list[Layout | None], division: Division
    ) -> None:
        """A ReLU that tips over moves a gradient by far more than rounding, so this finds only
        gross faults, such as an operator that ignores or clips the gradient that it is given.
        The part gets smaller head gradients than the whole, which makes those faults larger."""
        size, where = self._group.size, (division.samples, division.span)
        heads = [
            layout.part_of(gradient, one, *where) * (size if one else 1) / _SHRINKING
            for gradient, one in zip(self._head_gradients, layouts)
        ]
        found = self._backward(part, heads, (axes, division))
        expected, norms = self._gradients.T
        means = self._group.sum_numbers(found[:, 0], "a trial's gradients") * _SHRINKING / size
        is_wrong = np.abs(means - expected) > 0.2 * norms + 1e-2 * np.linalg.norm(norms)
        self._agree(
            Refusal("its gradients are not the sums of its samples'") if any(is_wrong) else None
        )

    def _backward(
        self, run: Run, heads: list[np.ndarray], cut: tuple[Axes, Division] | None
    ) -> Any:
        """For each gradient, its product with the pattern, and its norm."""
        gradients = self._sandbox.backward(run, heads)
        if gradients is None:
            return None
        patterns = (pattern(gradient.shape) for gradient in gradients)
        pairs = list(zip(gradients, patterns))
        for number, (array, shape) in enumerate(zip(run.inputs, self._call.shapes)):
            if array.grad is not None:
                own = pattern(shape)
                if cut and (axis := cut[0][number]) is not None:
                    own = layout.part_of(own, Layout(axis), cut[1].samples, cut[1].span)
                pairs.append((array.grad.asnumpy(), own))
        floats = (
            (one.astype("float32", copy=False).ravel(), other.ravel()) for one, other in pairs
        )
        return np.array([(one @ other, np.linalg.norm(one)) for one, other in floats]).reshape(
            -1, 2
        )


def _are_equal(these: list[Any], those: list[Any]) -> bool:
    return len(these) == len(those) and all(
        one is other or np.array_equal(one, other) for one, other in zip(these, those)
    )


def _clear_errors() -> None:
    with contextlib.suppress(Exception):
        mx.nd.waitall()
