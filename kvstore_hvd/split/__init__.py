"""`--split`: distributes a script that was written for one process.

Every rank runs the whole script, from the same seeds and on the same batches, so each computes the
losses, the metrics and the decisions of one process. Only the calls of the model are divided: a
rank runs its own samples, and the ranks' outputs are joined. docs/split.md says what users get.
"""

from __future__ import annotations

from kvstore_hvd import hooks, job
from kvstore_hvd.data_parallel.balancer import Balancer
from kvstore_hvd.options import Options
from kvstore_hvd.process import launcher
from kvstore_hvd.split import (
    batch_norm,
    effects,
    gpus,
    loading,
    lockstep,
    models,
    one_process,
    seeds,
)


@hooks.listed_as("under --split")
def start(balance: bool = False) -> None:
    """For each rank to call before the script runs. One rank alone has nothing to divide."""
    one_process.replace_stores()
    if not launcher.is_rank():
        return
    with effects.streams.quiet_start():
        job.enter(Options.read({}), is_hidden=True)
    group = job.current().world
    if group.size == 1:
        return
    one_process.hide_libraries()
    gpus.install(group)  # first, since seeding a GPU seeds the CPU's generators too
    effects.install(group)
    seeds.install(group)
    batch_norm.install(group)
    balancer = Balancer(group, group.rank, group.size, balance)
    models.install(group, balancer)
    loading.install(group, balancer)
    lockstep.begin()
