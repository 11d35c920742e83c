import contextlib
import socket

import mxnet as mx
import numpy as np
import psutil
import pytest
from kit import assert_allclose, assert_array_equal

from kvstore_hvd import nn
from kvstore_hvd.comm import endpoint
from kvstore_hvd.comm.library import horovod

pytestmark = [pytest.mark.by_horovod, pytest.mark.under_gloo]

several = pytest.mark.ranks(2, 3)


@pytest.fixture(params=["small", "large"])
def any_size(request, monkeypatch):
    """Under MPI, small data takes another way than large data, for which all data passes here."""
    if request.param == "large":
        monkeypatch.setattr(endpoint, "SMALL_BYTES_ON_ONE_HOST", -1)


def rows(rank, count, dtype="float32"):
    return np.random.default_rng(rank).integers(1, 5, (count, 2)).astype(dtype)


def on_device(values):
    with mx.np_shape(True):
        return mx.nd.array(values, mx.cpu(1), values.dtype.name)


@pytest.mark.parametrize("op", ["sum", "mean", "min", "max", "prod"])
def test_allreduce(kv, any_size, op):
    own = on_device(rows(kv.rank, 3))
    result = kv.allreduce(own, op)
    expected = getattr(np, op)([rows(rank, 3) for rank in range(kv.num_workers)], axis=0)
    assert_allclose(result.asnumpy(), expected, 1e-6)
    assert_array_equal(own.asnumpy(), rows(kv.rank, 3))
    assert (type(result), result.context) == (mx.nd.NDArray, mx.cpu(1))


@several
@pytest.mark.parametrize("op", ["sum", "mean", "min", "max"])
@pytest.mark.parametrize("dtype", ["uint8", "uint32", "uint64", "int64", "longdouble"])
@pytest.mark.by_horovod(False)
def test_allreduce_keeps_the_largest_values_of_a_type(kv, any_size, op, dtype):
    top = 1 + np.finfo(dtype).eps if dtype == "longdouble" else np.iinfo(dtype).max
    parts = np.eye(kv.num_workers, dtype=dtype) * np.array(top, dtype)
    found, expected = kv.allreduce(parts[kv.rank], op), getattr(parts, op)(0)
    assert (found.dtype, found.tolist()) == (expected.dtype, expected.tolist())
    if op != "mean":
        assert kv.allreduce(parts[kv.rank, 0], op) == expected[0].item()


@several
def test_allreduce_adds_and_multiplies_narrow_numbers_without_overflow(kv, any_size):
    assert kv.allreduce(np.int8(100)) == 100 * kv.num_workers
    assert kv.allreduce(np.int8(12), "prod") == 12**kv.num_workers
    assert kv.allreduce(np.float16(60000), "mean") == 60000


@several
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_nan_is_kept_and_a_mean_does_not_overflow(kv, any_size, dtype):
    own = np.ones(kv.num_workers + 1, dtype)
    own[kv.rank] = np.nan
    for op in ("min", "max"):
        *nans, last = kv.allreduce(on_device(own), op).asnumpy()
        assert (np.isnan(nans).all(), last) == (True, 1)
        with mx.np_shape(True):
            assert np.isnan(kv.allreduce(on_device(np.array(own[0])), op).asnumpy()).all()
    large = on_device(np.full(2, 60_000, dtype))
    assert_array_equal(kv.allreduce(large, "mean").asnumpy(), [60_000] * 2)
    mean = kv.reducescatter(large, "mean")
    assert (mean.dtype, mean.size) == (large.dtype, kv.rank < 2)
    assert not mean.size or mean.asscalar() == 60_000


@pytest.mark.parametrize("call", ["allreduce", "allgather", "reducescatter", "alltoall"])
def test_an_array_that_needs_a_gradient_is_refused(kv, call):
    x, collective = mx.nd.ones((kv.num_workers, 2)), getattr(kv, call)
    x.attach_grad()
    with mx.autograd.record():
        y = 2 * x
        with pytest.raises(ValueError, match=rf"No gradient can flow back through kv\.{call}"):
            collective(y)
        detached = collective(y.detach())
    assert_array_equal(collective(y).asnumpy(), detached.asnumpy())


@pytest.mark.ranks(3, 4)
def test_a_small_sum_is_taken_in_the_order_of_the_ranks(kv):
    if not horovod().mpi_enabled():
        pytest.skip("Gloo has an order of its own")
    parts = np.random.default_rng(0).normal(size=(kv.num_workers, 500)).astype("float32")
    parts[:2, 0] = np.inf, -np.inf
    with np.errstate(all="raise"):
        found = kv.allreduce(mx.nd.array(parts[kv.rank])).asnumpy()
    assert np.isnan(found[0])
    assert found[1:].tobytes() == sum(parts[:, 1:]).tobytes()


@several
def test_a_layers_arrays_that_disagree_raise_on_all_ranks(kv):
    if not horovod().mpi_enabled():
        pytest.skip("under Gloo the error is Horovod's")
    if kv.num_workers == 2:
        with pytest.raises(ValueError, match=r"disagree.*expects [23] float32.*sent [23] float32"):
            nn.allreduce(mx.nd.ones(2 + kv.rank), kv)
    with pytest.raises(ValueError, match=r"disagree.*2 int32"):
        nn.allreduce(mx.nd.ones(2, dtype="float32" if kv.rank else "int32"), kv)
    assert nn.allreduce(mx.nd.ones(1), kv).asscalar() == kv.num_workers


def test_results_keep_the_numpy_class(kv, any_size, numpy_mode):
    matrix = mx.np.ones((kv.num_workers, 2), dtype="float16")
    for call in (kv.allreduce, kv.allgather, kv.reducescatter, kv.alltoall):
        result = call(matrix)
        assert (type(result), result.dtype) == (mx.np.ndarray, np.float16)
    assert kv.allreduce(mx.np.array(2.0)).item() == 2 * kv.num_workers
    assert kv.allreduce(mx.np.zeros((0, 2))).shape == (0, 2)


@pytest.mark.parametrize("counts", [(0, 1, 4), (3, 0, 0), (0, 0, 0), (2, 2, 2)])
def test_allgather_of_uneven_rows_is_exact(kv, any_size, numpy_mode, counts):
    parts = [rows(rank, counts[rank], "int64") + 2**40 for rank in range(kv.num_workers)]
    assert_array_equal(kv.allgather(on_device(parts[kv.rank])).asnumpy(), np.concatenate(parts))


@pytest.mark.parametrize("op", ["sum", "mean"])
@pytest.mark.parametrize("count", [0, 1, 2, 7, 60_000, 60_001])
@pytest.mark.by_horovod(False)
def test_reducescatter(kv, any_size, numpy_mode, count, op):
    whole = getattr(np, op)([rows(rank, count) for rank in range(kv.num_workers)], axis=0)
    expected = np.array_split(whole, kv.num_workers)[kv.rank]
    found = kv.reducescatter(on_device(rows(kv.rank, count)), op)
    assert found.shape == expected.shape
    assert_allclose(found.asnumpy(), expected, 1e-6)
    # Gloo's own would cut a connection's buffer to 4,608 bytes, and slow all that follows.
    for connection in psutil.Process().net_connections("tcp"):
        facts = connection.fd, connection.family, connection.type
        # The watchdog's connections are brief, and one may have closed since it was listed.
        with contextlib.suppress(OSError), socket.fromfd(*facts) as twin:
            assert twin.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF) > 8192


@pytest.mark.parametrize(
    "table", [[[1, 0, 3], [2, 2, 0], [0, 4, 1]], [[0, 2, 0], [0] * 3, [0] * 3]]
)
def test_alltoall_with_uneven_splits(kv, any_size, numpy_mode, table):
    splits = np.array(table)[: kv.num_workers, : kv.num_workers]
    held = [rows(rank, sum(own), "int32") + 10 * rank for rank, own in enumerate(splits)]
    expected = [np.split(part, np.cumsum(own))[kv.rank] for part, own in zip(held, splits)]
    found = kv.alltoall(on_device(held[kv.rank]), splits[kv.rank].tolist())
    assert_array_equal(found.asnumpy(), np.concatenate(expected))


def test_objects(kv, any_size):
    last = kv.num_workers - 1
    assert kv.broadcast_object({"from": last} if kv.rank == last else None, last) == {"from": last}
    assert kv.allgather_object("x" * kv.rank) == ["x" * rank for rank in range(kv.num_workers)]


@several
@pytest.mark.parametrize("wrong", [[1, 0, 0], [5, -1, 0], [4]])
def test_splits_that_do_not_add_up_raise_on_all_ranks(kv, wrong):
    splits = (wrong if kv.rank == 1 else [4, 0, 0])[: kv.num_workers]
    with pytest.raises(ValueError, match="rank 1 cannot send its 4 rows"):
        kv.alltoall(mx.nd.ones((4, 2)), splits)


@several
@pytest.mark.parametrize("call", ["allreduce", "allgather", "reducescatter", "alltoall"])
def test_shapes_or_dtypes_that_disagree_raise_on_all_ranks(kv, call):
    with pytest.raises(
        ValueError, match=rf"disagree in kv.{call}.*2,?\) on rank 0.*3,?\) on rank 1"
    ):
        getattr(kv, call)(mx.nd.ones((6, 2 + kv.rank)))
    with pytest.raises(ValueError, match="dtype is float32 on rank 0 and int32 on rank 1"):
        getattr(kv, call)(mx.nd.ones((6, 2), dtype="int32" if kv.rank else "float32"))


@several
def test_ranks_in_different_calls_are_told_so(kv):
    with pytest.raises(RuntimeError, match=r"rank 0 in kv.barrier\(\); rank.* in kv.allreduce"):
        kv.barrier() if kv.rank == 0 else kv.allreduce(mx.nd.ones(1))


@several
def test_arrays_beyond_32_bit_counts_are_refused(kv):
    untouched = mx.nd.empty((2**15, 2**14))  # 2 GiB that are never allocated
    for call in (kv.allgather, kv.reducescatter):
        with pytest.raises(ValueError, match="limit is 2,147,483,647"):
            call(untouched)
