"""shard_parameters, and the hooks that its first call installs."""

from __future__ import annotations

import weakref

from mxnet.gluon import Block, SymbolBlock

from kvstore_hvd import hooks, mxcompat
from kvstore_hvd.comm import handshake
from kvstore_hvd.frontends import gradient_reads
from kvstore_hvd.model_parallel.block import Model, group_of
from kvstore_hvd.model_parallel.pipeline.pipeline import stages_of
from kvstore_hvd.model_parallel.sharded import files, parameter, passes
from kvstore_hvd.model_parallel.sharded.pager import Pager
from kvstore_hvd.mxcompat.blocks import descendants
from kvstore_hvd.mxcompat.compiled import auxiliary_states
from kvstore_hvd.options import is_naive_engine
from kvstore_hvd.params.placement import placement_of
from kvstore_hvd.store import Horovod, internals

_CALL = "shard_parameters()"
# One for each store, so that a backward pass through several models has one order of work.
_pagers: weakref.WeakKeyDictionary[Horovod, Pager] = weakref.WeakKeyDictionary()


@mxcompat.untracked()
def shard_parameters(net: Model, kvstore: Horovod | None) -> None:
    """Has each rank keep 1/N of the weights, gradients and optimizer state of a Block or Pipeline.

    All of the store's ranks call it, before or after `initialize`, and before making the Trainer.
    """
    group, stages = group_of(kvstore), stages_of(net)
    if not (stages or isinstance(net, Block)):
        raise TypeError(f"{_CALL} takes a Block or a Pipeline, not {type(net).__name__}.")
    if kvstore is None or group.size == 1:
        return
    if is_naive_engine():
        raise RuntimeError(f"{_CALL} needs MXNet's threaded engine. Unset MXNET_ENGINE_TYPE.")
    # A Pipeline draws the parameters of all its stages on every rank.
    everyones = stages.names if stages else mxcompat.named_parameters(net)  # type: ignore[arg-type]
    named = {p: name for name, p in reversed(everyones.items())}
    # A SymbolBlock does not mark its running statistics as Gluon's BatchNorm does.
    blocks = descendants(net).values() if isinstance(net, Block) else ()
    statistics = {
        p for one in blocks if isinstance(one, SymbolBlock) for p in auxiliary_states(one)
    }
    chosen = sorted(
        filter(parameter.can_be_sharded, named.keys() - statistics), key=named.__getitem__
    )
    handshake.meet(group, _CALL, **{"the list of parameters": [named[p] for p in chosen]})
    for one in chosen:
        if mxcompat.has_trainer(one):
            raise RuntimeError(f"A Trainer holds '{named[one]}'. Call {_CALL} before making it.")
        placement_of(one).check_summed_over(group)
    _install_hooks()
    if kvstore not in _pagers:
        _pagers[kvstore] = Pager(group, internals(kvstore).options)
    for one in chosen:
        parameter.shard(one, _pagers[kvstore], named[one])


@hooks.feature("for the first shard_parameters()")
def _install_hooks() -> None:
    gradient_reads.install()
    passes.install()
    files.install()
