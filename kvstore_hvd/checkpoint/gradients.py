"""The gradients that a later step will use: those that are added to, and those that await a step.

An array holds a rank's own part or already the sum (params/provenance.py), so it is saved with
what we know of it. On the same ranks all of that comes back as it was. On others, each rank gets
the sum of all the saved parts, marked as a sum, as if `allreduce_grads` had just been called.
"""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from kvstore_hvd.checkpoint.learners import Learner
from kvstore_hvd.checkpoint.parts import TensorParts
from kvstore_hvd.checkpoint.reader import Reader
from kvstore_hvd.checkpoint.training import TrainingState
from kvstore_hvd.params import short_batches, table_gradient
from kvstore_hvd.params.placement import placement_of
from kvstore_hvd.params.provenance import Gradient, Series, history, zero
from kvstore_hvd.params.rows import from_rows
from kvstore_hvd.plans.row_shards import Region, RowShard

Entry = dict[str, Any]  # what the manifest says of one device's gradient
_FLAGS = "fresh", "keeps_sum", "pending", "is_applied", "later_passes"


def capture(training: TrainingState, parts: TensorParts) -> dict[str, list[Entry]]:
    found: dict[str, list[Entry]] = {}
    numbered: dict[Series | None, int] = {None: 0}
    for name, learner in _learners(training).items():
        parameter, gradients = training.parameters[name], learner.gradients(name)
        _refuse_unsaved(name, gradients)
        if not any(map(_is_needed, gradients)):
            continue
        found[name] = []
        for device, gradient in enumerate(gradients):
            summed_here = gradient.summed_over == _ranks(learner)
            entry = {flag: getattr(gradient, flag) for flag in _FLAGS} | {
                "summed_over": bool(gradient.summed_over) and (summed_here or gradient.summed_over),
                "in_last_pass": gradient.summed_at == history.passes,
                "lineage": numbered.setdefault(gradient.series, len(numbered)),
                "traced": history.traced,
                "precedence": _precedence(gradient),
                "marks": _marks(gradient, learner),
                "is_rewritten": gradient.is_rewritten,
            }
            found[name].append(
                entry | _add_values(parts, name, parameter, learner, gradient, device)
            )
    return found


def restore(training: TrainingState, saved: Reader, same_layout: bool) -> None:
    records = [record["gradients"] for record in saved.content["ranks"]]
    numbered: dict[int, Series | None] = defaultdict(Series, {0: None})
    history.passed_at = short_batches.now()
    for name, learner in _learners(training).items():
        parameter, gradients = training.parameters[name], learner.gradients(name)
        for gradient in gradients:
            _forget(gradient, learner)
        entries = [entry for record in records for entry in record.get(name, ())]
        fewest = min((e["marks"] for e in entries if e.get("marks") is not None), default=0)
        # A rank that had no sample of the latest batch holds the gradient of an earlier one.
        entries = [e for e in entries if (e.get("marks") or 0) <= fewest or e["is_rewritten"]]
        if same_layout:
            box = placement_of(parameter).box
            for gradient, entry in zip(gradients, records[training.group.rank].get(name, ())):
                if entry in entries:
                    _fill(gradient.array, saved, box, [(entry, 1)])
                    _set_flags(gradient, entry, _ranks(learner), numbered[entry["lineage"]])
        elif gradients and entries:
            _restore_sum(gradients, saved, parameter, learner, entries)


def _learners(training: TrainingState) -> dict[str, Learner]:
    return {name: learner for learner in training.learners for name in learner.keys}


def _ranks(learner: Learner) -> tuple[int, ...]:
    return learner.replica.group.ranks if learner.replica else ()


def _refuse_unsaved(name: str, gradients: list[Gradient]) -> None:
    for gradient in gradients:
        if (table := table_gradient.behind(gradient.array)) and table.passes.fresh:
            raise RuntimeError(
                f"'{name}' is a ShardedEmbedding whose gradient has not reached the owners of its "
                "rows, so a checkpoint would lose it. Call trainer.allreduce_grads() before the "
                "save, or save after the step."
            )
        if gradient.set_aside is not None:
            raise RuntimeError(
                f"Inside join(), a checkpoint cannot hold the gradient that '{name}' is "
                "accumulating. Save after the step."
            )


def _is_needed(gradient: Gradient) -> bool:
    is_new = gradient.fresh
    if gradient.marked is None:  # a Module's backward pass leaves no mark
        is_new = not gradient.is_applied
    if is_new or not gradient.adds or not gradient.array.size:
        return is_new
    array = gradient.array
    return bool(array.asnumpy().any() if array.stype == "default" else array.indices.size)


def _is_sum(gradient: Gradient) -> bool:
    """The usual backward pass overwrites a used sum without taking that mark off."""
    is_overwritten = gradient.fresh and not (gradient.adds or gradient.pending)
    return gradient.summed_over is not None and not is_overwritten


def _precedence(gradient: Gradient) -> float:
    """A step uses only the gradients of the latest pass that wrote this parameter on any rank."""
    if gradient.adds or gradient.marked is None:
        return 1
    if not gradient.fresh:
        return -2
    return -1 if gradient.pending else 1 / (1 + gradient.age)


def _marks(gradient: Gradient, learner: Learner) -> int | None:
    """Those of params/short_batches.py since its pass, if it awaits a sum."""
    if gradient.adds or gradient.pending or not _is_needed(gradient):
        return None
    return short_batches.marks_since(_ranks(learner), gradient.written_at)


def _add_values(
    parts: TensorParts,
    name: str,
    parameter: Parameter,
    learner: Learner,
    gradient: Gradient,
    device: int,
) -> Entry:
    """The sum is that of the distinct terms, each times its factor."""
    placement, array = placement_of(parameter), gradient.array
    rank = learner.replica.group.rank if learner.replica else 0
    factor = 1 / learner.divisor
    if placement.sharded_over:  # its own layer has summed it
        owner, term, factor = "sum", "sum", 1
    elif _is_sum(gradient):
        owner, term, factor = "sum", str(rank), factor * gradient.keeps_sum
    else:
        owner = term = str(rank)
    tensor, term = f"gradient/{name}/{owner}/{device}", f"{term}/{device}"
    if array.stype == "default":
        parts.add_slice(tensor, parameter, array, None)
        return {"values": tensor, "term": term, "factor": factor}
    if array.shape[1:] != placement.whole_shape[1:]:
        raise RuntimeError(
            f"A checkpoint cannot hold the gradient of '{name}'. Save after the step."
        )
    tensor, box = f"{tensor}/{placement.part}", placement.box
    rows, values = np.arange(0), np.zeros((0, *array.shape[1:]), array.dtype)
    if array.indices.size:
        rows, values = array.indices.asnumpy(), array.data.asnumpy()
    rows = box.rows(rows) if isinstance(box, RowShard) else box.start[0] + rows
    return {
        "values": parts.add_whole(f"{tensor}/values", values),
        "rows": parts.add_whole(f"{tensor}/rows", rows),
        "term": f"{term}/{placement.part}",
        "factor": factor,
    }


def _forget(gradient: Gradient, learner: Learner) -> None:
    if table := table_gradient.behind(gradient.array):
        table.take()
        table.deliver([], learner.divisor)
    if gradient.adds:
        zero([gradient.array])
    gradient.summed_over = gradient.series = gradient.set_aside = None
    gradient.fresh = gradient.pending = gradient.was_scattered = False
    gradient.is_applied, gradient.traced_at = gradient.marked is None, history.passed_at


def _set_flags(
    gradient: Gradient, entry: Entry, ranks: tuple[int, ...], series: Series | None
) -> None:
    for flag in _FLAGS:
        setattr(gradient, flag, entry[flag])
    if summed_over := entry["summed_over"]:
        gradient.summed_over = ranks if summed_over is True else tuple(summed_over)
    gradient.summed_at = history.passes if entry["in_last_pass"] else -1
    gradient.series, history.traced, history.has_sums = series, entry["traced"], True


def _restore_sum(
    gradients: list[Gradient],
    saved: Reader,
    parameter: Parameter,
    learner: Learner,
    entries: list[Entry],
) -> None:
    latest = max(entry["precedence"] for entry in entries)
    terms = {
        e["term"]: (e, e["factor"]) for e in entries if e["factor"] and e["precedence"] == latest
    }
    placement, is_fresh = placement_of(parameter), any(entry["fresh"] for entry in entries)
    for device, gradient in enumerate(gradients):
        # A Trainer on another store adds up its devices' gradients.
        given = list(terms.values()) if learner.replica or not device else []
        _fill(gradient.array, saved, placement.box, given)
        gradient.fresh, gradient.is_applied = is_fresh, False
        if learner.replica and not placement.sharded_over:
            keeps = not device and (learner.divisor > 1 or learner.replica.group.rank == 0)
            history.note_scripts_sum(_ranks(learner), keeps, [gradient])
            gradient.pending = is_fresh or gradient.marked is None


def _fill(array: NDArray, saved: Reader, box: Region, terms: list[tuple[Entry, float]]) -> None:
    """Gives the array its box of the sum of the terms."""
    if not math.prod(box.shape):
        return
    if array.stype == "default":
        total = np.zeros(box.shape, array.dtype)
        for entry, factor in terms:  # one at a time, since each may be large
            rows, values = _read(saved, entry, box)
            total[rows if "rows" in entry else ...] += values * factor
        with mx.np_shape(mx.is_np_shape() or not total.ndim):
            mx.nd.array(total, mx.cpu(), total.dtype).copyto(array)
        return
    found = [(*_read(saved, entry, box), factor) for entry, factor in terms]
    numbers = np.unique(np.concatenate([np.arange(0), *(rows for rows, _, _ in found)]))
    total = np.zeros((len(numbers), *box.shape[1:]), array.dtype)
    for rows, values, factor in found:
        total[np.searchsorted(numbers, rows)] += values * factor
    if len(numbers):
        data, indices = (mx.nd.array(one, array.context, one.dtype) for one in (total, numbers))
        from_rows(data, indices, array).copyto(array)
    else:
        zero([array])


def _read(saved: Reader, entry: Entry, box: Region) -> tuple[np.ndarray, np.ndarray]:
    """Some rows of the box, and their values."""
    if "rows" not in entry:
        # A slice whose gradient was not needed has written nothing.
        zeros = np.zeros(box.shape, saved.tensors[entry["values"]]["dtype"])
        return np.arange(len(zeros) if box.shape else 0), saved.read(entry["values"], box, zeros)
    rows, values = saved.read(entry["rows"]), saved.read(entry["values"])
    if isinstance(box, RowShard):
        owners, rows = box.locate(rows)
        return rows[owners == box.part], values[owners == box.part]
    rows = rows - box.start[0]
    wanted = (rows >= 0) & (rows < box.shape[0])
    columns = [slice(start, start + n) for start, n in zip(box.start[1:], box.shape[1:])]
    return rows[wanted], values[(wanted, *columns)]
