"""What stands behind a store's public methods."""

from __future__ import annotations

import weakref
from typing import Callable

from kvstore_hvd.comm import handshake
from kvstore_hvd.comm.group import Group, Traffic
from kvstore_hvd.data_parallel.replica import Replica
from kvstore_hvd.mxcompat.scratch import Scratch
from kvstore_hvd.options import Options
from kvstore_hvd.store.keys import Keys


class Internals:
    """The parts of a store that the rest of the plugin uses, and that users do not see."""

    def __init__(self, group: Group, options: Options) -> None:
        channels = group.channel.family
        self.group = group.with_traffic(Traffic()).with_channel(channels.new(), _first_header)
        self.group.scratch = Scratch()  # another store may be in use on another thread
        self.options = options
        # A push waits for no header, so the keys number their store by themselves.
        self.keys = Keys(self.group.with_channel(channels.own), options.average)
        # Set by Mesh: all the ranks that hold the model, and those that hold its other slices.
        self.model_group = self.group
        self.tensor_group: Group | None = None
        self.replica: Callable[[], Replica | None] = lambda: None

    def trained_by(self, replica: Replica) -> None:
        """The newest Trainer or Module answers for a store that has no optimizer of its own."""
        self.replica = weakref.ref(replica)


def _first_header(group: Group) -> None:
    handshake.meet(group, "the first use of a store")
