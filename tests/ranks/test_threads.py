"""Stores and threads, and a rank's child processes."""

import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import mxnet as mx
import numpy as np
import pytest
from kit import Side, array, assert_close, assert_identical, assert_near, mlp

import kvstore_hvd
from kvstore_hvd.training import preemption

pytestmark = [pytest.mark.ranks(2, 3), pytest.mark.under_gloo, pytest.mark.once]


def side_by_side(rank, work, count=2):
    """Each rank's threads begin in another order."""
    context, numpy_mode = mx.current_context(), mx.util.is_np_array()

    def run(number):
        time.sleep(0.1 * ((number + rank) % count))
        with mx.Context(context), mx.np_shape(numpy_mode), mx.util.np_array(numpy_mode):
            return work(number)

    # Python would name the threads by the pools that this rank has made, in earlier tests too.
    with ThreadPoolExecutor(count, "worker") as pool:
        return list(pool.map(run, range(count)))


@pytest.mark.parametrize("made", ["and used before", "before", "on the threads"])
def test_collectives_of_stores_on_different_threads_never_mix(kv, made):
    stores, size = [kvstore_hvd.create() for _ in range(2)], kv.num_workers
    if made == "and used before":
        for store in stores:
            store.barrier()

    def work(number):
        store = kvstore_hvd.create() if made == "on the threads" else stores[number]
        found = []
        for value in range(100 * number, 100 * number + 5):
            found.append(store.allreduce(value) == value * size)
            found.append(store.allgather_object(value) == [value] * size)
            found.append((store.allreduce(np.full(3, value)) == value * size).all())
        large = store.allreduce(mx.nd.full(1 << 21, number + 1)).asnumpy()  # by Horovod
        return all(found) and (large == (number + 1) * size).all()

    assert side_by_side(kv.rank, work) == [True, True]


def test_the_main_thread_beside_another(kv):
    other = kvstore_hvd.create()
    with ThreadPoolExecutor(1) as pool:
        late = pool.submit(lambda: time.sleep(0.1 * kv.rank) or other.allreduce(100))
        time.sleep(0.1 * (kv.rank == 0))
        assert (kv.allreduce(1), late.result()) == (kv.num_workers, 100 * kv.num_workers)


@pytest.mark.parametrize("begun", [False, True], ids=["on the threads", "on the main thread"])
def test_trainers_of_different_stores_on_different_threads(kv, begun):
    sides = [Side(kvstore_hvd.create()) for _ in range(2)]
    nets = [side.start(mlp(), seed) for seed, side in enumerate(sides)]
    trainers = {}

    def train(number, steps):
        if number not in trainers:
            trainers[number] = sides[number].trainer(nets[number])
        return sides[number].train(nets[number], trainers[number], steps)

    for number in range(2 * begun):
        train(number, range(2))
    found = side_by_side(kv.rank, lambda number: train(number, range(2 * begun, 12)))
    for seed, result in enumerate(found):
        assert_identical(kv, result)
        alone = Side(kv, alone=True)
        net = alone.start(mlp(), seed)
        assert_close(result, alone.train(net, alone.trainer(net), 12), 1e-4)


def test_one_store_may_pass_from_thread_to_thread(kv):
    found = [kv.allreduce(1)]
    for _ in range(2):
        thread = threading.Thread(target=lambda: found.append(kv.allreduce(1)))
        thread.name += str(kv.rank)
        thread.start()
        thread.join()
    assert [*found, kv.allreduce(1)] == [kv.num_workers] * 4


def test_two_threads_whose_calls_cross_on_one_store_are_refused(kv):
    with pytest.raises(RuntimeError, match="Give each thread a store of its own"):
        side_by_side(kv.rank, kv.allreduce)
    assert kv.allreduce(1) == kv.num_workers


def test_one_threads_calls_on_different_stores_hear_each_other(kv):
    other = kvstore_hvd.create()
    with pytest.raises(RuntimeError, match="in different calls"):
        other.barrier() if kv.rank else kv.allreduce(1)
    with pytest.raises(RuntimeError, match=r"kv.allreduce\(\) on different stores"):
        (other if kv.rank else kv).allreduce(1)


def test_a_request_is_served_in_a_call_of_another_store(kv):
    table = kvstore_hvd.nn.ShardedEmbedding(8, 2, kvstore=kvstore_hvd.create())
    table.initialize(mx.init.One())
    if kv.rank == 0:
        assert_near(table(array(range(8))).asnumpy(), np.ones((8, 2)))
    kv.barrier()


@pytest.fixture
def handlers():
    before = {number: signal.getsignal(number) for number in preemption.SIGNALS}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


def signal_from_outside(pids):
    os.system(f"kill -s TERM {' '.join(map(str, pids))}")


@pytest.mark.under_gloo(False)
def test_a_pool_outlives_a_schedulers_signal_and_ends_when_it_is_told(kv, handlers):
    with multiprocessing.Pool(1) as early:
        assert not kvstore_hvd.preempted(kv)
        with multiprocessing.Pool(1) as late:
            pids = [pool.apply(os.getpid) for pool in (early, late)]
            signal_from_outside(pids)
            assert [pool.apply_async(os.getpid).get(30) for pool in (early, late)] == pids
    child = multiprocessing.Process(target=time.sleep, args=[30])
    child.start()
    child.terminate()
    child.join()
    assert child.exitcode == -signal.SIGTERM


def files_of(pid):
    folder = f"/proc/{pid}/fd"
    return " ".join(os.path.realpath(f"{folder}/{name}") for name in os.listdir(folder))


@pytest.mark.under_gloo(False)
def test_a_child_keeps_none_of_our_files_open(kv, folder, monkeypatch):
    side, writing, forked = Side(kv), threading.Event(), threading.Event()
    net = side.start(mlp())
    side.train(net, trainer := side.trainer(net), 1)

    def slow_fsync(descriptor, fsync=os.fsync):
        if threading.current_thread() is not threading.main_thread():
            writing.set()
            forked.wait(30)
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", slow_fsync)
    save = kvstore_hvd.checkpoint.save(folder / "run", net, trainer, background=True)
    writing.wait(30)
    with multiprocessing.Pool(1) as pool:
        own, childs = files_of(os.getpid()), files_of(pool.apply(os.getpid))
    forked.set()
    save.wait()
    assert str(folder) in own
    assert str(folder) not in childs
    assert "memfd:kvstore_hvd" not in childs
