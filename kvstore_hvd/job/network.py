"""What a job on several hosts does about its network, as it starts."""

from __future__ import annotations

import os
import timeit
from typing import Any

import mxnet as mx

from kvstore_hvd import hooks
from kvstore_hvd.comm.group import Group

_SEGMENT = 4  # operators, where MXNet takes 15


def connect(world: Group) -> float:
    """A collective call. Returns the seconds of a round trip, the same on all ranks."""
    _shorten_segments()
    # A rank may find the first message waiting, but not the second.
    own = min(timeit.repeat(world.wait_for_all, number=2, repeat=5))
    return world.sum_numbers([own], "round trip", op="Max").item()


@hooks.feature("for a job on several hosts")
def _shorten_segments() -> None:
    if any(name.startswith("MXNET_EXEC_BULK_EXEC_") for name in os.environ):
        return

    @hooks.wrap(mx.nd.CachedOp, "__init__")
    def compile_graph(
        original: hooks.Method, graph: object, sym: object, flags: Any = (), **options: Any
    ) -> None:
        """Runs a hybridized block in short segments. A segment waits for all its weights and gives
        its gradients together, and meanwhile the link would be idle."""
        sizes = {"forward_bulk_size": _SEGMENT, "backward_bulk_size": _SEGMENT}
        original(graph, sym, list({**sizes, **dict(flags)}.items()), **options)
