"""Which hooks are installed when.

Every process that imports MXNet loads the plugin, so the import changes only what has to be there
first: the names that a script may import or ask for, and a constructor for each kind of object
that it may use before it has a store. The rest comes with the first such object, or with the first
store. A few features install their own hooks later still, such as `shard_parameters`.
"""

from __future__ import annotations

import importlib
from typing import Any

from kvstore_hvd import files, hooks, mxcompat, randomness
from kvstore_hvd.checkpoint import background
from kvstore_hvd.data_parallel import drift
from kvstore_hvd.events import job_ending, store_opening
from kvstore_hvd.frontends import (
    module_hooks,
    parameter_hooks,
    registry,
    trainer_hooks,
)
from kvstore_hvd.hooks import Method, wrap
from kvstore_hvd.job import pickling
from kvstore_hvd.model_parallel import clipping
from kvstore_hvd.mxcompat.metrics import metric
from kvstore_hvd.native import embedding
from kvstore_hvd.optim import adamw
from kvstore_hvd.process import launcher, orphans
from kvstore_hvd.training import estimator, loading, metric_records, module_fit, workers


@hooks.feature("at import")
def at_import() -> None:
    registry.register()
    adamw.register()
    pickling.register()  # of a Group, which a pickled sliced layer holds
    # A Module takes its operators when it is bound, and a hybridized block at its first call.
    embedding.replace_backward()
    randomness.install()  # to see the script's seeds
    clipping.install()
    parameter_hooks.watch()
    trainer_hooks.watch()
    if mxcompat.Module:
        module_hooks.watch_feedforward()
        _with_first(importlib.import_module("mxnet.module").BaseModule, _for_a_module)
    if launcher.is_rank():
        launcher.keep_lines_whole()
        orphans.shell()  # only notes horovodrun's shell, which may soon be gone
        _for_a_rank()
    store_opening.listen(_for_a_store)
    job_ending.listen(lambda _: background.finish())
    job_ending.listen(drift.compare_at_exit)


@hooks.feature("for the first Module or store")
def _for_a_module() -> None:
    if mxcompat.Module:
        trainer_hooks.install()
        module_hooks.install()
        module_fit.install()


@hooks.feature("at import under a launcher, or else for the first store")
def _for_a_rank() -> None:
    """A rank may start workers, make folders and count batches before it makes its store."""
    files.watch_forks()  # first, so that a fork takes its lock last
    workers.install()
    estimator.share_folders()
    _with_first(metric.EvalMetric, metric_records.install)


@hooks.feature("for the first store")
def _for_a_store() -> None:
    """Objects that were unpickled have passed no constructor, so this installs their hooks too."""
    _for_a_rank()
    parameter_hooks.install()
    trainer_hooks.install()
    _for_a_module()
    metric_records.install()
    loading.install()
    estimator.install()


def _with_first(kind: type, install: hooks.Feature) -> None:
    @wrap(kind, "__init__")
    def construct(original: Method, *args: Any, **kwargs: Any) -> None:
        """Installs the hooks for such objects, when the first is made."""
        install()
        original(*args, **kwargs)
