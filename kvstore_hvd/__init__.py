"""MXNet's import loads this package, which registers the store "horovod" and starts nothing."""

from __future__ import annotations

__all__ = [
    "DistributedLoader",
    "DistributedSampler",
    "Horovod",
    "Mesh",
    "Pipeline",
    "broadcast_parameters",
    "checkpoint",
    "create",
    "join",
    "nn",
    "own_shard",
    "preempted",
    "reduce_metric",
    "shard_parameters",
]

try:
    import mxnet as _  # noqa: F401
except Exception as error:  # `kvstore-hvd install` and `doctor` have to run all the same
    _failure = error

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'kvstore_hvd' has no attribute {name!r}")
        raise ImportError(
            f"kvstore_hvd needs MXNet, which cannot be imported ({_failure}). "
            "Run `kvstore-hvd install`."
        ) from _failure

else:
    from kvstore_hvd import checkpoint, nn
    from kvstore_hvd import startup as _startup
    from kvstore_hvd.model_parallel.broadcast import broadcast_parameters
    from kvstore_hvd.model_parallel.mesh import Mesh
    from kvstore_hvd.model_parallel.pipeline.pipeline import Pipeline
    from kvstore_hvd.model_parallel.sharded.parameter import own_shard
    from kvstore_hvd.model_parallel.sharded.shard import shard_parameters
    from kvstore_hvd.store import Horovod, create
    from kvstore_hvd.training.join import join
    from kvstore_hvd.training.loader import DistributedLoader
    from kvstore_hvd.training.metrics import reduce_metric
    from kvstore_hvd.training.preemption import preempted
    from kvstore_hvd.training.sampler import DistributedSampler

    _startup.at_import()
