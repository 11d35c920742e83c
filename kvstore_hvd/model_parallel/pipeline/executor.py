"""Carries out one rank's actions for one batch: the passes of microbatches through its stages."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Callable

import mxnet as mx
from mxnet.context import Context
from mxnet.gluon import Block, Parameter
from mxnet.ndarray import NDArray

from kvstore_hvd import mxcompat
from kvstore_hvd.arrays import dtype_name
from kvstore_hvd.model_parallel.functions import on_tape
from kvstore_hvd.model_parallel.pipeline.link import Layout, Link, layout_of
from kvstore_hvd.model_parallel.recomputation import Recomputation
from kvstore_hvd.model_parallel.samples import differ, excerpt, sample
from kvstore_hvd.native import clock
from kvstore_hvd.plans.schedules import StagePass

Arrays = list[NDArray]


@dataclass
class Stage:
    """Consecutive blocks on this rank, and the links to the stages before and after them."""

    blocks: Sequence[Block]
    parameters: Sequence[Parameter]
    upstream: Link | None
    downstream: Link | None


@dataclass
class _InFlight:
    """A microbatch between its two passes through a stage."""

    inputs: Arrays
    outputs: Arrays  # none if they are to be computed again
    gradient_layout: Layout
    recomputation: Recomputation | None
    excerpts: Arrays  # of the outputs, if they are to be computed again


class Executor:
    """Runs a list of actions. Each first receives, while the one before it still computes, and
    then waits for that one. Otherwise MXNet would interleave the two, and be late with both."""

    def __init__(
        self,
        stages: Mapping[int, Stage],
        compute: Callable[[Stage, int, Arrays], Arrays],
        inputs: Sequence[Arrays],
        context: Context,
    ) -> None:
        self.results: dict[int, Arrays] = {}  # of the last stage, by microbatch
        self._stages, self._compute, self._inputs, self._context = stages, compute, inputs, context
        self._in_flight: dict[StagePass, _InFlight] = {}  # by the forward pass
        self._running: Arrays = []
        self._repeated: list[tuple[int, Arrays, Arrays]] = []  # a stage, and both passes' excerpts

    def predict(self, actions: Sequence[StagePass]) -> None:
        for action in _forward_passes(actions):
            inputs = self._receive(action)
            with mx.autograd.pause():
                self._send(action, self._run(action, inputs))
        self._flush()

    def train(self, actions: Sequence[StagePass], recompute: bool, loss: object) -> None:
        for action, following in zip(actions, [*actions[1:], None]):
            if action.kind == "forward":
                due_next = following == action._replace(kind="backward")
                self._forward(action, recompute and not due_next, loss)
            else:
                self._backward(action._replace(kind="forward"))
        self._flush()
        self._check_repeated()

    def _forward(self, action: StagePass, recompute: bool, loss: object) -> None:
        stage, inputs = self._stages[action.stage], self._receive(action)
        blocks = list(stage.blocks)
        if isinstance(loss, Block) and not stage.downstream:
            blocks.append(loss)
        recomputation = Recomputation(blocks) if recompute else None
        outputs = self._record(action, inputs)
        layout = layout_of(_floats(outputs))
        if recomputation and recomputation.is_possible():
            outputs = [array.detach() for array in outputs]
            excerpts = _excerpts(outputs)
            self._in_flight[action] = _InFlight(inputs, [], layout, recomputation, excerpts)
        else:
            self._in_flight[action] = _InFlight(inputs, outputs, layout, None, [])
        self._send(action, outputs)

    def _backward(self, forward: StagePass) -> None:
        stage, kept = self._stages[forward.stage], self._in_flight.pop(forward)
        outputs, head_gradients = kept.outputs, None
        if kept.recomputation:
            self._finish_previous()
            with kept.recomputation.again():
                outputs = self._record(forward, kept.inputs)
            self._repeated.append((forward.stage, kept.excerpts, _excerpts(outputs)))
        if stage.downstream:
            name = f"the gradient of {_input_name(forward.stage + 1, forward.microbatch)}"
            head_gradients = stage.downstream.receive(name, kept.gradient_layout, self._context)
        self._finish_previous()
        span = _span(forward._replace(kind="backward"))
        received = _floats(kept.inputs) if stage.upstream else []
        own = [array for p in stage.parameters for array in mxcompat.grads_of(p)]
        if _floats(outputs):
            # Freeing a graph also frees its constants, such as frozen weights, in the other graphs.
            shared = any(other.outputs for other in self._in_flight.values())
            mx.autograd.backward(_floats(outputs), head_gradients, retain_graph=shared)
        for_upstream = [array.grad for array in received]
        if span:
            span.end(next(iter([*own, *for_upstream]), None))
        if stage.upstream:
            name = f"the gradient of {_input_name(forward.stage, forward.microbatch)}"
            stage.upstream.send(name, for_upstream)
        self._running = [*for_upstream, *own]

    def _check_repeated(self) -> None:
        """At the end, so that no pass waits for it."""
        for stage, first, second in self._repeated:
            if any(map(differ, map(sample, first), map(sample, second))):
                raise RuntimeError(
                    f"Stage {stage} gave other outputs when it was recomputed, so its gradient is "
                    "wrong. It has state that cannot be put back, such as a counter or a "
                    "generator in a closure or a global. Make that an attribute of the block, or "
                    "pass recompute=False."
                )

    def _run(self, action: StagePass, inputs: Arrays) -> Arrays:
        span = _span(action)
        outputs = self._compute(self._stages[action.stage], action.microbatch, inputs)
        if span:
            span.end(next(iter(outputs), None))
        return outputs

    def _record(self, action: StagePass, inputs: Arrays) -> Arrays:
        if self._stages[action.stage].upstream:
            for array in _floats(inputs):
                array.attach_grad()
        with mx.autograd.record():
            # A backward pass refuses an output that no variable has gone into, such as a mask.
            return [on_tape(array) for array in self._run(action, inputs)]

    def _receive(self, action: StagePass) -> Arrays:
        inputs = self._inputs[action.microbatch]
        if link := self._stages[action.stage].upstream:
            name = _input_name(action.stage, action.microbatch)
            inputs = link.receive(name, link.await_layout(name), self._context)
        self._finish_previous()
        return inputs

    def _send(self, action: StagePass, outputs: Arrays) -> None:
        if link := self._stages[action.stage].downstream:
            name = _input_name(action.stage + 1, action.microbatch)
            link.announce(name, layout_of(outputs))
            link.send(name, outputs)
        else:
            self.results[action.microbatch] = [array.detach() for array in outputs]
        self._running = outputs

    def _flush(self) -> None:
        for stage in self._stages.values():
            for link in filter(None, (stage.upstream, stage.downstream)):
                link.flush()

    def _finish_previous(self) -> None:
        for array in self._running:
            mxcompat.legacy(array).wait_to_read()
        self._running = []


def _span(action: StagePass) -> clock.Span | None:
    if not clock.tracing:
        return None
    return clock.Span(f"stage {action.stage}", f"{action.kind} of microbatch {action.microbatch}")


def _input_name(stage: int, microbatch: int) -> str:
    """It names the stage, since several links may join the same two ranks."""
    return f"microbatch {microbatch} of stage {stage}"


def _forward_passes(actions: Sequence[StagePass]) -> list[StagePass]:
    return [action for action in actions if action.kind == "forward"]


def _floats(arrays: Arrays) -> Arrays:
    return [array for array in arrays if dtype_name(array).startswith("float")]


def _excerpts(outputs: Arrays) -> Arrays:
    return [excerpt(array) for array in _floats(outputs)]
