"""GluonCV, whose scripts have their own loops: each rank shuffles in its own way, and all have the
same model whenever an epoch has ended."""

from __future__ import annotations

import os
import tempfile
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
from mxnet.gluon import Block, Trainer
from mxnet.gluon.data import DataLoader, RandomSampler

from kvstore_hvd.frontends.horovod_trainer import HorovodTrainer, replica_of
from kvstore_hvd.hooks import Method, wrap
from kvstore_hvd.model_parallel.batch_norm import average_statistics
from kvstore_hvd.mxcompat import trainers
from kvstore_hvd.store import Horovod
from kvstore_hvd.toolkits.common import average_gradients


def adapt(_module: object) -> None:
    average_gradients()
    rank = Horovod().rank
    stepped: weakref.WeakKeyDictionary[Trainer, None] = weakref.WeakKeyDictionary()

    @wrap(RandomSampler, "__iter__")
    def shuffle(original: Method, sampler: RandomSampler) -> Iterator[int]:
        """Gives each rank its own order.

        It draws from NumPy as one process would, so that a seeded script stays in step.
        """
        order = list(original(sampler))
        if rank:
            np.random.default_rng([rank, *order[:16]]).shuffle(order)
        return iter(order)

    def step(original: Method, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        """Notes the Trainers whose models have changed in this epoch."""
        stepped[trainer] = None
        original(trainer, *args, **kwargs)

    wrap(HorovodTrainer, "step")(step)
    wrap(Trainer, "step")(step)  # for a subclass

    @wrap(DataLoader, "__iter__")
    def run_epoch(original: Method, loader: DataLoader) -> Iterator[object]:
        """Averages BatchNorm's statistics when an epoch ends.

        Or the ranks would validate, and keep a best model, by their own BatchNorm statistics.
        """
        yield from original(loader)
        for trainer in list(stepped):
            if replica := replica_of(trainer):
                named = {f"{n}.{p.name}": p for n, p in enumerate(trainers.parameters(trainer))}
                average_statistics(named, replica.group)
        stepped.clear()

    @wrap(Block, "save_parameters")
    def save(original: Method, net: Block, filename: str, *args: Any, **kwargs: Any) -> None:
        """Writes the file in one piece.

        All ranks write the same path, which one may be reading already.
        """
        with tempfile.TemporaryDirectory(dir=os.path.dirname(os.path.abspath(filename))) as folder:
            original(net, draft := os.path.join(folder, "params"), *args, **kwargs)
            os.replace(draft, filename)
