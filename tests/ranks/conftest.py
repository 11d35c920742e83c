"""Makes each case of this folder one test for each job that it runs in, and sends it there.

Under a launcher, pytest is itself a rank, and runs the cases in its own process.
"""

import os
import shutil
import tempfile
from pathlib import Path

import mxnet as mx
import pytest
from harness import contexts
from harness.remote import Remote
from harness.table import JOBS, Row

import kvstore_hvd

LAUNCHED = int(os.environ.get("HOROVOD_SIZE") or os.environ.get("OMPI_COMM_WORLD_SIZE") or 0)


def pytest_configure(config):
    if LAUNCHED:
        os.environ.setdefault("KVSTORE_HVD_TIMEOUT", "90")
        mx.kv.create("horovod")
        contexts.install()
    else:
        config.pluginmanager.register(Remote())


@pytest.hookimpl(tryfirst=True)  # a case has the same id here and in the ranks
def pytest_generate_tests(metafunc):
    if not LAUNCHED:
        rows = JOBS
    elif name := metafunc.config.getoption("job", None):
        rows = [row for row in JOBS if row.name == name]
    else:
        rows = [Row("by hand", LAUNCHED)]
    cases = [pytest.param(row, id=row.name, marks=[pytest.mark.once] * row.once) for row in rows]
    metafunc.parametrize("job", cases, indirect=True)


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(collector):
    made = yield
    if not isinstance(made, list):
        return made
    cases = [item for item in made if Row.of(item).takes(item)]
    for item in cases:
        if Row.of(item).long and not Row.of(item).is_first_for(item):
            item.add_marker(pytest.mark.long)
    if collector.config.pluginmanager.hasplugin("xdist"):
        # One worker takes a whole group, or each would start every job.
        for item in cases:
            item.add_marker(pytest.mark.xdist_group(group_of(item)))
    return cases


def group_of(item):
    """The first job has the most cases by far, so two workers share it."""
    row = Row.of(item)
    return (
        f"{row.name}, split" if row == JOBS[0] and item.get_closest_marker("splits") else row.name
    )


def pytest_collection_modifyitems(items):
    def place(item):
        # Splitting restarts Horovod with process sets. Most tests should see it without them.
        splits = item.get_closest_marker("splits") is not None
        return 0 if LAUNCHED else JOBS.index(Row.of(item)), splits

    cases = sorted(filter(Row.of, items), key=place)
    items[:] = [*cases, *(item for item in items if not Row.of(item))]


@pytest.fixture(autouse=True)
def job(request):
    """The row of the job that this rank is in."""
    return request.param


@pytest.fixture(autouse=True)
def own_names():
    """MXNet 1.9 orders parameters by their generated names, which earlier cases must not change."""
    with mx.name.NameManager():
        yield


@pytest.fixture(autouse=True)
def own_context(request):
    stays = request.node.get_closest_marker("first_cpu")
    with mx.cpu() if stays else contexts.own_context(mx.kv.create("horovod")) as context:
        yield context


@pytest.fixture
def kv():
    return mx.kv.create("horovod")


@pytest.fixture
def small_buckets():
    """Even a tiny model then fills several buckets, and tensors straddle the ranks' shards."""
    return kvstore_hvd.create(bucket_bytes=256)


@pytest.fixture
def folder():
    """The same folder on all ranks."""
    world = mx.kv.create("horovod")
    path = world.broadcast_object(tempfile.mkdtemp(" a b") if world.rank == 0 else None)
    yield Path(path)
    world.barrier()
    if world.rank == 0:
        shutil.rmtree(path)


@pytest.fixture
def legacy_mode():
    with mx.util.np_array(False), mx.np_shape(False):
        yield


@pytest.fixture
def numpy_mode():
    with mx.np_shape(True), mx.util.np_array(True):
        yield
