"""Checks that a checkpoint fits a training state, and only then puts it in.

A load that stopped halfway would leave a model that is neither the old one nor the saved one. So
all that can be refused is found first, while a LoadPlan is made, and the ranks share that verdict
before any of them changes a value.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Any, NoReturn

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from kvstore_hvd import mxcompat, randomness
from kvstore_hvd.checkpoint import conflicts, gradients, objects, owners, trees
from kvstore_hvd.checkpoint.capture import factor_name
from kvstore_hvd.checkpoint.learners import Learner
from kvstore_hvd.checkpoint.manifest import trained_names
from kvstore_hvd.checkpoint.reader import Reader
from kvstore_hvd.checkpoint.training import Sampler, TrainingState
from kvstore_hvd.checkpoint.trees import Array
from kvstore_hvd.comm.group import Group
from kvstore_hvd.data_parallel import drift
from kvstore_hvd.data_parallel.replica import Replica
from kvstore_hvd.mxcompat import modules, optimizers
from kvstore_hvd.mxcompat.scratch import HostArray
from kvstore_hvd.optim import settings
from kvstore_hvd.params.placement import placement_of, set_whole_shape
from kvstore_hvd.params.rows import with_all_rows
from kvstore_hvd.plans.layout import Span
from kvstore_hvd.plans.row_shards import Region
from kvstore_hvd.randomness import held
from kvstore_hvd.training.sampler import (
    Saved,
    resume,
    resumed_position,
    settings_of,
)


class LoadPlan:
    """Making one checks the fit and changes nothing. `apply` then loads."""

    def __init__(
        self, training: TrainingState, saved: Reader, same_nets: bool, same_learners: bool
    ) -> None:
        """The last two say whether the ranks hold the same parts, and sum alike, as in the save."""
        mx.nd.waitall()  # a backward pass may still be writing BatchNorm's statistics
        self._same_nets, self._same_learners = same_nets, same_learners
        if same_nets:
            owners.take_own(saved, training.group.rank)
        self._training, self._saved, self._content = training, saved, saved.content
        self._check_names()
        # One that had not been used yet, and so had no shape, is left as it is.
        self._parameters = {
            name: p for name, p in training.parameters.items() if f"weight/{name}" in saved.tensors
        }
        for name, parameter in self._parameters.items():
            self._check_parameter(name, parameter)
        for learner in training.learners:
            self._check_learner(learner)
        for prefix, module in training.modules.items():
            if module.for_training and not module.optimizer_initialized and self._saved_one(prefix):
                self._refuse(
                    "the Module has no optimizer to take the saved state. Call init_optimizer() "
                    "first, or bind it with for_training=False"
                )
        self._samplers = {p: self._check_sampler(p, one) for p, one in training.samplers.items()}
        samplers = {prefix: found[0] for prefix, found in self._samplers.items()}
        conflicts.warn(training, self._content, samplers, saved.path)

    def apply(self) -> Any:
        training = self._training
        for name, parameter in self._parameters.items():
            self._set_weight(f"weight/{name}", parameter)
        training.update_modules()
        for name in self._parameters:
            self._set_statistic(name)
            self._forget_edit(name)
        for learner in training.learners:
            self._set_attributes(learner, fills=True)
            self._set_counters(learner)
            self._set_states(learner)
            if learner.replica:
                self._set_compression_memory(learner, learner.replica.group)
        if "ranks" in self._content:
            gradients.restore(training, self._saved, self._same_learners)
        if training.learners and "random" in self._content:
            self._set_generators(self._content["random"])
        for prefix, sampler in training.samplers.items():  # a loader looks at those generators
            everyones = self._content.get("worker_seeds", [{}])
            seeds = everyones[training.group.rank % len(everyones)].get(prefix, [])
            resume(sampler, *self._samplers[prefix], seeds)
        return trees.decode(self._content["extra"], self._whole_array)

    def _refuse(self, reason: str) -> NoReturn:
        raise ValueError(f"The checkpoint in {self._saved.path} does not fit: {reason}.")

    def _refuse_own(self, what: str, otherwise: str) -> NoReturn:
        self._refuse(
            f"{what} differed between the ranks that saved it. Load it with a store of "
            f"{len(self._content['ranks'])} ranks that divide the model as those did. {otherwise}"
        )

    def _saved_one(self, prefix: str, kind: str = "trainer") -> Any:
        return self._content.get(prefix + kind)

    def _check_names(self) -> None:
        training, nets = self._training, self._content.get("nets", [""])
        if not training.nets.keys() <= set(nets):
            self._refuse(f"it holds {_name_nets(nets)}, and was given {_name_nets(training.nets)}")
        # Some of several nets may be loaded without the others.
        saved = {n for n in self._content["parameters"] if n.startswith(tuple(training.nets))}
        if missing := training.all_names - saved:
            self._refuse(f"it has no parameter '{min(missing)}'")
        if extra := saved - training.all_names:
            self._refuse(f"the model has no parameter '{min(extra)}'")

    def _check_parameter(self, name: str, parameter: Parameter) -> None:
        is_own = owners.places_of(self._saved, f"weight/{name}")
        if is_own and not self._same_nets and "statistic" not in self._content["parameters"][name]:
            self._refuse_own(
                f"'{name}', which no store trained,",
                "If it is meant to be the same on all, call broadcast_parameters before you save",
            )
        shape, dtype = (
            self._saved.shape(f"weight/{name}"),
            self._saved.tensors[f"weight/{name}"]["dtype"],
        )
        own = shape if parameter.shape is None else placement_of(parameter).whole_shape
        if len(own) != len(shape) or any(0 < a != b for a, b in zip(own, shape)):
            self._refuse(f"'{name}' has shape {shape} there, and {own} in the model")
        if np.dtype(parameter.dtype).name != dtype:
            self._refuse(f"'{name}' is {dtype} there, and {np.dtype(parameter.dtype)} in the model")
        if not (mxcompat.data_of(parameter) or mxcompat.deferred_init(parameter)):
            self._refuse(f"'{name}' is not initialised. Call initialize() first")

    def _check_learner(self, learner: Learner) -> None:
        described, version = self._saved_one(learner.prefix), self._content["mxnet"]
        if described is None:
            self._refuse(f"it was saved without a Trainer{_label(learner.prefix)}")
        if version.split(".")[0] != mx.__version__.split(".")[0]:
            self._refuse(
                f"MXNet {version} lays out its optimizer states differently. "
                "Leave out the Trainer to load the weights alone"
            )
        self._check_trained_parameters(learner)
        holders = learner.holders()
        for role in ("optimizer", "scheduler"):
            theirs = described.get(role, {}).get("class", "None")
            ours = type(holders[role]).__name__ if role in holders else "None"
            if theirs != ours:
                self._refuse(f"its {role} is {theirs}, and the Trainer's is {ours}")
        if not self._same_nets and (own := owners.own_in_optimizer(self._saved, learner.prefix)):
            self._refuse_own(own, "Or leave out the Trainer, to load the weights alone")
        try:
            self._set_attributes(learner, fills=False)
        except ValueError as reason:
            self._refuse(str(reason))

    def _check_trained_parameters(self, learner: Learner) -> None:
        training, theirs = self._training, trained_names(self._content, learner.prefix)
        own = {name for name in learner.keys if training.parameters[name].grad_req != "null"}
        # Without "in_trainer", a parameter that has no state may just not have been updated yet.
        flag = f"{learner.prefix}in_trainer"
        certain = all(flag in facts for facts in self._content["parameters"].values())
        whole_model = training.parameters.keys() == training.all_names
        unrelated = whole_model and theirs and theirs.isdisjoint(learner.keys)
        if own - theirs and (certain or unrelated):
            self._refuse(
                f"it was saved with another Trainer, which did not hold '{min(own - theirs)}'. "
                "Pass the Trainers that the save was given, or none to load the weights alone"
            )

    def _check_sampler(self, prefix: str, sampler: Sampler) -> tuple[Saved, Any]:
        records, group = self._content.get("ranks", []), self._training.group
        found = {
            rank: trees.decode(record["samplers"][prefix], self._whole_array)
            for rank, record in enumerate(records)
            if prefix in record["samplers"]
        }
        if old := self._saved_one(prefix, "sampler"):  # versions 1 to 3 have one for all ranks
            found = {0: old}
        if not found:
            self._refuse(f"it was saved without a sampler{_label(prefix)}")
        same_ranks = len(records) == group.size and group.rank in found
        own = found[group.rank if same_ranks else min(found)]
        names = "length", "seed", "shuffle", "ranks"
        alike = [one for one in found.values() if all(one.get(n) == own.get(n) for n in names)]
        if len(alike) < len(found) and not same_ranks:
            self._refuse_own(f"the sampler{_label(prefix)}", "Or leave out the sampler")
        kinds = [one.get("kind", "sampler").title() for one in (own, settings_of(sampler))]
        if kinds[0] != kinds[1]:
            self._refuse(
                "it was saved with a Distributed{}, and not a Distributed{}".format(*kinds)
            )
        if own["length"] != (length := settings_of(sampler)["length"]):
            self._refuse(f"its sampler has {own['length']} samples, and this one {length}")
        try:
            return own, resumed_position(sampler, alike)
        except ValueError as reason:
            self._refuse(str(reason))

    def _set_weight(self, tensor: str, parameter: Parameter) -> None:
        set_whole_shape(parameter, self._saved.shape(tensor))
        value = self._read(tensor, placement_of(parameter).box)
        sparse = mxcompat.stype_of(parameter) != "default"
        mxcompat.load_own_part(parameter, value if sparse else mxcompat.in_gluon_class(value))

    def _set_statistic(self, name: str) -> None:
        arrays, saved = self._training.statistic(name), self._saved
        if not (devices := self._content["parameters"][name].get("statistic")):
            return
        box = placement_of(self._parameters[name]).box
        if self._same_nets and devices == len(arrays):
            values = [saved.read(tensor, box) for tensor in owners.statistic_names(name, devices)]
        else:
            values = [owners.average(saved, name, box)] * len(arrays)
        for array, value in zip(arrays, values):
            _array(value).copyto(array)
        for module in self._training.modules.values():
            modules.mark_weights_changed(module)
            modules.mark_weights_changed(modules.current(module))

    def _forget_edit(self, name: str) -> None:
        """The next pass must not replace what a rank has loaded by rank 0's."""
        if state := self._training.state_of(name):
            for sync, place in list(state.syncs.items()):
                if set(sync.group.ranks) <= set(self._training.group.ranks):
                    sync.edits.discard(place)
            if not any(place in sync.edits for sync, place in state.syncs.items()):
                drift.forget_edit(state.identity)
                state.edited_after_pass, state.outdated = False, None

    def _set_attributes(self, learner: Learner, fills: bool) -> None:
        described, holders = self._saved_one(learner.prefix), learner.holders()
        if "ranks" in self._content:  # from version 4 on, a scheduler holds those inside it
            holders = {role: holder for role, holder in holders.items() if "." not in role}
        decoder = objects.Decoder(holders, self._whole_array, learner.device, fills)
        for role, holder in holders.items():
            if described.get(role, {}).get("class") == type(holder).__name__:
                values = decoder.attributes(described[role]["attributes"], holder, role)
                if fills:
                    for name, value in values.items():
                        setattr(holder, name, value)

    def _set_counters(self, learner: Learner) -> None:
        described = self._saved_one(learner.prefix)
        if learner.scaler and described.get("scale"):
            learner.set_scale(described["scale"])
        for name in learner.keys:
            facts = self._content["parameters"][name]
            if first := facts.get(f"{learner.prefix}first_multipliers"):
                learner.restore_multipliers(name, first, facts[f"{learner.prefix}multipliers"])
        if stated := conflicts.stated_in(described):
            settings.resume(learner.optimizer, stated)
        if learner.replica:
            learner.replica.steps = described["steps"]
            learner.replica.gradients.resume_layout(described.get("is_far", False))

    def _set_states(self, learner: Learner) -> None:
        readers, counts, replica = {}, {}, learner.replica
        for name, key in learner.keys.items():
            facts, parameter = self._content["parameters"][name], self._training.parameters[name]
            entry = f"{learner.prefix}state"
            if entry in facts and facts.get(f"{learner.prefix}has_state", True):
                readers[key] = functools.partial(self._state, facts[entry], parameter)
            if (count := facts.get(f"{learner.prefix}updates")) is not None:
                counts[key] = count
        for updater in learner.updaters():
            updater.states = {} if replica else {key: read(None) for key, read in readers.items()}
            updater.states_synced = dict.fromkeys(updater.states, False)
        if replica:
            replica.lay_out_as(self._rounds(learner, replica))
            replica.restart_update()
            for key, read in readers.items():
                replica.update.partition.adopt(key, read)
        optimizers.set_counts(learner.optimizer, counts, learner.device_ids)

    def _set_generators(self, saved: list[dict[str, Any]]) -> None:
        training, group = self._training, self._training.group
        if group.gather_objects(training.layout()) == [one["layout"] for one in saved]:
            state = trees.decode(saved[group.rank]["state"], self._whole_array)
            randomness.restore(state, training.gpus())
        else:
            randomness.branch(sum(learner.optimizer.num_update for learner in training.learners))
        # A rank that is new keeps what the script has given it, lest two ranks draw alike.
        if group.rank < len(saved) and "held" in saved[group.rank]:
            states = trees.decode(saved[group.rank]["held"], self._whole_array)
            for path, generator in held.held_by(training.blocks()).items():
                if path in states:
                    held.set_state(generator, states[path])

    def _state(self, tree: object, parameter: Parameter, span: Span | None) -> Any:
        box = placement_of(parameter).box

        def get(kind: str, tensor: str) -> Array:
            if span:
                values = [self._saved.read(tensor, part).reshape(-1) for part in box.cut(span)]
                return _array(np.concatenate(values))
            if self._saved.shape(tensor) != placement_of(parameter).whole_shape:
                return self._whole_array(kind, tensor)
            if kind == "mx.nd":
                return self._read(tensor, box)
            return _of_kind(kind, self._saved.read(tensor, box))

        return trees.decode(tree, get)

    def _rounds(self, learner: Learner, replica: Replica) -> dict[int, float]:
        """In which round each parameter is to get its bucket. A saved residual needs one too."""
        prefix, facts = learner.prefix, self._content["parameters"]
        saved = {name: facts[name].get(f"{prefix}round") for name in learner.keys}
        is_known = any(number is not None for number in saved.values())
        rounds: dict[int, float] = {}
        for name, key in learner.keys.items():
            has_residual = f"{prefix}residual/{name}/0" in self._saved.tensors
            if saved[name] is not None:
                rounds[key] = saved[name]
            elif has_residual or (not is_known and replica.params[key].trainable):
                rounds[key] = math.inf
        return rounds

    def _set_compression_memory(self, learner: Learner, group: Group) -> None:
        saved = self._saved
        for name, kind, array in learner.compression_memory():
            parameter = self._training.parameters[name]
            if kind == "factor":
                factor = learner.prefix + factor_name(name, parameter)
                if factor in saved.tensors and saved.shape(factor) == array.shape:
                    array[:] = saved.read(factor)
                continue
            # Only the sum over the ranks is owed to the model, so they can be dealt out anyhow.
            array[:] = 0
            writer = group.rank
            while (residual := f"{learner.prefix}residual/{name}/{writer}") in saved.tensors:
                array += _array(saved.read(residual, placement_of(parameter).box)).as_in_context(
                    array.context
                )
                writer += group.size

    def _read(self, tensor: str, box: Region) -> NDArray:
        """Straight into MXNet's memory, since a rank may have no room for a second copy."""
        if not (box.shape and box.size):
            return _array(self._saved.read(tensor, box))
        array, memory = HostArray.empty(box.shape, self._saved.tensors[tensor]["dtype"])
        self._saved.read(tensor, box, memory)
        return array

    def _whole_array(self, kind: str, tensor: str) -> Array:
        return _of_kind(kind, self._saved.read(tensor))


def _label(prefix: str) -> str:
    return f" '{prefix[:-1]}'" if prefix else ""


def _name_nets(prefixes: Iterable[str]) -> str:
    return " and ".join(f"the net{_label(prefix)}" if prefix else "one net" for prefix in prefixes)


def _of_kind(kind: str, values: np.ndarray) -> Array:
    if kind == "numpy":
        return values
    if kind == "row_sparse":
        return with_all_rows(_array(values))
    return _array(values).as_np_ndarray() if kind == "mx.np" else _array(values)


def _array(values: np.ndarray) -> NDArray:
    with mx.np_shape(mx.is_np_shape() or not (values.ndim and values.size)):
        return mx.nd.array(values, mx.cpu(), values.dtype)
