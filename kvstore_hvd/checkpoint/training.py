"""The things that make up a training state, with the names that their parts have on disk."""

from __future__ import annotations

import re
import zlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, Union, get_args

import mxnet as mx
from mxnet.context import Context
from mxnet.gluon import Block, Parameter, Trainer
from mxnet.ndarray import NDArray

from kvstore_hvd import devices, mxcompat
from kvstore_hvd.checkpoint.learners import Learner, ModuleLearner, TrainerLearner
from kvstore_hvd.comm.group import Group
from kvstore_hvd.frontends import gluon_param
from kvstore_hvd.model_parallel.block import group_of
from kvstore_hvd.model_parallel.pipeline.pipeline import Pipeline, stages_of
from kvstore_hvd.mxcompat import modules
from kvstore_hvd.mxcompat.parameters import STATISTICS
from kvstore_hvd.params.param import ParamState
from kvstore_hvd.params.placement import name_share, placement_of
from kvstore_hvd.store import Horovod, internals
from kvstore_hvd.training.loader import DistributedLoader
from kvstore_hvd.training.sampler import DistributedSampler

if TYPE_CHECKING:
    from mxnet.module import Module

T = TypeVar("T")
Several = Union[T, Sequence[T], Mapping[str, T]]
Net = Union[Block, Pipeline, "Module"]
Sampler = Union[DistributedSampler, DistributedLoader]

_MODULES = (mx.mod.Module, mx.mod.BucketingModule) if mxcompat.Module else ()


class TrainingState:
    """Models, what updates them, and samplers. Where there are several of a kind, each has its
    index or key, and a slash, as the prefix of its names."""

    def __init__(
        self,
        net: Several[Net],
        trainer: Several[Trainer] | None,
        sampler: Several[Sampler] | None,
        kvstore: Horovod | None,
    ) -> None:
        kinds = Block, Pipeline, *_MODULES
        self.nets = _by_prefix("net", net, kinds, "a Gluon Block, a Pipeline or a Module")
        if not self.nets:
            raise TypeError("net must be a Gluon Block, a Pipeline or a Module, or hold one.")
        trainers = _by_prefix("trainer", trainer, Trainer, "a gluon.Trainer")
        self.samplers = _by_prefix(
            "sampler", sampler, get_args(Sampler), "a DistributedSampler or a DistributedLoader"
        )
        self.parameters: dict[str, Parameter] = {}  # those that this rank holds
        self.aliases: dict[str, str] = {}  # a shared parameter goes by its first name
        self.learners: list[Learner] = []
        self.modules: dict[str, Module] = {}
        self._names: dict[Parameter, str] = {}
        self._auxiliary: dict[str, list[NDArray]] = {}  # of the Modules, on each device
        self._stage_ranks: set[int] = set()
        for prefix, one in self.nets.items():
            (self._add_module if isinstance(one, _MODULES) else self._add_block)(prefix, one)
        self.all_names = set(self._names.values())
        if trainers.keys() & self.modules.keys():
            raise ValueError("A Module has its own optimizer, so no Trainer may have its name.")
        self.learners += [TrainerLearner(p, one, self._names) for p, one in trainers.items()]
        self.group = self._choose_group(kvstore)

    def blocks(self) -> dict[str, Block]:
        return {prefix: net for prefix, net in self.nets.items() if isinstance(net, Block)}

    def gpus(self) -> list[Context]:
        arrays = [array for p in self.parameters.values() for array in mxcompat.data_of(p)]
        contexts = {array.context for array in arrays if devices.is_gpu(array.context)}
        return sorted(contexts, key=lambda context: context.device_id)

    def layout(self) -> int:
        """A digest of this rank's part in the training."""
        parts = [(name, placement_of(p).box) for name, p in self.parameters.items()]
        peers = [one.replica.group.ranks for one in self.learners if one.replica]
        return _digest((self.group.size, parts, sorted(set(peers))))

    def net_layouts(self) -> dict[str, int]:
        """For each net, a digest of which parts this rank holds. It needs no shapes."""
        shares = [(name, name_share([placement_of(p)])) for name, p in self.parameters.items()]
        return {
            f"{prefix}net": _digest(
                sorted(share for share in shares if share[0].startswith(prefix))
            )
            for prefix in self.nets
        }

    def learner_layouts(self) -> dict[str, int]:
        """For each optimizer, a digest of this rank's place among those that sum its gradients."""
        found = {}
        for one in self.learners:
            place = one.replica and (one.replica.group.rank, one.replica.group.size)
            found[f"{one.prefix}trainer"] = _digest((place, one.divisor, len(one.device_ids)))
        return found

    def statistic(self, name: str) -> list[NDArray]:
        """Each device's array, if this parameter is a running statistic such as BatchNorm's."""
        parameter = self.parameters[name]
        is_named_so = name.endswith(STATISTICS) or parameter.name.endswith(STATISTICS)
        if not is_named_so or parameter.grad_req != "null":
            return []
        return self._auxiliary.get(name) or list(map(mxcompat.legacy, mxcompat.data_of(parameter)))

    def state_of(self, name: str) -> ParamState | None:
        """What our stores know of the parameter, if any has trained it."""
        for learner in self.learners:
            if learner.replica and name in learner.keys:
                return learner.replica.params[learner.keys[name]].state
        if state := gluon_param.state_of(self.parameters[name]):
            gluon_param.refresh(state, self.parameters[name])
        return state

    def update_modules(self) -> None:
        """Gives each Module the values that its stand-ins have been loaded with."""
        for prefix, module in self.modules.items():
            arguments, auxiliary = (
                {
                    name: mxcompat.data_of(self.parameters[f"{prefix}{kind}:{name}"])[0].tostype(
                        array.stype
                    )
                    for name, array in arrays.items()
                }
                for kind, arrays in zip(("arg", "aux"), module.get_params())
            )
            module.set_params(arguments, auxiliary)
            bucket = modules.current(module)
            if modules.updates_on_kvstore(bucket) and not isinstance(
                modules.store(bucket), Horovod
            ):
                modules.refresh_native_store(bucket, arguments)

    def _add_block(self, prefix: str, net: Block | Pipeline) -> None:
        stages, own = stages_of(net), mxcompat.named_parameters(net)
        for name, parameter in (stages.names if stages else own).items():
            if (first := self._names.setdefault(parameter, prefix + name)) != prefix + name:
                self.aliases[prefix + name] = first
        self.parameters.update({self._names[p]: p for p in own.values()})
        self._stage_ranks.update(stages.group.ranks if stages else ())

    def _add_module(self, prefix: str, module: Module) -> None:
        """Parameters stand in for its arrays, under the names that its own params file has."""
        if not (module.binded and module.params_initialized):
            raise ValueError("The Module has no arrays yet. Call bind() and init_params() first.")
        names = {}
        for kind, arrays in zip(("arg", "aux"), module.get_params()):
            for name, array in arrays.items():
                names[name] = f"{prefix}{kind}:{name}"
                stand_in = Parameter(name, "null", array.shape, array.dtype, init="zeros")
                stand_in.initialize(ctx=mx.cpu())
                stand_in.set_data(array.tostype("default"))
                self.parameters[names[name]], self._names[stand_in] = stand_in, names[name]
        self.modules[prefix] = module
        executors = modules.executors(modules.current(module))
        self._auxiliary.update(
            zip(map(names.__getitem__, executors.aux_names), executors.aux_arrays)
        )
        if module.optimizer_initialized:
            self.learners.append(ModuleLearner(prefix, module, names))

    def _choose_group(self, kvstore: Horovod | None) -> Group:
        theirs = [internals(one.store).model_group for one in self.learners if one.store]
        chosen = kvstore is not None or not theirs
        group = group_of(kvstore) if chosen else max(theirs, key=lambda one: one.size)
        if len(self._stage_ranks) > group.size:
            raise ValueError(
                "For a Pipeline, pass its Trainer on mesh.data, or kvstore=mesh.world."
            )
        for replica in (one.replica for one in self.learners):
            if replica and replica.sharded and not set(replica.group.ranks) <= set(group.ranks):
                raise ValueError(
                    "The Trainer is sharded over ranks that kvstore lacks. Leave it out, or pass a "
                    "store over the ranks of all the Trainers."
                )
        return group


def _digest(value: object) -> int:
    """A shape may hold NumPy's integers, which count as NumPy 1 prints them."""
    return zlib.crc32(re.sub(r"np\.u?int\d+\((\d+)\)", r"\1", repr(value)).encode())


def _by_prefix(
    argument: str, given: object, kinds: type | tuple[type, ...], expected: str
) -> dict[str, Any]:
    found: dict[str, Any] = {} if given is None else {"": given}
    if isinstance(given, (list, tuple)):
        found = {f"{index}/": one for index, one in enumerate(given)}
    elif isinstance(given, Mapping):
        found = {f"{key}/": given[key] for key in sorted(given, key=str)}
    for one in found.values():
        if not isinstance(one, kinds):
            raise TypeError(
                f"{argument} must be {expected}, or a list or dict of those, "
                f"not {type(one).__name__}."
            )
    return found
