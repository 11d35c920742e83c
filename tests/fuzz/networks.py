"""The model that a program describes, of the plugin's layers or of MXNet's alone, and its data."""

import functools

import mxnet as mx
import numpy as np
from kit import MXNET_2, SparseEmbedding, parameter, sequence
from mxnet import gluon

from kvstore_hvd import nn

FEATURES, OUTPUTS, WORDS, SIDE = 5, 2, 23, 4


class Seeded(mx.init.Initializer):
    """Values that depend on the rank and on `seed`, and not on the order of initialization."""

    def __init__(self, seed):
        super().__init__()
        self.seed = seed

    def _init_weight(self, name, array):
        spread = 0.8 / np.sqrt(np.prod(array.shape[1:])) if array.ndim > 1 else 0.3
        values = np.random.default_rng(self.seed).normal(0, spread, array.shape)
        values = values.astype("float32").astype(array.dtype)
        # A sparse array would take NumPy's values for float32.
        array[:] = (
            values if array.stype == "default" else mx.nd.array(values, array.context, array.dtype)
        )


class SparseTable(gluon.Block):
    """An embedding whose weight is row_sparse too."""

    def __init__(self, width, dtype, init):
        super().__init__()
        sparse = {"stype": "row_sparse", "grad_stype": "row_sparse"}
        parameter(self, "weight", shape=(WORDS, width), dtype=dtype, init=init, **sparse)

    def forward(self, words):
        table = self.weight.row_sparse_data(words)
        return mx.nd.Embedding(words, table, *table.shape, dtype=table.dtype, sparse_grad=True)


class Network(gluon.Block):
    """stem -> middle -> head, and a second head, the branch, that only some samples take.

    `kv` and `tensor` are the stores for the plugin's layers, and None in the one process.
    """

    def __init__(self, model, seed, kv=None, tensor=None):
        super().__init__()
        self.model, self.seeds = model, ([*seed, index] for index in range(100))
        width = model["width"]
        stem, features = self.make_stem(width, kv)
        middle = self.make_middle(width, kv, tensor)
        hybrid = all(isinstance(block, gluon.HybridBlock) for block in stem)
        hybrid &= self.model["stem"] != "row_sparse"
        self.stem = gluon.nn.HybridSequential() if hybrid else gluon.nn.Sequential()
        self.stem.add(*stem, self.dense(width, features))
        self.middle = gluon.nn.HybridSequential() if middle else None
        if middle:
            self.middle.add(*middle)
        self.head = self.dense(OUTPUTS, width, None)
        self.branch = self.dense(OUTPUTS, width, known=True) if model["branch"] else None

    def init(self):
        return Seeded(next(self.seeds))

    def inits(self):
        return {"weight_initializer": self.init(), "bias_initializer": self.init()}

    def size(self, inputs):
        return 0 if self.model["deferred"] else inputs

    def dense(self, units, inputs, activation="tanh", known=False, kind=gluon.nn.Dense, **options):
        options.update(self.inits(), in_units=inputs if known else self.size(inputs))
        return kind(units, activation, dtype=self.model["dtype"], **options)

    def make_stem(self, width, kv):
        kind, dtype = self.model["stem"], self.model["dtype"]
        if kind == "dense":
            return [], FEATURES
        if kind == "conv":
            conv = gluon.nn.Conv2D(
                8, 3, in_channels=self.size(2), activation="tanh", **self.inits()
            )
            conv.cast(dtype)
            return [conv], 8 * (SIDE - 2) ** 2
        if kind == "sharded_sparse":
            table = functools.partial(nn.ShardedEmbedding, kvstore=kv) if kv else SparseEmbedding
            return [table(WORDS, width, dtype, self.init())], 2 * width
        # MXNet's Trainer has no split step for a row_sparse weight, so the one process's is dense.
        if kind == "row_sparse" and kv:
            return [SparseTable(width, dtype, self.init())], 2 * width
        table = gluon.nn.Embedding(WORDS, width, dtype, self.init(), sparse_grad="sparse" in kind)
        return [table], 2 * width

    def make_middle(self, width, kv, tensor):
        kind = self.model["middle"]
        if kind == "batch_norm":
            options = {"in_channels": self.size(width), "epsilon": 0.1}
            norm = nn.SyncBatchNorm(kvstore=kv, **options) if kv else gluon.nn.BatchNorm(**options)
            norm.cast(self.model["dtype"])
            return [norm]
        if kind == "sliced":
            column, row = (
                {"kind": one, "kvstore": tensor} if tensor else {}
                for one in (nn.ColumnDense, nn.RowDense)
            )
            pair = sequence(self.dense(7, width, **column), self.dense(width, 7, **row))
            return [pair, *(self.dense(width, width) for _ in range(3))]  # enough for six stages
        if kind is None:
            return []
        first = self.dense(width, width)
        if kind == "tied" and MXNET_2:
            return [first, self.dense(width, width).share_parameters(first.collect_params())]
        if kind == "tied":
            same = {"dtype": self.model["dtype"], "bias_initializer": None, "params": first.params}
            return [first, gluon.nn.Dense(width, "tanh", **same)]
        return [first] * (2 if kind == "shared" else 1)

    def features(self, x):
        return self.stem(x) if self.middle is None else self.middle(self.stem(x))

    def forward(self, x):
        return self.head(self.features(x))

    def loss(self, x, y, branching):
        return self.head_loss(self.features(x), y, branching)

    def losses_apart(self, x, y, branching):
        """Two that share no parameter, as a GAN has."""
        features = self.features(x)
        return squared_error(features, 0.2), self.head_loss(features.detach(), y, branching)

    def head_loss(self, features, y, branching):
        loss = squared_error(self.head(features), y)
        if branching is None:
            return loss
        return loss + branching * squared_error(self.branch(features), y)


def own_rows(kv):
    """Those of a sharded table that this rank holds."""
    probe = nn.ShardedEmbedding(WORDS, 1, kvstore=kv)
    probe.initialize(mx.init.Constant(np.arange(WORDS)[:, None].tolist()))
    return probe.weight.data().asnumpy().ravel().astype(int)


def squared_error(found, wanted):
    error = found - wanted
    return (error * error).sum(axis=1)


def samples(model, seed, count):
    random = np.random.default_rng(seed)
    shape = {"dense": (FEATURES,), "conv": (2, SIDE, SIDE)}.get(model["stem"])
    x = random.normal(size=(count, *shape)) if shape else random.integers(0, WORDS, (count, 2))
    return x, random.normal(0, 0.5, (count, OUTPUTS))
