"""`--split`: distributes a script that was written for one process.

Every rank runs the whole script, from the same seeds and on the same batches, so each computes the
losses, the metrics and the decisions of one process. Only the calls of the model are divided: a
rank runs its own samples, and the ranks' outputs are joined. docs/split.md says what users get.
"""

from __future__ import annotations

from kvstore_hvd import hooks, job
from kvstore_hvd.options import Options
from kvstore_hvd.process import launcher
from kvstore_hvd.randomness.state import State
from kvstore_hvd.split import batch_norm, gpus, loading, lockstep, models, one_process


@hooks.listed_as("under --split")
def start() -> None:
    """For each rank to call before the script runs. One rank alone has nothing to divide."""
    one_process.replace_stores()
    if not launcher.is_rank():
        return
    job.enter(Options.read({}), is_hidden=True)
    group = job.current().world
    if group.size == 1:
        return
    one_process.hide_libraries()
    gpus.install(group)  # first, since seeding a GPU seeds the CPU's generators too
    State.unpack(group.broadcast_object(None if group.rank else State.read().pack(), 0)).write()
    batch_norm.install(group)
    models.install(group)
    loading.install(group)
    lockstep.begin()
