"""Makes `Module.fit` train on all ranks' batches, and report all ranks' figures.

`fit` is one long function, which we do not replace. It gets stand-ins for its two iterators. Before
each batch of training, the ranks tell each other whether they have one. Once any has none, the rest
of the epoch runs as inside `join`. When an iterator ends, its metric is given all ranks' state,
which is just before `fit` reads it.
"""

from __future__ import annotations

import contextlib
import importlib
import inspect
import itertools
from collections.abc import Iterator
from typing import Any, Callable

import mxnet as mx

from kvstore_hvd.comm import handshake
from kvstore_hvd.comm.group import Group
from kvstore_hvd.data_parallel.join import is_open
from kvstore_hvd.frontends import registry
from kvstore_hvd.frontends.module import replica_of
from kvstore_hvd.hooks import Method, wrap
from kvstore_hvd.mxcompat import modules
from kvstore_hvd.mxcompat.metrics import Metric, metric
from kvstore_hvd.store import Horovod
from kvstore_hvd.training.join import join
from kvstore_hvd.training.loader import DistributedLoader, empty
from kvstore_hvd.training.loader.loader import fetching_ahead
from kvstore_hvd.training.metrics import check_mergeable, merge_in_place, merged

_END = object()


def install() -> None:
    base = importlib.import_module("mxnet.module").BaseModule
    svrg = importlib.import_module("mxnet.contrib.svrg_optimization.svrg_module").SVRGModule
    for kind in (base, svrg):
        wrap(kind, "fit")(_fit)
    wrap(base, "score")(_score)


def _fit(original: Method, *args: Any, **kwargs: Any) -> None:
    """Trains on all ranks' batches, and reports all ranks' figures."""
    call = inspect.signature(original).bind(*args, **kwargs)
    call.apply_defaults()
    given = call.arguments
    loader = given["train_data"]
    is_ours = isinstance(given["kvstore"], Horovod) or registry.is_our_name(given["kvstore"])
    if is_ours or _trained_parts(given["self"]):
        if given["validation_metric"] is None:
            given["validation_metric"] = given["eval_metric"]
        for name in ("eval_metric", "validation_metric"):
            given[name] = metric.create(given[name])
        fit = _ModuleFit(given)
        if given["batch_end_callback"] is not None:
            given["batch_end_callback"] = fit.callbacks
        given["train_data"] = _StandIn(given["train_data"], fit.train)
        if given["eval_data"] is not None:
            given["eval_data"] = _StandIn(given["eval_data"], fit.validate)
    with contextlib.ExitStack() as stack:
        if isinstance(loader, DistributedLoader):
            stack.enter_context(fetching_ahead(loader))
            stack.enter_context(_sitting_out_empty_parts(given["self"]))
        original(*call.args, **call.kwargs)


def _score(original: Method, *args: Any, **kwargs: Any) -> Any:
    """Passes over the batches of which this rank has no sample."""
    call = inspect.signature(original).bind(*args, **kwargs)
    if isinstance(call.arguments["eval_data"], DistributedLoader):
        most = call.arguments.get("num_batch")  # which counts those batches too

        def own_parts(data: Any) -> Iterator[object]:
            return itertools.filterfalse(empty.is_empty, itertools.islice(data, most))

        call.arguments["eval_data"] = _StandIn(call.arguments["eval_data"], own_parts)
    return original(*call.args, **call.kwargs)


@contextlib.contextmanager
def _sitting_out_empty_parts(module: Any) -> Iterator[None]:
    """A rank without a sample makes no pass, but still updates and calls back with the others.
    The stand-ins are attributes of the instance, and so come before a subclass's methods."""
    stock = {
        name: getattr(module, name) for name in ("prepare", "forward_backward", "update_metric")
    }
    own, is_empty = {name: vars(module)[name] for name in stock if name in vars(module)}, False

    def prepare(data_batch: object, *args: Any, **kwargs: Any) -> None:
        if not empty.is_empty(data_batch):
            stock["prepare"](data_batch, *args, **kwargs)

    def forward_backward(data_batch: object) -> None:
        nonlocal is_empty
        if not (is_empty := empty.is_empty(data_batch)):
            stock["forward_backward"](data_batch)

    def update_metric(*args: Any, **kwargs: Any) -> None:
        nonlocal is_empty
        if not is_empty:
            stock["update_metric"](*args, **kwargs)
        is_empty = False  # for the calls of the validation

    vars(module).update(zip(stock, (prepare, forward_backward, update_metric)))
    try:
        yield
    finally:
        for name in stock:
            del vars(module)[name]
        vars(module).update(own)


def _trained_parts(module: Any) -> list[Any]:
    return [part for part in modules.parts(module) if replica_of(part)]


class _ModuleFit:
    """One call of `fit`, on one rank."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self._module = arguments["self"]
        self._metric: Metric = arguments["eval_metric"]
        self._validation_metric: Metric = arguments["validation_metric"]
        self._validates = arguments["eval_data"] is not None
        self._all_validate = False
        given = arguments["batch_end_callback"] or []
        callbacks = list(given) if isinstance(given, (list, tuple)) else [given]
        self._meters = [one for one in callbacks if isinstance(one, mx.callback.Speedometer)]
        self.callbacks = [self._with_all(one) if one in self._meters else one for one in callbacks]
        self._shown: Metric | None = None  # all ranks' metric, if a Speedometer is about to log

    def train(self, data: Any) -> Iterator[object]:
        if not (group := self._group()):
            yield from data
            return
        batches, first_step = iter(data), self._steps()
        batch = next(batches, _END)
        with_data = self._count(group, batch is not _END, 0)
        while with_data == group.size:
            yield batch
            if self._steps() == 1:
                check_mergeable(self._metric)
                if self._all_validate:
                    check_mergeable(self._validation_metric)
            batch = next(batches, _END)
            with_data = self._count(group, batch is not _END, self._steps() - first_step - 1)
        has_trained = self._steps() > first_step
        if with_data and not has_trained:
            raise ValueError(
                "The ranks' parts of the training data differ in length. Module.fit needs at "
                "least one batch on each rank, and an SVRGModule the same number on all."
            )
        with join(self._module) if with_data else contextlib.nullcontext():
            while batch is not _END:
                yield batch
                batch, self._shown = next(batches, _END), None
        if has_trained:  # an SVRGModule also goes through the data for its full gradient
            merge_in_place(self._metric, group)

    def validate(self, data: Any) -> Iterator[object]:
        """A script may give the whole validation set to one rank, and none to the others."""
        yield from (batch for batch in data if not empty.is_empty(batch))
        if self._all_validate and (group := self._group()):
            merge_in_place(self._validation_metric, group)

    def _count(self, group: Group, has_batch: bool, number: int) -> int:
        """The ranks that have another batch. `fit` is about to call back for batch `number`."""
        logging = [meter for meter in self._meters if number > 0 and number % meter.frequent == 0]
        resetting = any(meter.auto_reset for meter in logging)
        own = has_batch, self._validates, len(logging), resetting
        note = handshake.Note("the next batch of Module.fit()", {})
        with_data, validating, logs, resets = handshake.attend(group, lambda: note, own).sums
        self._all_validate = validating == group.size
        self._shown = merged(self._metric, group) if logs else None
        # A rank that has run out calls back only after the others' last step.
        if resets and with_data and not (has_batch and resetting):
            self._metric.reset_local()
        return int(with_data)

    def _with_all(self, meter: Any) -> Callable[[Any], None]:
        def call(progress: Any) -> None:
            if self._shown is None:
                return meter(progress)
            meter(progress._replace(eval_metric=self._shown))
            if meter.auto_reset and progress.nbatch % meter.frequent == 0:
                self._metric.reset_local()

        return call

    def _replica(self) -> Any:
        return next(map(replica_of, _trained_parts(self._module)), None)

    def _steps(self) -> int:
        return self._replica().steps

    def _group(self) -> Group | None:
        """Inside the script's own join() the ranks are not in step, and each is left to itself."""
        replica = self._replica()
        if not replica or replica.group.size == 1 or is_open(replica.group):
            return None
        return replica.group


class _StandIn(mx.io.DataIter):
    """The script's iterator in every way, except that a loop over it runs `each_pass`."""

    def __init__(self, data: Any, each_pass: Callable[[Any], Iterator[object]]) -> None:
        self.__dict__.update(_data=data, _each_pass=each_pass)

    def __iter__(self) -> Iterator[object]:
        return self._each_pass(self._data)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._data, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._data, name, value)

    def next(self) -> object:
        return next(self._data)

    def reset(self) -> None:
        self._data.reset()
