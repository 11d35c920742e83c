"""How a Trainer comes to our store, and what we must know of the Trainers that do not."""

from __future__ import annotations

import inspect
from typing import Any

from mxnet.gluon import Trainer
from mxnet.optimizer import Optimizer, Updater

from kvstore_hvd import hooks
from kvstore_hvd.data_parallel import drift
from kvstore_hvd.files import StrPath
from kvstore_hvd.frontends import gluon_param, loss_scaling, registry
from kvstore_hvd.frontends.horovod_trainer import LACKS_SHARDS, HorovodTrainer, replica_of
from kvstore_hvd.frontends.trainer import TrainerReplica, refuse_sharded_parameters
from kvstore_hvd.hooks import Method, wrap
from kvstore_hvd.mxcompat import methods, trainers
from kvstore_hvd.optim import settings
from kvstore_hvd.params.placement import placement_of


def watch() -> None:
    """MXNet drops a store that is named by a string on one device, so we must see it first."""
    signature = inspect.signature(Trainer.__init__)

    @wrap(Trainer, "__init__")
    def construct(original: Method, *args: Any, **kwargs: Any) -> None:
        """Makes a Trainer on our store a HorovodTrainer."""
        install()
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        given = call.arguments
        trainer, store = given["self"], registry.resolve(given["kvstore"])
        if type(trainer) is HorovodTrainer:  # as by `type(other)(...)`; it has no replica yet
            trainer.__class__ = Trainer  # type: ignore[assignment]
        if store is None:
            original(*args, **kwargs)
            refuse_sharded_parameters(trainer)
            registry.warn_if_alone(trainer, "Trainer", given["kvstore"])
        else:
            # 2.0 would refuse some optimizers that we can shard.
            update_on_kvstore, given["update_on_kvstore"] = given["update_on_kvstore"], None
            original(*call.args, **call.kwargs)
            TrainerReplica(trainer, store, given["params"], update_on_kvstore)
        loss_scaling.note(trainer)

    @wrap(Trainer, methods.INIT_KVSTORE)
    def init_kvstore(original: Method, self: Trainer) -> None:
        """Brings a copied or unpickled Trainer back to our store."""
        if replica_of(self):
            return
        install()
        if LACKS_SHARDS not in vars(self):
            return original(self)
        if vars(self)[LACKS_SHARDS]:
            raise RuntimeError(
                "This Trainer is a copy of a sharded one, and lacks the other ranks' optimizer "
                "state. Make a new Trainer, and give it the state by load_states or a checkpoint."
            )
        if store := registry.resolve(trainers.requested_store(self)):
            TrainerReplica(self, store, trainers.parameters(self), False)
        else:
            registry.warn_if_alone(self, "Trainer", None)
            original(self)


@hooks.feature("for the first Trainer, Module or store")
def install() -> None:
    loss_scaling.install()

    @wrap(Updater, "__init__")
    def note_settings(original: Method, self: Updater, optimizer: Optimizer) -> None:
        """Notes an optimizer's first settings, which a checkpoint compares."""
        original(self, optimizer)
        settings.note(optimizer)

    @wrap(Trainer, "save_states")
    def save_states(original: Method, self: Trainer, fname: StrPath) -> None:
        """Keeps a Trainer on another store from saving a part of a model as the whole."""
        if any(p.is_split or p.pipeline for p in map(placement_of, trainers.parameters(self))):
            raise RuntimeError(
                "This Trainer would save the states of one part of a model, and not mark which. "
                "Give it kvstore=mesh.data, or use checkpoint.save."
            )
        original(self, fname)

    @wrap(Trainer, methods.RESCALE_GRAD)
    def step_alone(original: Method, self: Trainer, scale: float) -> None:
        """Stops comparing the weights that a Trainer on another store goes on with."""
        if not replica_of(self):
            for parameter in trainers.parameters(self):
                if state := gluon_param.state_of(parameter):
                    drift.release(state.identity)
        original(self, scale)
