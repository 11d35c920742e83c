"""Shows each rank one GPU, which the script knows as `mx.gpu(0)`.

CUDA reads CUDA_VISIBLE_DEVICES once, at its first use, so this comes before the script's first
line. Counting the GPUs afterwards shows whether it was in time.
"""

from __future__ import annotations

import os
import secrets

import mxnet as mx

from kvstore_hvd import hooks
from kvstore_hvd.comm.group import Group
from kvstore_hvd.mxcompat import generators
from kvstore_hvd.plans import gpus

_VARIABLE = "CUDA_VISIBLE_DEVICES"


def install(group: Group) -> None:
    if not mx.runtime.Features().is_enabled("CUDA"):
        return
    show_own_gpu(group)
    counts = group.gather_objects(mx.context.num_gpus())
    if fault := gpus.fault(counts, group.hosts):
        raise RuntimeError(fault)
    if counts[0]:
        # A GPU's generators cannot be copied from the first rank's, as those of the CPU are.
        generators.seed(group.broadcast_object(secrets.randbits(31), 0), mx.gpu(0))


def show_own_gpu(group: Group) -> None:
    settings = group.gather_objects(os.environ.get(_VARIABLE))
    here = [rank for rank, host in enumerate(group.hosts) if host == group.hosts[group.rank]]
    os.environ[_VARIABLE] = gpus.choose(
        [settings[rank] for rank in here], here.index(group.rank), "SLURM_STEP_ID" in os.environ
    )
    hooks.note("os.environ", f"Sets {_VARIABLE} to this rank's own GPU.")
