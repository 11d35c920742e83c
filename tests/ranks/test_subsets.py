import socket

import mxnet as mx
import pytest
from kit import both_modes, compare, mlp

import kvstore_hvd
from kvstore_hvd import job
from kvstore_hvd.comm.library import horovod, mpi

pytestmark = [pytest.mark.by_horovod, pytest.mark.under_gloo, pytest.mark.splits]


@pytest.mark.ranks(3)
@both_modes
def test_subsets_train_at_their_own_pace_from_their_own_root(kv, sharded):
    subset = kv.split("pair" if kv.rank else "single")
    assert (subset.rank, subset.num_workers) == [(0, 1), (0, 2), (1, 2)][kv.rank]

    def scenario(side):
        net = side.start(mlp(deferred=True), seed=subset.num_workers)
        return side.train(net, side.trainer(net), 3 * subset.num_workers)

    compare(subset, scenario, sharded=sharded)
    assert subset.broadcast_object(kv.rank) == min(kv.rank, 1)
    mean = subset.allreduce(mx.nd.array([kv.rank]), "mean")
    assert mean.asscalar() == (1.5 if kv.rank else 0)


def test_an_averaging_subset_and_a_rank_in_none():
    kv = kvstore_hvd.create(average=True)
    subset = kv.split(None if kv.rank == 1 else 0)
    if kv.rank == 1:
        assert subset is None
    else:
        value = mx.nd.array([kv.rank])
        subset.pushpull(0, value)
        assert value.asscalar() == (1 if kv.num_workers == 3 else 0)


def test_a_store_over_an_mpi4py_communicator(kv):
    if not horovod().mpi_enabled():
        pytest.skip("Gloo has no communicators")
    subset = kvstore_hvd.create(comm=mpi().COMM_WORLD.Split(kv.rank % 2))
    assert subset.allgather_object(kv.rank) == list(range(kv.rank % 2, kv.num_workers, 2))


def test_a_grid_that_does_not_fit_is_refused_with_the_numbers(kv):
    with pytest.raises(ValueError, match=f"needs 20 ranks, but there are {kv.num_workers}"):
        kvstore_hvd.Mesh(data=2, tensor=5, pipeline=2)
    with pytest.raises(ValueError, match="tensor must be a whole number"):
        kvstore_hvd.Mesh(tensor=0)


@pytest.mark.ranks(8)
def test_the_grid(kv):
    mesh = kvstore_hvd.Mesh(tensor=2, pipeline=2)
    for store, stride in ((mesh.tensor, 1), (mesh.data, 2), (mesh.pipeline, 4)):
        assert store.allgather_object(kv.rank) == [kv.rank & ~stride, kv.rank | stride]


@pytest.mark.ranks(1, 2, 3, 4)
def test_a_group_by_host_and_its_leaders(kv):
    group, hosts = kv._group, kv.allgather_object(socket.gethostname())
    assert list(group.hosts) == hosts
    neighbours = [rank for rank, host in enumerate(hosts) if host == hosts[kv.rank]]
    leaders = job.current().groups.leaders(group)
    assert (leaders is not None) == (kv.rank == neighbours[0])
    if leaders:
        count = mx.nd.array([len(neighbours)])
        leaders.allreduce(count, "ranks of all hosts")
        assert count.asscalar() == kv.num_workers
