"""MXNet works as it did on NumPy 1.23, whichever is installed, and the script's NumPy stays its
own.

Most of these cannot fail on 1.23, so ci/test_pip_install.py runs them on the newest too.
"""

import importlib
import json

import mxnet as mx
import numpy as np
import pytest
from harness.launch import launch
from kit import MXNET_2, array, only_mxnet_1
from mxnet.gluon import nn

metric = importlib.import_module("mxnet.gluon.metric" if MXNET_2 else "mxnet.metric")
THREE = np.int64(3)


def test_without_the_plugin_mxnet_imports_quietly_and_changes_nothing_of_numpys():
    code = """
import sys, warnings, numpy as np
def names():
    return {name: id(value) for name, value in vars(np).items() if type(value) is not type(np)}
before = names(), np.get_printoptions(), repr((np.int64(3),))
warnings.filterwarnings("error", module="mxnet|horovod")
import mxnet.gluon.contrib.estimator, horovod.runner.launch
assert before == (names(), np.get_printoptions(), repr((np.int64(3),)))
assert sys.modules["numpy"] is np
assert not {"kvstore_hvd", "distutils", "setuptools"} & sys.modules.keys()
"""
    launch(1, "-c", code, controller=None, env={"KVSTORE_HVD_AUTOLOAD": "0"}).check()


def test_an_operator_takes_numpys_scalars_in_a_tuple_or_a_list():
    assert mx.nd.zeros((THREE, 2)).shape == (3, 2)
    assert mx.nd.tile(mx.nd.ones(1), reps=[THREE]).shape == (3,)
    assert mx.nd.arange(5)[THREE:][::-1].asnumpy().tolist() == [4, 3]
    sizes = (np.float32(0.5),)
    boxes = mx.nd.contrib.MultiBoxPrior(mx.nd.ones((1, 1, 1, 1)), sizes=sizes, clip=np.True_)
    assert boxes.asnumpy().tolist() == [[[0.25, 0.25, 0.75, 0.75]]]


def test_a_symbol_holds_them_as_plain_numbers_and_text_as_it_is():
    data = mx.sym.var("data", shape=(THREE, 2), __note__="np.int64(3)")
    graph = mx.sym.reshape(data, shape=(THREE * 2,))
    variable, reshape = (node["attrs"] for node in json.loads(graph.tojson())["nodes"])
    assert (variable["__shape__"], variable["__note__"]) == ("(3, 2)", "np.int64(3)")
    assert reshape["shape"] == "(6,)"
    assert graph.infer_shape()[1] == [(6,)]
    bind = graph._simple_bind if MXNET_2 else graph.simple_bind
    assert bind(mx.cpu(), grad_req="null").forward()[0].shape == (6,)


@pytest.mark.parametrize("hybridized", [False, True])
def test_a_layer_takes_them(hybridized):
    layer = nn.Conv2D(THREE, (THREE, THREE), strides=(THREE, 1))
    layer.initialize()
    layer.hybridize(hybridized)
    assert layer(array(np.ones((1, 1, 6, 6)))).shape == (1, 3, 2, 4)


def test_an_iterator_takes_them(tmp_path):
    np.savetxt(tmp_path / "data.csv", np.ones((2, 3)), delimiter=",")
    rows = mx.io.CSVIter(data_csv=str(tmp_path / "data.csv"), data_shape=(THREE,), batch_size=2)
    assert rows.next().data[0].shape == (2, 3)


def test_a_metric_adds_narrow_numbers_in_64_bits():
    custom = metric.CustomMetric(lambda *_: (np.float16(1025), np.uint8(200)))
    for _ in range(99):
        custom.update([array([0])], [array([0])])
    assert (custom.sum_metric, custom.num_inst) == (99 * 1025, 99 * 200)


@only_mxnet_1
def test_the_mean_of_many_losses_in_float16():
    loss = metric.Loss()
    for _ in range(99):
        loss.update(None, mx.nd.full(1, 1025, dtype="float16"))
    assert loss.get()[1] == loss.get_global()[1] == 1025


@pytest.mark.filterwarnings("ignore:.*ragged")
def test_numpy_takes_an_ndarray_and_never_loses_its_gradient():
    with mx.util.np_array(False), mx.util.np_shape(False):
        x = mx.nd.array([1, 2])
        assert np.array_equal(x, x.copy()) and not np.array_equal(x, -x)
        with mx.autograd.record():
            assert np.array_equal(x, x.copy())
        assert np.all(x > 0) and not np.all(x > 1)
        assert np.sum([x[0], x[1]]) == 3
        if np.lib.NumpyVersion(np.__version__) >= "1.24.0":
            with mx.autograd.record(), pytest.raises(TypeError, match="lose its gradient"):
                np.sum([x[0], x[1]])
    with mx.util.np_shape(), mx.autograd.record():
        assert np.array(mx.np.ones(2), "float32").tolist() == [1, 1]


def test_a_record_with_several_labels():
    packed = mx.recordio.pack((0, [1, 2], 7, 0), b"data")
    header, data = mx.recordio.unpack(packed)
    assert (header.label.tolist(), data) == ([1, 2], b"data")


@pytest.mark.filterwarnings("error:.*numpy.core")
def test_functions_that_use_what_numpy_has_dropped():
    assert mx.nd.moveaxis(mx.nd.ones((1, 2, 3)), 0, -1).shape == (2, 3, 1)
    with mx.util.np_shape(), mx.util.np_array():
        x = mx.np.array([3, 1, 2])
        assert mx.np.pad(x.reshape(1, 3), ((0, 0), (1, 0)), "constant").tolist() == [[0, 3, 1, 2]]
        assert x[x > 1].tolist() == [3, 2]
        assert mx.np.msort(x).tolist() == [1, 2, 3]
        assert mx.np.in1d(x.reshape(3, 1), mx.np.array([1])).tolist() == [False, True, False]
        assert mx.np.trapz(x) == 3.5
        assert mx.np.array_equal(x, x) is True
        assert not mx.np.alltrue(x > 1)
        assert isinstance(np.sum(x), mx.np.ndarray)
    assert (mx.np.NINF, str(mx.np.NZERO)) == (-np.inf, "-0.0")
