"""Describes this rank's share of a training state. Values are read later, one tensor at a time."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Callable, cast

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from kvstore_hvd import messages, mxcompat, randomness
from kvstore_hvd.checkpoint import trees
from kvstore_hvd.checkpoint.folder import CHUNK, Part
from kvstore_hvd.checkpoint.learners import Learner
from kvstore_hvd.checkpoint.training import TrainingState
from kvstore_hvd.checkpoint.trees import Array
from kvstore_hvd.frontends import gluon_param
from kvstore_hvd.mxcompat import optimizers
from kvstore_hvd.optim import settings
from kvstore_hvd.optim.state import Shard
from kvstore_hvd.params.placement import placement_of
from kvstore_hvd.plans.boxes import Box, Shape
from kvstore_hvd.plans.deals import Deal, Region
from kvstore_hvd.plans.layout import Span
from kvstore_hvd.training.sampler import position_of, worker_seeds


def capture(training: TrainingState, extra: object) -> tuple[dict[str, Any], dict[str, Part]]:
    parts, rank = _Parts(), training.group.rank
    parameters: dict[str, Any] = {name: {} for name in training.parameters}
    for name, parameter in training.parameters.items():
        if mxcompat.data_of(parameter):
            parts.add_slice(f"weight/{name}", parameter, _weight(parameter), None)
    description: dict[str, Any] = {"parameters": parameters}
    for learner in training.learners:
        _capture_optimizer(training, learner, parts, parameters)
        _capture_compression_memory(training, learner, parts)
    if seeds := {prefix: worker_seeds(one) for prefix, one in training.samplers.items()}:
        description["worker_seeds"] = [seeds]
    if training.learners:
        _warn_of_accumulated_gradients(training)
        state = trees.encode(randomness.capture(training.gpus()), parts.numbered(f"random/{rank}"))
        description["random"] = [{"layout": training.layout(), "state": state}]
    if rank == 0:
        description |= {
            "mxnet": mx.__version__,
            "numpy_shape": mx.is_np_shape(),
            "nets": list(training.nets),
            "aliases": training.aliases,
            "extra": trees.encode(extra, parts.numbered("extra")),
        }
        for prefix, sampler in training.samplers.items():
            description[f"{prefix}sampler"] = position_of(sampler)
        for learner in training.learners:
            description[f"{learner.prefix}trainer"] = _describe_learner(learner, parts)
    return description, parts.by_name


def _warn_of_accumulated_gradients(training: TrainingState) -> None:
    for name, parameter in training.parameters.items():
        is_trained = any(name in learner.keys for learner in training.learners)
        arrays = mxcompat.data_of(parameter) if is_trained and parameter.grad_req == "add" else ()
        if any(map(mxcompat.has_fresh_grad, arrays)):
            return messages.warn(
                f"'{name}' has accumulated a gradient that no step has used, and a checkpoint "
                "holds no gradients. To resume exactly, save right after a step."
            )


def factor_name(name: str, parameter: Parameter) -> str:
    """PowerSGD's factor belongs to one slice of a matrix, and is of no use for another."""
    box = cast(Box, placement_of(parameter).box)  # a sharded table is never compressed
    return f"factor/{name}/{list(box.start)}+{list(box.shape)}"


class _Parts:
    """Collects the tensors that this rank has to offer."""

    def __init__(self) -> None:
        self.by_name: dict[str, Part] = {}

    def add_whole(self, name: str, array: Array) -> str:
        return self._add(name, array.shape, Box.whole(array.shape).cut((0, array.size)), array)

    def add_slice(self, name: str, parameter: Parameter, array: Array, span: Span | None) -> str:
        """For an array with an element for each of the parameter's own, or for a span of those."""
        placement = placement_of(parameter)
        boxes = placement.box.cut(span or (0, placement.box.size))
        return self._add(name, placement.whole_shape, boxes, array)

    def numbered(self, prefix: str) -> Callable[[Array], str]:
        numbers = itertools.count()
        return lambda array: self.add_whole(f"{prefix}/{next(numbers)}", array)

    def _add(self, name: str, shape: Shape, boxes: Sequence[Region], array: Array) -> str:
        def values() -> Iterator[np.ndarray]:
            if isinstance(array, np.ndarray):
                yield array.copy()  # a save in the background outlasts its caller
            elif isinstance(boxes[0], Deal):
                step = CHUNK * len(array) // array.size + 1
                yield from (array[n : n + step].asnumpy() for n in range(0, len(array), step))
            else:
                yield array.asnumpy()

        self.by_name[name] = Part(tuple(shape), np.dtype(array.dtype).name, boxes, values)
        return name


def _weight(parameter: Parameter) -> NDArray:
    if mxcompat.stype_of(parameter) == "default":
        return mxcompat.legacy(mxcompat.data_of(parameter)[0])
    # MXNet's own way to a sparse weight's rows gives float32, whatever its type.
    if id(parameter) in gluon_param.states:
        return gluon_param.GluonParam(0, parameter.name, parameter).weight()
    return mxcompat.legacy(mxcompat.saved_value(parameter))


def _capture_optimizer(
    training: TrainingState, learner: Learner, parts: _Parts, parameters: dict[str, Any]
) -> None:
    updater, prefix = learner.updaters()[0], learner.prefix
    if learner.replica:
        shards = learner.replica.update.shards_to_save()
    else:
        shards = [Shard(key, None, state) for key, state in updater.states.items()]
    names = {key: name for name, key in learner.keys.items()}
    for name, facts in parameters.items():
        facts[f"{prefix}in_trainer"] = name in learner.keys
        if name in learner.keys:
            facts[f"{prefix}multipliers"] = learner.multipliers(name)
    for shard in shards:
        name = names[shard.key]
        tree = _encode_state(parts, prefix, name, training.parameters[name], shard)
        parameters[name][f"{prefix}state"] = tree
    for key, count in optimizers.counts(updater.optimizer).items():
        if key in names:  # a loaded optimizer may have counted for more parameters
            parameters[names[key]][f"{prefix}updates"] = count


def _capture_compression_memory(training: TrainingState, learner: Learner, parts: _Parts) -> None:
    for name, kind, array in learner.compression_memory():
        parameter = training.parameters[name]
        if kind == "factor":
            parts.add_whole(learner.prefix + factor_name(name, parameter), array)
        elif learner.replica:
            label = f"{learner.prefix}residual/{name}/{learner.replica.group.rank}"
            parts.add_slice(label, parameter, array, None)


def _encode_state(
    parts: _Parts, prefix: str, name: str, parameter: Parameter, shard: Shard
) -> object:
    numbers = itertools.count()
    placement = placement_of(parameter)

    def put(array: Array) -> str:
        label = f"{prefix}state/{name}/{next(numbers)}"
        if shard.span or tuple(array.shape) == placement.box.shape:
            return parts.add_slice(label, parameter, array, shard.span)
        if placement.holders:
            raise ValueError(f"'{name}' is sliced, but its optimizer state is not element-wise.")
        return parts.add_whole(label, array)

    return trees.encode(shard.state, put)


def _describe_learner(learner: Learner, parts: _Parts) -> dict[str, Any]:
    described = {}
    for role, holder in learner.holders().items():
        attributes = {}
        for name, value in settings.attributes(holder).items():
            # What cannot be stored, such as a function, is set-up that the script repeats.
            with contextlib.suppress(TypeError):
                put = parts.numbered(f"{learner.prefix}{role}/{name}")
                attributes[name] = trees.encode(value, put)
        described[role] = {"class": type(holder).__name__, "attributes": attributes}
    return {
        **described,
        "steps": learner.replica.steps if learner.replica else 0,
        "stated": trees.encode(settings.stated.get(learner.optimizer), parts.numbered("stated")),
        "set_up": learner.set_up(),
    }
