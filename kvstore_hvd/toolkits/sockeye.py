"""Sockeye 2.3: its own Horovod mode divides the data and shares its decisions, over our store."""

from __future__ import annotations

import argparse
import os
from types import SimpleNamespace
from typing import Any

import mxnet as mx
from mxnet.gluon import Trainer

from kvstore_hvd import hooks
from kvstore_hvd.hooks import Method, wrap
from kvstore_hvd.store import Horovod
from kvstore_hvd.toolkits.common import average_gradients


def adapt(module: Any) -> None:
    average_gradients()
    store = Horovod()
    _stand_in_for_horovod(module.horovod_mpi, store)

    @wrap(module, "train")
    def train(original: Method, args: argparse.Namespace, *rest: Any, **options: Any) -> Any:
        """Gives each rank its own folder."""
        if store.rank and not args.horovod:  # with that flag, Sockeye does this itself
            others = module.C.HOROVOD_SECONDARY_WORKERS_DIRNAME
            args.output, args.keep_last_params = (
                os.path.join(args.output, others, str(store.rank)),
                1,
            )
            args.quiet |= args.quiet_secondary_workers
        return original(args, *rest, **options)

    @wrap(module.utils, "seed_rngs")
    def seed(original: Method, seed: int, ctx: Any = None) -> None:
        """Gives each rank its own dropout masks."""
        original(seed, ctx)
        contexts = ctx if isinstance(ctx, list) else [ctx or "all"]
        for number, context in enumerate(contexts, store.rank * len(contexts)):
            mx.random.seed(seed + number, context)

    @wrap(module.training.GluonEarlyStoppingTrainer, "_create_checkpoint")
    def checkpoint(
        original: Method, trainer: Any, decoder: Any, seconds: float, *rest: Any
    ) -> None:
        """Has all ranks judge --max-seconds by one clock."""
        original(trainer, decoder, store.broadcast_object(seconds), *rest)

    @wrap(module.data_io, "get_training_data_iters")
    def read_text(original: Method, *args: Any, **kwargs: Any) -> Any:
        """Sockeye divides only prepared data. The first text that it loads is for training."""
        loader = module.data_io.RawParallelDatasetLoader
        load = loader.load

        def own_share(*args: Any, **kwargs: Any) -> Any:
            loader.load = load
            whole = loader.load(*args, **kwargs)
            sides = ([_share(b, store) for b in side] for side in (whole.source, whole.target))
            return type(whole)(*sides)

        with hooks.assigned(loader, "load", own_share, "Keeps this rank's sentences."):
            return original(*args, **kwargs)


def _stand_in_for_horovod(module: Any, store: Horovod) -> None:
    def make_trainer(*arguments: Any) -> Trainer:
        return Trainer(*arguments, kvstore=store)

    hvd = SimpleNamespace(
        init=lambda: None,
        rank=lambda: store.rank,
        size=lambda: store.num_workers,
        local_rank=lambda: store.local_rank,
        broadcast_parameters=lambda *_, **__: None,  # the Trainer does that
        DistributedTrainer=make_trainer,
    )
    world = SimpleNamespace(bcast=store.broadcast_object, allgather=store.allgather_object)
    reason = "Runs Sockeye's Horovod mode over our store."
    hooks.assign(module, "using_horovod", lambda: True, reason)
    hooks.assign(module, "hvd", hvd, reason)
    hooks.assign(module, "MPI", SimpleNamespace(COMM_WORLD=world), reason)


def _share(bucket: Any, store: Horovod) -> Any:
    """Every rank needs a sentence of each bucket that has any."""
    if not (count := bucket.shape[0]):
        return bucket
    rows = list(range(store.rank, count, store.num_workers)) or [store.rank % count]
    return bucket.take(mx.nd.array(rows, bucket.context, "int64"))
