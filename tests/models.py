"""One small language model, made of Gluon's own layers or of sliced ones."""

import mxnet as mx
import numpy as np
from kit import MXNET_2, array, assert_near, parameters
from mxnet import gluon

from kvstore_hvd import nn
from kvstore_hvd.params.placement import placement_of
from kvstore_hvd.plans.row_shards import RowShard

WORDS, UNITS, HEADS, TIME = 11, 10, 5, 3


def same_class(result, x):
    return result.as_np_ndarray() if isinstance(x, mx.np.ndarray) else result


class PlainAttention(gluon.Block):
    """One head at a time, sharing no code with the sliced one."""

    def __init__(self, causal=True):
        super().__init__()
        self.causal = causal
        self.query, self.key, self.value, self.output = (
            gluon.nn.Dense(UNITS, flatten=False, in_units=UNITS) for _ in range(4)
        )

    def forward(self, x, memory=None, mask=None):
        memory = x if memory is None else memory
        projected = self.query(x), self.key(memory), self.value(memory)
        allowed = np.ones((len(x), x.shape[1], memory.shape[1])) if mask is None else mask.asnumpy()
        allowed = np.tril(allowed) if self.causal else allowed
        heads = []
        for q, k, v in zip(*(part.as_nd_ndarray().split(HEADS, axis=2) for part in projected)):
            scores = mx.nd.batch_dot(q, k, transpose_b=True) / np.sqrt(UNITS / HEADS)
            heads.append(mx.nd.batch_dot((scores + mx.nd.array(1e9 * allowed - 1e9)).softmax(), v))
        return self.output(same_class(mx.nd.concat(*heads, dim=2), x))


class Layer(gluon.Block):
    def __init__(self, kv):
        super().__init__()
        self.norm = gluon.nn.LayerNorm(in_channels=UNITS)
        self.attention = (
            nn.MultiHeadAttention(UNITS, HEADS, True, kvstore=kv) if kv else PlainAttention()
        )
        self.up = dense(nn.ColumnDense, kv, 7, "tanh", in_units=UNITS)
        self.down = dense(nn.RowDense, kv, UNITS, in_units=7)

    def forward(self, x):
        x = x + self.attention(self.norm(x))
        return x + self.down(self.up(x))


def dense(sliced, kv, *args, **options):
    if kv:
        return sliced(*args, flatten=False, kvstore=kv, **options)
    return gluon.nn.Dense(*args, flatten=False, **options)


def language_model(kv=None):
    """The first and the last block share their weight."""
    first = nn.SlicedEmbedding(WORDS, UNITS, kvstore=kv) if kv else gluon.nn.Embedding(WORDS, UNITS)
    layers = Layer(kv), Layer(kv)
    tie = {} if MXNET_2 else {"params": first.params}
    last = dense(nn.ColumnDense, kv, WORDS, use_bias=False, in_units=UNITS, **tie)
    if MXNET_2:
        last.share_parameters(first.collect_params())
    net = gluon.nn.Sequential()
    net.add(first, *layers, last)
    loss = nn.SlicedSoftmaxCrossEntropyLoss(kvstore=kv) if kv else gluon.loss.SoftmaxCELoss()
    return net, loss


def sentences(step, ranks, size=7):
    parts = [
        np.random.default_rng([step, rank]).integers(0, WORDS, (size, TIME + 1)) for rank in ranks
    ]
    words = np.concatenate(parts)
    return array(words[:, :-1], "int32"), array(words[:, 1:], "int32")


def own_part(parameter, whole):
    """Of an array for the unsliced parameter."""
    placement = placement_of(parameter)
    if not placement.is_split:
        return whole
    if isinstance(placement.box, RowShard):
        return whole[placement.box.rows(np.arange(parameter.shape[0]))]
    return whole[tuple(slice(start, start + n) for start, n in zip(*placement.box))]


def assert_parts_close(model, reference, read, tolerance=2e-5):
    wholes = parameters(reference)
    assert parameters(model)
    for name, parameter in parameters(model).items():
        if read == "data" or parameter.grad_req != "null":
            found, whole = (getattr(p, read)().asnumpy() for p in (parameter, wholes[name]))
            # A sharded table's `data()` stands for all of its rows.
            is_whole = read == "data" and isinstance(placement_of(parameter).box, RowShard)
            expected = whole if is_whole else own_part(parameter, whole)
            assert_near(found, expected, tolerance, name)
