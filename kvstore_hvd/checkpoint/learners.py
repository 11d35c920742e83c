"""What updates a model, as a checkpoint sees it: a Trainer or a Module, on any store."""

from __future__ import annotations

import abc
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, cast

from mxnet.context import Context
from mxnet.gluon import Parameter, Trainer
from mxnet.ndarray import NDArray
from mxnet.optimizer import Optimizer, Updater

from kvstore_hvd import mxcompat
from kvstore_hvd.data_parallel.replica import Replica
from kvstore_hvd.frontends import horovod_trainer
from kvstore_hvd.frontends import module as module_frontend
from kvstore_hvd.mxcompat import amp, modules, trainers
from kvstore_hvd.optim import settings
from kvstore_hvd.params.provenance import Gradient, history
from kvstore_hvd.store import Horovod, internals

if TYPE_CHECKING:
    from mxnet.module import Module

_ON_SERVERS = "This optimizer is on parameter servers, out of a checkpoint's reach."


class Learner(abc.ABC):
    """An optimizer, and its state for some of the model's parameters."""

    prefix: str  # of its entries in the manifest
    keys: dict[str, Any]  # the optimizer's key for each parameter's name
    optimizer: Optimizer
    device: Context | None
    device_ids: list[int]
    replica: Replica | None
    store: Horovod | None
    scaler: object = None

    @abc.abstractmethod
    def updaters(self) -> list[Updater]:
        """One for each device that keeps the optimizer's state."""

    @abc.abstractmethod
    def multipliers(self, name: str) -> list[float]:
        """A parameter's lr_mult and wd_mult."""

    @abc.abstractmethod
    def _own_gradients(self, name: str) -> list[tuple[NDArray, bool, NDArray | None]]:
        """The arguments of a Gradient for each device, where no store of ours has made those."""

    @property
    def divisor(self) -> int:
        """What the store divides the sum of the ranks' gradients by."""
        return self.store.num_workers if self.store and internals(self.store).options.average else 1

    @property
    def scale(self) -> float | None:
        """Under loss scaling, the factor that undoes the scale of the latest backward pass."""
        return None

    def set_scale(self, scale: float) -> None:
        raise NotImplementedError

    def first_multipliers(self, name: str) -> list[float] | None:
        """As they were in the run's first step, where that is known."""
        state = self.replica and self.replica.params[self.keys[name]].state
        return state.first_multipliers if state else None

    def restore_multipliers(self, name: str, first: list[float], saved: list[float]) -> None:
        """Those that training has changed, unless the script now begins with other ones."""
        raise NotImplementedError

    def gradients(self, name: str) -> list[Gradient]:
        if self.replica:
            return self.replica.params[self.keys[name]].state.gradients
        found = self._own_gradients(name)
        return [(history.find([one[0]]) or [Gradient(*one)])[0] for one in found]

    def set_up(self) -> dict[str, object]:
        """Settings that a checkpoint records, and cannot restore."""
        compression = self.replica and self.replica.compression
        return {
            "loss scaling": self.scaler is not None,
            "compression": compression.type if compression else "none",
        }

    def holders(self) -> dict[str, object]:
        """The objects whose attributes are saved, by their roles."""
        scaler = {} if self.scaler is None else {"loss scaler": self.scaler}
        return {**settings.holders(self.optimizer), **scaler}

    def compression_memory(self) -> Iterator[tuple[str, str, NDArray]]:
        """(parameter, kind, array) for all that the compressors carry from step to step."""
        if not self.replica:
            return
        names = {key: name for name, key in self.keys.items()}
        for param, kind, array in self.replica.gradients.buckets.memory():
            yield names[param.key], kind, array


class TrainerLearner(Learner):
    """A gluon.Trainer."""

    def __init__(self, prefix: str, trainer: Trainer, names: Mapping[Parameter, str]) -> None:
        self.prefix, self._trainer = prefix, trainer
        self.replica = replica = horovod_trainer.replica_of(trainer)
        self.store = replica.store if replica else None
        self.optimizer, self.scaler = trainers.optimizer(trainer), trainers.loss_scaler(trainer)
        self.device_ids = [context.device_id for context in trainers.contexts(trainer)]
        self.device = next(iter(trainers.contexts(trainer)), None)
        self.keys = {}
        for key, parameter in enumerate(trainers.parameters(trainer)):
            if parameter not in names:
                raise ValueError(
                    f"The Trainer's parameter '{parameter.name}' is not in net. "
                    "Pass a Block that holds all of them, or a list of Blocks."
                )
            self.keys[names[parameter]] = key

    def updaters(self) -> list[Updater]:
        found = [self.replica.updater] if self.replica else trainers.active_updaters(self._trainer)
        if not found:
            raise ValueError(_ON_SERVERS)
        return found

    def multipliers(self, name: str) -> list[float]:
        parameter = trainers.parameters(self._trainer)[self.keys[name]]
        return [float(parameter.lr_mult), float(parameter.wd_mult)]

    def restore_multipliers(self, name: str, first: list[float], saved: list[float]) -> None:
        parameter = trainers.parameters(self._trainer)[self.keys[name]]
        for kind, began, reached in zip(("lr_mult", "wd_mult"), first, saved):
            if getattr(parameter, kind) == began != reached:
                setattr(parameter, kind, reached)
        if self.replica:
            self.replica.params[self.keys[name]].state.first_multipliers = first

    @property
    def scale(self) -> float | None:
        return float(amp.gradient_scale(self._trainer)) if self.scaler else None

    def set_scale(self, scale: float) -> None:
        amp.set_gradient_scale(self._trainer, scale)

    def _own_gradients(self, name: str) -> list[tuple[NDArray, bool, NDArray | None]]:
        parameter = trainers.parameters(self._trainer)[self.keys[name]]
        pairs = zip(mxcompat.grads_of(parameter), mxcompat.data_of(parameter))
        return [(mxcompat.legacy(grad), parameter.grad_req == "add", data) for grad, data in pairs]

    def set_up(self) -> dict[str, object]:
        # Loss scaling keeps its own factor in the same field.
        scale = {} if self.scaler else {"rescale_grad": float(amp.gradient_scale(self._trainer))}
        return {**super().set_up(), **scale}


class ModuleLearner(Learner):
    """A Module of MXNet 1.9, once its optimizer is initialised."""

    def __init__(self, prefix: str, module: Module, names: Mapping[str, str]) -> None:
        """`names` has the checkpoint's name for each of the Module's."""
        module = modules.current(module)
        self.prefix, self._own_names = prefix, {there: own for own, there in names.items()}
        self.replica = replica = module_frontend.replica_of(module)
        self.store = cast(Horovod, modules.store(module)) if replica else None
        updater = replica.updater if replica else modules.plain_updater(module)
        if updater is None:
            raise ValueError(_ON_SERVERS)
        self._updater, self.optimizer = updater, updater.optimizer
        self._executors = executors = modules.executors(module)
        self.device = executors.contexts[0]
        self.device_ids = [context.device_id for context in executors.contexts]
        if replica:
            self.keys = {names[name]: param.key for name, param in replica.by_name.items()}
        elif modules.updates_on_kvstore(module):
            self.keys = {names[name]: name for name in executors.param_names}
        elif len(executors.contexts) == 1:
            self.keys = {names[name]: key for key, name in enumerate(executors.param_names)}
        else:
            raise ValueError(
                "This Module keeps an optimizer state on each of its devices, and a checkpoint "
                "holds one. Give init_optimizer the store 'horovod' or 'local'."
            )

    def updaters(self) -> list[Updater]:
        return [self._updater]

    def multipliers(self, name: str) -> list[float]:
        tables = self.optimizer.lr_mult, self.optimizer.wd_mult
        return [float(table.get(self._own_names[name], 1)) for table in tables]

    def _own_gradients(self, name: str) -> list[tuple[NDArray, bool, NDArray | None]]:
        executors, name = self._executors, self._own_names[name]
        grads = dict(zip(executors.param_names, executors.grad_arrays or ())).get(name, ())
        adds = executors.grad_req.get(name) == "add"
        return [(grad, adds, None) for grad in grads if grad is not None]
