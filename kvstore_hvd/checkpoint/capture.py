"""Describes this rank's share of a training state. Values are read later, one tensor at a time."""

from __future__ import annotations

import itertools
from typing import Any, cast

import mxnet as mx
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from kvstore_hvd import mxcompat, randomness
from kvstore_hvd.checkpoint import gradients, objects, owners, trees
from kvstore_hvd.checkpoint.folder import TensorPart
from kvstore_hvd.checkpoint.learners import Learner
from kvstore_hvd.checkpoint.parts import TensorParts
from kvstore_hvd.checkpoint.training import TrainingState
from kvstore_hvd.checkpoint.trees import Array
from kvstore_hvd.frontends import gluon_param
from kvstore_hvd.mxcompat import optimizers
from kvstore_hvd.optim import settings
from kvstore_hvd.optim.state import Shard
from kvstore_hvd.params.placement import placement_of
from kvstore_hvd.plans.boxes import Box
from kvstore_hvd.randomness import held
from kvstore_hvd.training.sampler import saved_form, worker_seeds


def capture(training: TrainingState, extra: object) -> tuple[dict[str, Any], dict[str, TensorPart]]:
    mx.nd.waitall()  # a backward pass writes BatchNorm's statistics without telling the engine
    parts, rank = TensorParts(), training.group.rank
    parameters: dict[str, Any] = {name: {} for name in training.parameters}
    trained = {name for learner in training.learners for name in learner.keys}
    for name, parameter in training.parameters.items():
        if name not in trained and parameter.grad_req != "null" and mxcompat.has_trainer(parameter):
            parameters[name]["in_other_trainer"] = True
        if arrays := training.statistic(name):
            parameters[name]["statistic"] = len(arrays)
            for tensor, array in zip(owners.statistic_names(name, len(arrays)), arrays):
                parts.add_slice(tensor, parameter, array, None)
        elif mxcompat.data_of(parameter):
            parts.add_slice(f"weight/{name}", parameter, _weight(parameter), None)
    own: dict[str, Any] = {
        "layout": training.net_layouts() | training.learner_layouts(),
        "gradients": gradients.capture(training, parts),
        "trainers": {
            f"{one.prefix}trainer": _describe_learner(one, parts) for one in training.learners
        },
    }
    own["samplers"] = {
        prefix: trees.encode(saved_form(sampler), parts.numbered(f"{prefix}sampler/{rank}"))
        for prefix, sampler in training.samplers.items()
    }
    description: dict[str, Any] = {"parameters": parameters, "own": own}
    for learner in training.learners:
        _capture_optimizer(training, learner, parts, parameters)
        _capture_compression_memory(training, learner, parts)
    if seeds := {prefix: worker_seeds(one) for prefix, one in training.samplers.items()}:
        description["worker_seeds"] = [seeds]
    if training.learners:
        state = trees.encode(randomness.capture(training.gpus()), parts.numbered(f"random/{rank}"))
        description["random"] = [{"layout": training.layout(), "state": state}]
        if generators := held.held_by(training.blocks()):
            states = {path: held.state_of(generator) for path, generator in generators.items()}
            description["random"][0]["held"] = trees.encode(states, parts.numbered(f"held/{rank}"))
    description["extra"] = trees.encode(extra, parts.numbered("extra"))
    if rank == 0:
        description |= {
            "mxnet": mx.__version__,
            "numpy_shape": mx.is_np_shape(),
            "nets": list(training.nets),
            "aliases": training.aliases,
        }
    return description, parts.by_name


def factor_name(name: str, parameter: Parameter) -> str:
    """PowerSGD's factor belongs to one slice of a matrix, and is of no use for another."""
    box = cast(Box, placement_of(parameter).box)  # a sharded table is never compressed
    return f"factor/{name}/{list(box.start)}+{list(box.shape)}"


def _weight(parameter: Parameter) -> NDArray:
    if pager := placement_of(parameter).pager:
        pager.write_back()
    if mxcompat.stype_of(parameter) == "default":
        return mxcompat.legacy(mxcompat.data_of(parameter)[0])
    # MXNet's own way to a sparse weight's rows gives float32, whatever its type.
    if gluon_param.state_of(parameter):
        return gluon_param.GluonParam(0, parameter.name, parameter).weight()
    return mxcompat.legacy(mxcompat.saved_value(parameter))


def _capture_optimizer(
    training: TrainingState, learner: Learner, parts: TensorParts, parameters: dict[str, Any]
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
            facts[f"{prefix}first_multipliers"] = learner.first_multipliers(name)
            if learner.replica:
                rounds = learner.replica.gradients.buckets.rounds
                facts[f"{prefix}round"] = rounds.get(learner.keys[name])
            else:  # each rank may have stepped it differently
                facts[f"{prefix}has_state"] = learner.keys[name] in updater.states
                facts[f"{prefix}updates"] = None
    for shard in shards:
        name = names[shard.key]
        tree = _encode_state(parts, prefix, name, training.parameters[name], shard)
        parameters[name][f"{prefix}state"] = tree
    for key, count in optimizers.counts(updater.optimizer).items():
        if key in names:  # a loaded optimizer may have counted for more parameters
            parameters[names[key]][f"{prefix}updates"] = count


def _capture_compression_memory(
    training: TrainingState, learner: Learner, parts: TensorParts
) -> None:
    for name, kind, array in learner.compression_memory():
        parameter = training.parameters[name]
        if kind == "factor":
            parts.add_whole(learner.prefix + factor_name(name, parameter), array)
        elif learner.replica:
            label = f"{learner.prefix}residual/{name}/{learner.replica.group.rank}"
            parts.add_slice(label, parameter, array, None)


def _encode_state(
    parts: TensorParts, prefix: str, name: str, parameter: Parameter, shard: Shard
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


def _describe_learner(learner: Learner, parts: TensorParts) -> dict[str, Any]:
    holders, described = learner.holders(), {}
    outermost = {role: holder for role, holder in holders.items() if "." not in role}
    put = parts.numbered(f"{learner.prefix}attribute")
    encoder = objects.Encoder(outermost, put, learner.device)
    plain = settings.plain_settings(holders)
    for role, holder in holders.items():
        if role in outermost:
            attributes = encoder.attributes(holder, role)
        else:  # only for comparing settings, since the scheduler around it holds all its state
            attributes = {name: trees.encode(value, put) for name, value in plain[role].items()}
        described[role] = {"class": type(holder).__name__, "attributes": attributes}
    return {
        **described,
        "steps": learner.replica.steps if learner.replica else 0,
        "is_far": bool(learner.replica and learner.replica.gradients.buckets.is_far),
        "stated": trees.encode(settings.stated(learner.optimizer), parts.numbered("stated")),
        "set_up": learner.set_up(),
        "scale": learner.scale,
    }
