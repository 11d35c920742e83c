"""The whole training state in a folder, loadable on any layout of ranks (docs/checkpoints.md).

Each rank writes the parts of tensors that it holds, and a manifest says where each part lies in
its whole tensor. So any other rank can read just the part that it needs.

    both    training.py names the things that the script has passed
    save    capture.py lists this rank's tensors, owners.py picks one writer for each, and
            folder.py or background.py writes them
    load    reader.py checks the files, and restore.py checks the fit and then sets the values
"""

from __future__ import annotations

import numbers
from typing import Any

from mxnet.gluon import Trainer

from kvstore_hvd import mxcompat
from kvstore_hvd.checkpoint import background as in_background
from kvstore_hvd.checkpoint import capture, folder, manifest, owners, reader
from kvstore_hvd.checkpoint.restore import LoadPlan
from kvstore_hvd.checkpoint.training import Net, Sampler, Several, TrainingState
from kvstore_hvd.comm import handshake
from kvstore_hvd.files import StrPath, local_path
from kvstore_hvd.store import Horovod

__all__ = ["exists", "load", "save"]


@mxcompat.untracked()
def save(
    path: StrPath,
    net: Several[Net],
    trainer: Several[Trainer] | None = None,
    sampler: Several[Sampler] | None = None,
    extra: object = None,
    kvstore: Horovod | None = None,
    *,
    keep: int | None = None,
    background: bool = False,
) -> in_background.BackgroundSave | None:
    """Replaces the checkpoint in the folder `path`, in one atomic step. All ranks must call it.

    `net` is a Block, a Pipeline or a Module. It, `trainer` and `sampler` may each be a list or a
    dict of several. `sampler` is a DistributedSampler or a DistributedLoader.
    `extra` holds the user's own values; each rank's are kept.
    `kvstore` names all the ranks that hold the model, where the Trainer's store or Mesh does not.
    With neither, each caller saves by itself, and the last to finish wins.
    The folder keeps the last `keep` checkpoints: by default as many as the last save asked for,
    or else one. With `background`, the call returns once the state has been copied, and its
    result has a `wait()`.
    """
    if keep is not None and (not isinstance(keep, numbers.Integral) or keep < 1):
        raise ValueError(f"keep must be a whole number of checkpoints, at least 1, not {keep!r}.")
    training = TrainingState(net, trainer, sampler, kvstore)
    what = "checkpoint.save() (all ranks must call it)"
    handshake.meet(training.group, what, background=bool(background))
    with handshake.failing_together(training.group):
        path, failed = local_path(path), in_background.failures()
        description, tensors = capture.capture(training, extra)
    tensors, description["own"]["tensors"] = owners.divide(training, tensors)
    in_background.forgive(failed, path)
    write = in_background.start if background else folder.write
    saving = write(training.group, path, description, tensors, keep)
    if failed and saving:
        saving.wait()  # so that a lasting fault is raised, and not only logged again and again
    if failed:
        in_background.finish()
    return saving


@mxcompat.untracked()
def load(
    path: StrPath,
    net: Several[Net],
    trainer: Several[Trainer] | None = None,
    sampler: Several[Sampler] | None = None,
    kvstore: Horovod | None = None,
) -> Any:
    """Restores what it is given, and returns the saved `extra`. All ranks must call it.

    With an optimizer, it also restores the random number generators.
    If the newest checkpoint is damaged, it takes the one that was kept before it, and says so.
    With no such one, or one that does not fit, all ranks raise before anything changes.
    """
    training = TrainingState(net, trainer, sampler, kvstore)
    handshake.meet(training.group, "checkpoint.load() (all ranks must call it)")
    with handshake.failing_together(training.group):
        in_background.finish()
        path = local_path(path)
    with reader.opened(training.group, path) as saved:
        layouts = training.net_layouts(), training.learner_layouts()
        same_nets, same_learners = (owners.is_same_layout(training, saved, one) for one in layouts)
        with handshake.failing_together(training.group):
            plan = LoadPlan(training, saved, same_nets, same_nets and same_learners)
        extra = plan.apply()
        training.group.wait_for_all()  # rank 0 holds the files until all have read them
    return extra


def exists(path: StrPath) -> bool:
    """Whether a save into this folder has ever been completed."""
    in_background.finish()
    return manifest.is_ours(local_path(path))
