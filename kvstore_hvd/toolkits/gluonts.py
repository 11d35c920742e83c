"""GluonTS 0.13: the ranks divide each batch, and take every decision by all ranks' loss."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray
from tqdm import tqdm

from kvstore_hvd import hooks, randomness
from kvstore_hvd.comm import handshake
from kvstore_hvd.frontends import registry
from kvstore_hvd.hooks import Method, wrap
from kvstore_hvd.model_parallel.batch_norm import average_running_statistics
from kvstore_hvd.model_parallel.broadcast import broadcast_parameters
from kvstore_hvd.plans.layout import even_spans
from kvstore_hvd.store import Horovod, internals
from kvstore_hvd.toolkits.common import average_gradients


def adapt_context(module: Any) -> None:
    """GluonTS takes gpu(0) unless the script names another, and NCCL refuses a GPU twice."""

    def own_gpu() -> int:
        # A scheduler may have shown each rank only its own.
        return Horovod().local_rank % module.num_gpus() if module.num_gpus() else 0

    @wrap(module, "get_mxnet_context")
    def default_context(original: Method, gpu_number: int | None = None) -> Any:
        """Gives each rank its own GPU."""
        return original(own_gpu() if gpu_number is None else gpu_number)

    @wrap(module.MXContext, "validate")
    def read_context(original: Method, v: object) -> Any:
        """Gives each rank its own GPU."""
        return original(f"gpu({own_gpu()})" if v == "gpu" else v)


def adapt_trainer(module: Any) -> None:
    if not registry.is_our_name("device"):  # the name that its Trainer asks for
        return
    average_gradients()

    @wrap(module.Trainer, "__call__")
    def train(original: Method, trainer: Any, net: Any, *args: Any, **kwargs: Any) -> None:
        """Has the ranks train as one, and leave with the same model."""
        store = Horovod()
        run = _Run(store, trainer, module.tqdm)
        # The loop is one function, and can be reached only by the names that it looks up.
        names: Any = {
            "ndarray": SimpleNamespace(sum=run.sum),
            "loss_value": run.loss,
            "tqdm": run.bar,
        }
        with contextlib.ExitStack() as stack:
            reason = "Takes the loop's decisions by all ranks' loss."
            for name, value in names.items():
                stack.enter_context(hooks.assigned(module, name, value, reason))
            stack.enter_context(hooks.assigned(trainer, "callbacks", run, reason))
            if store.rank:
                randomness.branch(store.rank)
            original(trainer, net, *args, **kwargs)
        broadcast_parameters(net, store)
        # The script goes on as one process would, perhaps to draw the next model's settings.
        randomness.restore(store.broadcast_object(randomness.capture([])), [])


def adapt_estimator(module: Any) -> None:
    @wrap(module.GluonEstimator, "train_model")
    def train(
        original: Method, estimator: Any, training_data: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Divides the series and the batches among the ranks."""
        if not registry.is_our_name("device"):
            return original(estimator, training_data, *args, **kwargs)
        store, make_loader = Horovod(), estimator.create_training_data_loader
        reason = "Loads this rank's share of each batch."

        def for_own_share(*args: Any, **kwargs: Any) -> Any:
            start, stop = even_spans(estimator.batch_size, store.num_workers)[store.rank]
            with hooks.assigned(estimator, "batch_size", max(stop - start, 1), reason):
                return make_loader(*args, **kwargs)

        data = _Rotated(training_data, len(training_data) * store.rank // store.num_workers)
        with hooks.assigned(estimator, "create_training_data_loader", for_own_share, reason):
            return original(estimator, data, *args, **kwargs)


class _Rotated:
    """All the series, from another one on. So the ranks cover the data set between them."""

    def __init__(self, series: Any, start: int) -> None:
        self._series, self._start = series, start

    def __len__(self) -> int:
        return len(self._series)

    def __iter__(self) -> Iterator[object]:
        yield from itertools.islice(self._series, self._start, None)
        yield from itertools.islice(self._series, self._start)


class _Run:
    """One training. It stands in for the callbacks, so that a stop on one rank is one on all."""

    def __init__(self, store: Horovod, trainer: Any, bar: Method) -> None:
        self._store, self._trainer, self._tqdm = store, trainer, bar
        self._callbacks = trainer.callbacks
        self._validating = False  # every rank does all of that, at its own pace

    def sum(self, loss: NDArray) -> NDArray:
        """A batch is skipped unless this is finite."""
        own = mx.nd.sum(loss)
        return own if self._validating else mx.nd.array(self._add("a batch", own.asscalar()))

    def loss(self, metric: Any) -> float:
        own = metric.sum_metric, metric.num_inst
        total, count = own if self._validating else self._add("the epoch's loss", *own)
        return float(total / count) if count else np.nan

    def bar(self, *args: Any, **kwargs: Any) -> Any:
        """The loop closes its progress bar when it ends."""
        quiet = {"disable": True} if self._store.rank else {}
        bar = (tqdm if self._store.rank else self._tqdm)(*args, **kwargs, **quiet)

        @wrap(bar, "close")
        def close(original: Method) -> None:
            """Notes that a validation has ended."""
            self._validating = False
            del bar.close  # tqdm closes it again when it is freed
            original()

        return bar

    def on_validation_epoch_start(self, **arguments: Any) -> None:
        self._validating = True
        self._callbacks.on_validation_epoch_start(**arguments)

    def on_train_batch_end(self, **arguments: Any) -> bool:
        return self._all(self._callbacks.on_train_batch_end(**arguments))

    def on_train_epoch_end(self, **arguments: Any) -> bool:
        average_running_statistics(arguments["training_network"], self._store)
        return self._all(self._callbacks.on_train_epoch_end(**arguments))

    def on_validation_epoch_end(self, **arguments: Any) -> bool:
        return self._all(self._callbacks.on_validation_epoch_end(**arguments))

    def on_epoch_end(self, **arguments: Any) -> bool:
        return self._all(self._callbacks.on_epoch_end(**arguments) and not self._trainer.halt)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._callbacks, name)

    def _all(self, goes_on: bool) -> bool:
        return not self._add("its callbacks", not goes_on)[0]

    def _add(self, what: str, *numbers: float) -> np.ndarray:
        note = handshake.Note(f"GluonTS's look at {what}", {})
        return handshake.attend(internals(self._store).group, lambda: note, numbers).sums
