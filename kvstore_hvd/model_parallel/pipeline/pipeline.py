"""A sequence of blocks, run as stages on different ranks.

A batch is cut into microbatches, so that the stages can work on different ones at the same time.
stages.py says which rank holds which blocks, plans/schedules.py lists each rank's forward and
backward passes, and executor.py runs that list. link.py carries activations to the next stage,
and their gradients back.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any, Callable, Union

import mxnet as mx
import numpy as np
from mxnet.context import Context
from mxnet.gluon import Block
from mxnet.ndarray import NDArray

from kvstore_hvd import mxcompat, randomness
from kvstore_hvd.comm import handshake
from kvstore_hvd.data_parallel import weights
from kvstore_hvd.frontends import gluon_param
from kvstore_hvd.frontends.loss_scaling import PipelineScale
from kvstore_hvd.model_parallel.block import group_of
from kvstore_hvd.model_parallel.pipeline import batches
from kvstore_hvd.model_parallel.pipeline.executor import Arrays, Executor, Stage
from kvstore_hvd.model_parallel.pipeline.staged_block import StagedBlock
from kvstore_hvd.model_parallel.pipeline.stages import Stages
from kvstore_hvd.options import is_naive_engine
from kvstore_hvd.plans.layout import Span, even_spans
from kvstore_hvd.plans.schedules import SCHEDULES
from kvstore_hvd.store import Horovod

Batch = Union[NDArray, Sequence[NDArray], None]  # None on a rank that does not read it


class Pipeline(StagedBlock):
    """Each rank of `kvstore` runs some consecutive `blocks`, and allocates only those.

    Every rank builds the same blocks and makes the same calls. A block that returns several
    arrays passes them to the next as separate arguments. `loss(*outputs, *labels)` gives one value
    a sample. `balance` is the number of blocks in each stage; by default the stages get about
    equal numbers of weights. `recompute` keeps only a stage's inputs between the two passes.
    The "interleaved" schedule gives each rank `chunks` stages, 2 by default.
    """

    def __init__(
        self,
        blocks: Iterable[Block],
        loss: Callable[..., NDArray] | None = None,
        *,
        kvstore: Horovod | None,
        microbatches: int = 4,
        schedule: str = "1f1b",
        balance: Sequence[int] | None = None,
        recompute: bool = False,
        chunks: int | None = None,
    ) -> None:
        self._schedule_name = str(schedule).strip().lower()
        if self._schedule_name not in SCHEDULES:
            raise ValueError(f"schedule must be one of {', '.join(SCHEDULES)}, not {schedule!r}.")
        interleaved = self._schedule_name == "interleaved"
        if chunks is None:
            chunks = 2 if interleaved else 1
        for name, count in (("microbatches", microbatches), ("chunks", chunks)):
            if not (isinstance(count, (int, np.integer)) and count > 0):
                raise ValueError(f"{name} must be a whole number from 1, not {count!r}.")
        if chunks > 1 and not interleaved:
            raise ValueError(f'chunks={chunks} needs schedule="interleaved", not {schedule!r}.')
        sequence = list(blocks)
        if not all(isinstance(block, mx.gluon.Block) for block in sequence):
            raise TypeError("A Pipeline takes a Sequential, or a list of Gluon blocks.")
        self._group = group = group_of(kvstore)
        if group.size > 1 and is_naive_engine():
            raise RuntimeError(
                "A Pipeline cannot run on several ranks with MXNET_ENGINE_TYPE=NaiveEngine, where "
                "two stages that send to each other would both wait. Unset the variable, or debug "
                "in one process with kvstore=None."
            )
        self._loss, self._microbatches, self._recompute = loss, int(microbatches), recompute
        if group.size == 1 and not recompute:  # a lone rank would gain nothing by several stages
            if balance is not None and len(balance) == chunks:
                balance = [sum(balance)]
            chunks = 1
        self._schedule = SCHEDULES[self._schedule_name](group.size, int(chunks))
        self._stages = Stages(group, self._schedule, sequence, balance)
        # Each stage may have partners of its own already, with which it shares sliced layers.
        partners = group.gather_objects(randomness.alike_ranks())
        if group.size > 1:
            randomness.share_batches(set(group.ranks).union(*partners))

    @property
    def balance(self) -> list[int]:
        return list(self._stages.balance)

    @property
    def _last_rank(self) -> int:
        return self._schedule.rank_of(self._schedule.stages - 1)

    def forward_backward(
        self, inputs: Batch, labels: Batch = (), accumulate: bool = False
    ) -> NDArray:
        """Leaves the gradient of the summed loss in the parameters, and returns each sample's
        loss on every rank. Only the first stage reads `inputs`, and only the last `labels`.
        `accumulate` adds to the gradients, which otherwise start from zero. The loss may call
        `amp.scale_loss`, and is returned without that scale."""
        if self._loss is None:
            raise ValueError("To train, give the Pipeline a loss.")
        loss = self._loss
        sources, targets = self._own_part(inputs, labels)
        scale = PipelineScale(self._stages.own)
        facts = {"accumulate": bool(accumulate), "Trainers with AMP": len(scale.trainers)}
        spans = self._cut("Pipeline.forward_backward()", sources, targets, **facts)
        batches.check_training_batch(self._group, self._last_rank, inputs, labels)

        def compute(stage: Stage, microbatch: int, arrays: Arrays) -> Arrays:
            outputs = _run_blocks(stage, microbatch, arrays)
            if stage.downstream:
                return outputs
            start, stop = spans[microbatch]
            losses = _call(loss, [*outputs, *self._rows(targets, (start, stop))])
            if len(losses) != 1 or losses[0].shape[:1] != (stop - start,):
                raise ValueError(
                    f"The loss must give one array with a value for each of the {stop - start} "
                    f"samples, as Gluon's do, not {[array.shape for array in losses]}."
                )
            return losses

        executor = self._executor(compute, sources, spans)
        accumulating = self._stages.accumulating(accumulate, steps_may_skip=bool(scale.trainers))
        with scale.shared(self._group, self._last_rank), accumulating, self._own_noise():
            # Weights that have been edited are sent before any stage waits for another.
            for parameter in self._stages.own:
                if state := gluon_param.state_of(parameter):
                    weights.before_forward(state)
            actions = self._schedule.actions(self._group.rank, len(spans))
            executor.train(actions, self._recompute, loss)
        (losses,) = self._results(executor)
        with mxcompat.untracked():
            return losses / scale.factor if scale.trainers else losses

    def predict(self, inputs: Batch) -> NDArray | tuple[NDArray, ...]:
        """The last block's output in inference mode, on every rank."""
        sources, _ = self._own_part(inputs, ())
        spans = self._cut("Pipeline.predict()", sources, [])
        batches.check_inputs(self._group, inputs)
        executor = self._executor(_run_blocks, sources, spans)
        with self._own_noise():
            executor.predict(self._schedule.actions(self._group.rank, len(spans)))
        first, *others = self._results(executor)
        return (first, *others) if others else first

    def __call__(self, *inputs: NDArray) -> NDArray | tuple[NDArray, ...]:
        if mx.autograd.is_recording():
            raise RuntimeError("autograd cannot record a Pipeline. Train it by forward_backward().")
        return self.predict(inputs)

    def _own_noise(self) -> contextlib.AbstractContextManager[None]:
        if self._group.size == 1:
            return contextlib.nullcontext()
        return randomness.in_stage(self._group.rank)

    def _own_part(self, inputs: Batch, labels: Batch) -> tuple[Arrays, Arrays]:
        has_first, has_last = (s in self._stages.local for s in (0, self._schedule.stages - 1))
        sources = _arrays(inputs, "inputs") if has_first else []
        if has_first and not sources:
            raise ValueError("The first stage needs at least one input.")
        return sources, _arrays(labels, "labels") if has_last else []

    def _cut(self, what: str, sources: Arrays, targets: Arrays, **facts: object) -> list[Span]:
        for arrays in (sources, targets):
            if len({array.shape[0] for array in arrays}) > 1:
                shapes = [array.shape for array in arrays]
                raise ValueError(
                    f"{what} needs the samples along the first axis of all of {shapes}."
                )
        own = [arrays[0].shape[0] if arrays else 0 for arrays in (sources, targets)]
        facts.update(microbatches=self._microbatches, schedule=self._schedule_name)
        samples, labelled = map(
            int, handshake.attend(self._group, lambda: handshake.Note(what, facts), own).sums
        )
        if not samples or labelled not in (0, samples):
            raise ValueError(f"{what} got {samples} samples and {labelled} labels.")
        return even_spans(samples, min(self._microbatches, samples))

    def _executor(
        self, compute: Callable[[Stage, int, Arrays], Arrays], sources: Arrays, spans: list[Span]
    ) -> Executor:
        inputs = [self._rows(sources, span) for span in spans]
        return Executor(self._stages.local, compute, inputs, self._context())

    def _context(self) -> Context:
        own = self._stages.own
        if not all(mxcompat.data_of(p) or mxcompat.deferred_init(p) for p in own):
            raise RuntimeError("Call the Pipeline's initialize() or load_parameters() first.")
        return mxcompat.contexts_of(own[0])[0] if own else self._stages.context

    @mxcompat.untracked()
    def _rows(self, arrays: Arrays, span: Span) -> Arrays:
        return [array[slice(*span)].as_in_context(self._context()) for array in arrays]

    @mxcompat.untracked()
    def _results(self, executor: Executor) -> Arrays:
        results = [executor.results[microbatch] for microbatch in sorted(executor.results)]
        own = [mx.nd.concat(*parts, dim=0).asnumpy() for parts in zip(*results)]
        found = self._group.broadcast_object(own, self._last_rank)
        arrays = [mx.nd.array(values, self._context(), values.dtype) for values in found]
        return list(map(mxcompat.in_gluon_class, arrays))


def stages_of(model: object) -> Stages | None:
    """How a Pipeline is spread over its ranks; None for any other model."""
    return model._stages if isinstance(model, Pipeline) else None  # noqa: SLF001


def _run_blocks(stage: Stage, _microbatch: int, arrays: Arrays) -> Arrays:
    for block in stage.blocks:
        arrays = _call(block, arrays)
    return arrays


def _call(function: Callable[..., Batch], arrays: Arrays) -> Arrays:
    return _arrays(function(*map(mxcompat.in_gluon_class, arrays)), "what a block returns")


def _arrays(given: Any, what: str) -> Arrays:
    arrays = list(given) if isinstance(given, (list, tuple)) else [given]
    if not all(isinstance(array, NDArray) and array.stype == "default" for array in arrays):
        raise TypeError(f"In a Pipeline, {what} must be a dense array or a flat tuple of them.")
    return [mxcompat.legacy(array) for array in arrays]
