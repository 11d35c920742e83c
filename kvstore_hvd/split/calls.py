"""Decides for each call whether it is split, and runs it so.

A call is split only by a plan that a trial has made for calls of its kind and size. The trial is
repeated ever more rarely as training goes on. In between, a call that does anything which its trial
has not seen is undone, and tried anew. What cannot be split runs whole on every rank.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import enum
from collections.abc import Hashable
from typing import Any

import mxnet as mx

from kvstore_hvd import mxcompat
from kvstore_hvd.comm.group import Group
from kvstore_hvd.data_parallel.balancer import Balancer
from kvstore_hvd.split import agreement, layout, trial
from kvstore_hvd.split.call import Call, Results
from kvstore_hvd.split.exchange import Division
from kvstore_hvd.split.gradients import Gradients
from kvstore_hvd.split.layout import Axes
from kvstore_hvd.split.noise import Noise
from kvstore_hvd.split.operators import Trace, UnsplittableError
from kvstore_hvd.split.tally import tally
from kvstore_hvd.split.trial import Plan, Refusal

# A trial costs more than a whole call, so a larger batch gets one only if its size comes again.
_LARGE_BATCH = 1024
_UNCLEAR_TRIALS = 8  # so many may fail in a row for what may pass, such as weights of no shape yet


class Whole(enum.Enum):
    """Stands for the result of a call that the caller has to run itself."""

    FOR_NOW = enum.auto()
    REFUSED = enum.auto()  # what it calls in turn may still be split


@dataclasses.dataclass
class _Kind:
    """What is known of the calls with one signature."""

    sizes: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)
    plans: dict[tuple[Axes, int], Plan] = dataclasses.field(default_factory=dict)
    unclear_trials: int = 0
    is_refused: bool = False
    fails_if_tiny: bool = False


class Splitter:
    """Splits the calls of one block or graph."""

    def __init__(
        self, group: Group, gradients: Gradients, noise: Noise, balancer: Balancer
    ) -> None:
        self._group, self._gradients, self._noise = group, gradients, noise
        self._balancer = balancer
        self._kinds: dict[Hashable, _Kind] = collections.defaultdict(_Kind)
        self._axes: dict[Hashable, Axes] = {}  # the latest that have held, by the call's structure
        self._calls = self._new_trials = 0
        self._has_told = False

    def call(self, call: Call) -> Any:
        """The call's result, or a Whole."""
        self._calls += 1
        kind = self._kinds[call.signature]
        for _ in range(2):
            plan = self._plan(call, kind)
            if isinstance(plan, Whole):
                break
            with contextlib.suppress(_UnforeseenError):
                return self._run(call, plan)
            plan.is_doubted = True
        else:
            reason = Refusal("it runs other operators than in its trial, or gives other shapes")
            plan = self._refuse(call, kind, reason)
        self._gradients.note_whole(call)
        tally.whole += 1
        return plan

    def _plan(self, call: Call, kind: _Kind) -> Plan | Whole:
        if reason := self._gradients.obstacle(call):
            return self._refuse(call, kind, reason)
        size, known = self._group.size, self._axes.get(call.structure)
        if known and not layout.count_samples(call.shapes, known):
            known = None
        candidates = [known] if known else layout.candidates(call.shapes, size)
        samples = layout.count_samples(call.shapes, candidates[0]) if candidates else None
        if not samples or samples < size or not all(map(all, call.shapes)):
            return Whole.FOR_NOW
        if self._gradients.awaits_first_pass(call):
            return Whole.FOR_NOW

        plan = kind.plans.get((candidates[0], samples))
        if plan and not plan.is_due(self._balancer.spans(samples)):
            return plan
        # A block may well fail on a part of one sample. Such a batch is cheap, so that is no news.
        is_tiny = samples < 2 * size if known else any(n < size for n in call.shapes[0][:1])
        kind.sizes[samples] += 1
        if kind.is_refused:
            return Whole.REFUSED
        if not plan or plan.is_doubted:
            if (is_tiny and kind.fails_if_tiny) or not self._is_worth_a_trial(call, kind, samples):
                return Whole.FOR_NOW
            self._new_trials += 1

        self._compare_ranks(call, call.weights)
        candidates = list(dict.fromkeys([*candidates, *layout.candidates(call.shapes, size)]))
        verdict = trial.examine(self._group, call, candidates, self._balancer.spans)
        if isinstance(verdict, Plan):
            return self._adopt(call, kind, verdict, plan)
        tally.note_reason(call, verdict)
        if not verdict.is_lasting and kind.unclear_trials < _UNCLEAR_TRIALS:
            kind.unclear_trials += 1
            kind.plans.clear()
            return Whole.FOR_NOW
        if is_tiny and not plan:
            kind.fails_if_tiny = True
            return Whole.FOR_NOW
        return self._refuse(call, kind, verdict, was_split=bool(plan and not plan.is_doubted))

    def _adopt(self, call: Call, kind: _Kind, plan: Plan, earlier: Plan | None) -> Plan:
        if earlier and earlier.axes == plan.axes:
            plan.uses, plan.operators = earlier.uses, earlier.operators | plan.operators
        self._axes[call.structure] = plan.axes
        kind.unclear_trials = 0
        kind.plans[plan.axes, layout.count_samples(call.shapes, plan.axes) or 0] = plan
        return plan

    def _is_worth_a_trial(self, call: Call, kind: _Kind, samples: int) -> bool:
        if self._new_trials > 32 + self._calls // 16:  # no two of its calls are alike
            return False
        return kind.sizes[samples] > 1 or samples <= _LARGE_BATCH

    def _refuse(self, call: Call, kind: _Kind, refusal: Refusal, was_split: bool = False) -> Whole:
        kind.is_refused = True
        kind.plans.clear()
        if was_split or not self._has_told:
            tally.refuse(call, refusal, was_split)
        self._has_told = True
        return Whole.REFUSED

    def _compare_ranks(self, call: Call, weights: list[Any]) -> None:
        facts: dict[str, Any] = {
            "the shapes of its inputs": call.shapes,
            "the number of the call": self._calls,
            "--balance": self._balancer.is_on,
        }
        agreement.meet(self._group, f"a call of {call.name}", weights=len(weights), **facts)
        arrays = [*call.inputs, *(array for array in weights if array.stype == "default")]
        number = agreement.find_difference(self._group, arrays)
        if number is not None:
            what = "inputs" if number < len(call.inputs) else "weights"
            raise agreement.PartedError(f"they have different {what} in a call of {call.name}")

    def _run(self, call: Call, plan: Plan) -> Any:
        group, weights = self._group, call.weights
        turn = self._calls % len(weights)
        self._compare_ranks(call, weights[turn : turn + 1])
        division = Division(group, plan.spans)
        inputs = list(map(division.take, call.inputs, plan.axes, call.needs_gradients))
        with mxcompat.untracked():
            before = [(weights[number], weights[number].copy()) for number in plan.written]
        try:
            results = self._run_part(call, plan, division, inputs)
        except _UnforeseenError:
            call.reach.undo()
            with mxcompat.untracked():
                for array, values in before:
                    values.copyto(array)
            raise
        plan.uses += 1
        tally.split += 1
        self._balancer.count_batch()
        if mx.autograd.is_recording():
            self._gradients.note_split(call)
        parts = ((array, one) for array, one in zip(results.arrays, plan.layouts) if one)
        return results.deliver({id(array): division.join(array, one) for array, one in parts})

    def _run_part(self, call: Call, plan: Plan, division: Division, inputs: list[Any]) -> Results:
        """Raises _UnforeseenError on all ranks, if any has left the plan."""
        trace, error, shapes = Trace(), None, None
        try:
            with self._noise.own(call.context) if plan.has_noise else contextlib.nullcontext():
                self._balancer.start(call.weights)
                results = call.run(inputs, trace)
                self._balancer.stop(division.own, results.arrays)
            if len(results.arrays) == len(plan.layouts) and trace.operators <= plan.operators:
                shapes = [
                    one.resized(array.shape, division.own, division.samples) if one else array.shape
                    for array, one in zip(results.arrays, plan.layouts)
                ]
        except (UnsplittableError, Exception) as raised:
            error = raised
        reports = self._group.gather_objects((shapes, error is not None))
        if error and not all(has_failed for _, has_failed in reports):
            raise error  # the others may be waiting for this rank in a BatchNorm
        if shapes is None or None in shapes or reports.count(reports[0]) < len(reports):
            raise _UnforeseenError
        shared = [array for array, one in zip(results.arrays, plan.layouts) if not one]
        if plan.has_noise and shared and agreement.find_difference(self._group, shared) is not None:
            raise _UnforeseenError
        return results


class _UnforeseenError(Exception):
    """A split call has not gone as its trial did."""
