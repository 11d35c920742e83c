"""Installs all that divides a model's work."""

from __future__ import annotations

import functools

from kvstore_hvd import mxcompat
from kvstore_hvd.comm.group import Group
from kvstore_hvd.data_parallel.balancer import Balancer
from kvstore_hvd.events import job_ending
from kvstore_hvd.options import Options
from kvstore_hvd.split import operators, updates
from kvstore_hvd.split.blocks import Blocks
from kvstore_hvd.split.calls import Splitter
from kvstore_hvd.split.gradients import Gradients
from kvstore_hvd.split.modules import Modules
from kvstore_hvd.split.noise import Noise
from kvstore_hvd.split.tally import tally


def install(group: Group, balancer: Balancer) -> None:
    """A collective call."""
    gradients = Gradients(group, Options.read({}).shared_memory)
    new_splitter = functools.partial(Splitter, group, gradients, Noise(group.rank), balancer)
    operators.install()
    gradients.install()
    updates.install()
    Blocks(new_splitter).install()
    if mxcompat.Module:
        Modules(new_splitter).install()
    tally.speaks = group.rank == 0
    job_ending.listen(tally.conclude)
