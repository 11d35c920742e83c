"""The model that a program describes, of the plugin's layers or of MXNet's alone, and its data."""

import functools

import mxnet as mx
import numpy as np
from kit import MXNET_2, SparseEmbedding, parameter, sequence
from mxnet import gluon

from fuzz.blocks import EXTRAS, Parallel, Side
from kvstore_hvd import nn

FEATURES, OUTPUTS, WORDS, SIDE, TIME = 5, 2, 23, 4, 3
RECURRENT = {"rnn": gluon.rnn.RNN, "lstm": gluon.rnn.LSTM, "gru": gluon.rnn.GRU}
# One sample's, by the stem. The other stems take words.
SHAPES = {
    "dense": (FEATURES,),
    **dict.fromkeys(("conv", "convs"), (2, SIDE, SIDE)),
    **dict.fromkeys((*RECURRENT, "cell"), (TIME, FEATURES)),
}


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


class Unrolled(gluon.Block):
    """Runs a recurrent cell over a sequence."""

    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, x):
        return self.cell.unroll(TIME, x, merge_outputs=True)[0]


class Network(gluon.Block):
    """stem -> middle -> extras -> head, and a second head, the branch, that only some samples take.

    `kv` and `tensor` are the stores for the plugin's layers, and None in the one process.
    """

    def __init__(self, model, seed, kv=None, tensor=None):
        super().__init__()
        self.model, self.seeds = model, ([*seed, index] for index in range(100))
        width = model["width"]
        stem, features = self.make_stem(width, kv)
        middle = self.make_middle(width, kv, tensor)
        # With a Pipeline, the first stage and the last each get some.
        stem_noise, middle = self.make_noise(width), [*middle, *self.make_noise(width)]
        hybrid = all(isinstance(block, gluon.HybridBlock) for block in stem)
        hybrid &= self.model["stem"] != "row_sparse"
        self.stem = gluon.nn.HybridSequential() if hybrid else gluon.nn.Sequential()
        self.stem.add(*stem, self.dense(width, features), *stem_noise)
        self.middle = gluon.nn.HybridSequential() if middle else None
        if middle:
            self.middle.add(*middle)
        self.middle_extras = gluon.nn.Sequential()
        layer = functools.partial(self.dense, width, width)
        self.middle_extras.add(*(EXTRAS[kind](layer) for kind in model["extras"]))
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
        if kind == "convs":
            return self.make_convolutions(), 16 * (SIDE // 2) ** 2
        if kind in (*RECURRENT, "cell"):
            return self.make_recurrent(kind)
        if kind == "sharded_sparse":
            table = functools.partial(nn.ShardedEmbedding, kvstore=kv) if kv else SparseEmbedding
            return [table(WORDS, width, dtype, self.init())], 2 * width
        # MXNet's Trainer has no split step for a row_sparse weight, so the one process's is dense.
        if kind == "row_sparse" and kv:
            return [SparseTable(width, dtype, self.init())], 2 * width
        table = gluon.nn.Embedding(WORDS, width, dtype, self.init(), sparse_grad="sparse" in kind)
        return [table], 2 * width

    def make_convolutions(self):
        """With enough channels for oneDNN's own layouts. The second is depthwise."""
        layers = []
        for inputs, groups in ((2, 1), (16, 16), (16, 1)):
            options = {"groups": groups, "in_channels": self.size(inputs), **self.inits()}
            layers.append(gluon.nn.Conv2D(16, 3, padding=1, **options))
            if "batch_norm" in self.model["noise"]:
                layers.append(self.batch_norm(16))
            layers.append(gluon.nn.Activation("tanh"))
        return [*layers, gluon.nn.AvgPool2D(2)]

    def make_recurrent(self, kind):
        parts = (f"{a}_{b}_initializer" for a in ("i2h", "h2h") for b in ("weight", "bias"))
        options = {part: self.init() for part in parts}
        if kind == "cell":  # MXNet 2.0's cells cannot find their shapes
            size = FEATURES if MXNET_2 else self.size(FEATURES)
            return [Unrolled(gluon.rnn.LSTMCell(4, input_size=size, **options))], TIME * 4
        if MXNET_2:  # its layers have one parameter for all
            options = {}
        dropout = 0.3 * ("dropout" in self.model["noise"])
        options.update(layout="NTC", input_size=self.size(FEATURES), dropout=dropout)
        if kind == "rnn":
            options["activation"] = "tanh"
        directions = 2 if kind == "gru" else 1
        layer = RECURRENT[kind](4, 2, bidirectional=directions == 2, **options)
        if MXNET_2:
            layer.rnn_param.init = self.init()
        return [layer], TIME * 4 * directions

    def batch_norm(self, channels):
        norm = gluon.nn.BatchNorm(in_channels=self.size(channels), epsilon=0.1)
        norm.cast(self.model["dtype"])
        return norm

    def make_noise(self, width):
        """The layers whose result depends on how the samples are divided among ranks."""
        kinds = self.model["noise"]
        return [gluon.nn.Dropout(0.3) if k == "dropout" else self.batch_norm(width) for k in kinds]

    def make_middle(self, width, kv, tensor):
        kind = self.model["middle"]
        if kind == "parallel":
            return [Parallel(lambda: self.dense(width, width)) for _ in range(2)]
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

    def features(self, x, branching=None):
        """Also returns the extra terms of the loss."""
        x, side = self.stem(x), Side(branching)
        if self.middle is not None:
            x = self.middle(x)
        for block in self.middle_extras:
            x = block.use(x, side)
        return x, side.penalties

    def forward(self, x):
        return self.head(self.features(x)[0])

    def loss(self, x, y, branching):
        features, penalties = self.features(x, branching)
        return sum(penalties, self.head_loss(features, y, branching))

    def losses_apart(self, x, y, branching):
        """Two that share no parameter, as a GAN has."""
        features, penalties = self.features(x, branching)
        first = sum(penalties, squared_error(features, 0.2))
        return first, self.head_loss(features.detach(), y, branching)

    def head_loss(self, features, y, branching):
        loss = squared_error(self.head(features), y)
        if branching is None:
            return loss
        return loss + branching * squared_error(self.branch(features), y)


def own_rows(kv):
    """Those of a sharded table that this rank holds."""
    probe = nn.ShardedEmbedding(WORDS, 1, kvstore=kv)
    probe.initialize(mx.init.Constant(np.arange(WORDS)[:, None].tolist()))
    return probe.weight.list_data()[0].asnumpy().ravel().astype(int)


def squared_error(found, wanted):
    error = found - wanted
    return (error * error).sum(axis=1)


def samples(model, seed, count):
    random = np.random.default_rng(seed)
    shape = SHAPES.get(model["stem"])
    x = random.normal(size=(count, *shape)) if shape else random.integers(0, WORDS, (count, 2))
    return x, random.normal(0, 0.5, (count, OUTPUTS))
