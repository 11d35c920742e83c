"""The job's ranks as a grid, with a store for each axis."""

from __future__ import annotations

import numbers

import numpy as np

from kvstore_hvd import job, randomness
from kvstore_hvd.comm import handshake
from kvstore_hvd.store import Horovod, derive, internals


class Mesh:
    """`data`, `tensor` and `pipeline` are stores over this rank's line along each axis, and
    `world` is the store over all ranks. Every rank must make the mesh.

    Neighbouring ranks, which usually share a host, lie along `tensor`, since it talks the most.
    `data` defaults to what the other two leave. `kvstore` lends its options to the stores.
    """

    def __init__(
        self,
        data: int | None = None,
        tensor: int = 1,
        pipeline: int = 1,
        kvstore: Horovod | None = None,
    ) -> None:
        self.world = Horovod() if kvstore is None else kvstore
        everyone = internals(self.world).group
        for name, size in (("data", data), ("tensor", tensor), ("pipeline", pipeline)):
            if not (isinstance(size, numbers.Integral) and size > 0) and (name, size) != _UNSET:
                raise ValueError(f"Mesh: {name} must be a whole number from 1, not {size!r}.")
        data = data or max(everyone.size // (tensor * pipeline), 1)
        if data * tensor * pipeline != everyone.size:
            raise ValueError(
                f"A mesh of data {data} x tensor {tensor} x pipeline {pipeline} needs "
                f"{data * tensor * pipeline} ranks, but there are {everyone.size}."
            )
        handshake.meet(everyone, "Mesh()", data=data, tensor=tensor, pipeline=pipeline)

        grid = np.reshape(everyone.ranks, (pipeline, data, tensor))
        p, d, t = np.unravel_index(everyone.rank, grid.shape)
        lines = [tuple(line.tolist()) for line in (grid[p, :, t], grid[p, d, :], grid[:, d, t])]
        job.current().groups.add("Mesh()", lines)
        if everyone.size > 1:
            randomness.draw_as_one(grid[:, d, :].ravel().tolist())
        stores = [derive(self.world, job.current().groups.get(line)) for line in lines]
        self.data, self.tensor, self.pipeline = stores
        internals(self.data).model_group = everyone
        internals(self.data).tensor_group = internals(self.tensor).group if tensor > 1 else None

    def __repr__(self) -> str:
        sizes = (store.num_workers for store in (self.data, self.tensor, self.pipeline))
        return "Mesh(data={}, tensor={}, pipeline={})".format(*sizes)


_UNSET = "data", None
