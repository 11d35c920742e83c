"""What a rank holds under sharding, slicing and pipelining, and the steps of models whose layers
communicate."""

import resource

import mxnet as mx
from mxnet import gluon
from workloads import TransformerLayer

UNITS, LAYERS, MICROBATCH = 1024, 8, 1024


def peak_bytes():
    mx.nd.waitall()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def optimizer_memory(run):
    for _ in range(3):
        run.step()
    update = run.trainer._horovod_replica.update
    own = [*update.state.whole.values(), *(shard.state for shard in update.state.slices.values())]
    held, shared = (
        sum(4 * array.size for state in states for array in state)
        for states in (own, update.state.shared.values())
    )
    return {"held": held + shared / run.trainer._kvstore.num_workers, "peak": peak_bytes()}


def parameter_memory(kv, axis):
    from kvstore_hvd import Mesh, Pipeline, nn

    mesh = Mesh(**{axis: kv.num_workers})
    blocks = [gluon.nn.Sequential() for _ in range(LAYERS)]
    for block in blocks:
        block.add(
            gluon.nn.LayerNorm(in_channels=UNITS),
            nn.ColumnDense(4 * UNITS, "relu", in_units=UNITS, kvstore=mesh.tensor),
            nn.RowDense(UNITS, in_units=4 * UNITS, kvstore=mesh.tensor),
        )
    model = Pipeline(blocks, gluon.loss.L2Loss(), kvstore=mesh.pipeline, microbatches=1)
    model.initialize()
    model.forward_backward(*[mx.nd.ones((2, UNITS))] * 2)
    held = sum(4 * p.data().size for p in model.collect_params().values())
    return {"held": held, "peak": peak_bytes()}


def pipeline_step(kv, microbatches, schedule):
    """With no schedule, each rank runs the plain model on its share of the batch."""
    from kvstore_hvd import Pipeline

    net, loss = gluon.nn.HybridSequential(), gluon.loss.L2Loss()
    net.add(*(gluon.nn.Dense(UNITS, "relu", in_units=UNITS) for _ in range(LAYERS)))
    samples = microbatches * MICROBATCH // (1 if schedule else kv.num_workers)
    mx.random.seed(0)  # all stages need the same batch
    x, y = mx.nd.random.normal(shape=(2, samples, UNITS))
    if schedule:
        net = Pipeline(net, loss, kvstore=kv, microbatches=microbatches, schedule=schedule)
    net.initialize(mx.init.Xavier())
    net.hybridize()
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 1e-4}, kvstore=None)

    def step():
        if schedule:
            net.forward_backward(x, y)
        else:
            with mx.autograd.record():
                losses = loss(net(x), y)
            losses.backward()
        trainer.step(len(x))

    return step


def activation_memory(kv, schedule, microbatches):
    """How far a step raises the peak beyond the weights and the batch."""
    step = pipeline_step(kv, microbatches, schedule)
    before = peak_bytes()
    step()
    return {"peak": peak_bytes() - before}


def batch_norm_step(kv, kind, images, pixels):
    """With either kind, the model is one hybridized graph."""
    from kvstore_hvd import nn

    def synchronize(block):
        for name, child in block._children.items():
            if isinstance(child, gluon.nn.BatchNorm):
                block._children[name] = nn.SyncBatchNorm(kvstore=kv)

    net = gluon.model_zoo.vision.resnet18_v1()
    if kind != "plain":
        net.apply(synchronize)
    x = mx.nd.random.normal(shape=(images, 3, pixels, pixels))
    return training_step(kv, net, x, mx.nd.arange(images), gluon.loss.SoftmaxCELoss())


class SlicedLayer(gluon.HybridBlock):
    """TransformerLayer, with its heads and its hidden units divided among the ranks."""

    def __init__(self, units, heads, kv):
        from kvstore_hvd import nn

        super().__init__()
        self.attend, self.feed = gluon.nn.HybridSequential(), gluon.nn.HybridSequential()
        self.attend.add(gluon.nn.LayerNorm(), nn.MultiHeadAttention(units, heads, kvstore=kv))
        self.feed.add(
            gluon.nn.LayerNorm(),
            nn.ColumnDense(4 * units, "relu", flatten=False, kvstore=kv),
            nn.RowDense(units, flatten=False, kvstore=kv),
        )

    def hybrid_forward(self, F, x):
        x = x + self.attend(x)
        return x + self.feed(x)


def slicing_step(kv, _kind, sequences, length):
    """One process runs Gluon's own layers, as one hybridized graph."""
    from kvstore_hvd import Mesh

    mesh, net = Mesh(tensor=kv.num_workers), gluon.nn.HybridSequential()
    for _ in range(4):
        alone = kv.num_workers == 1
        net.add(TransformerLayer(UNITS, 16) if alone else SlicedLayer(UNITS, 16, mesh.tensor))
    mx.random.seed(0)
    x, y = mx.nd.random.normal(shape=(2, sequences, length, UNITS))
    return training_step(mesh.data, net, x, y, gluon.loss.L2Loss())


def training_step(kv, net, x, y, loss):
    net.initialize(mx.init.Xavier())
    net.hybridize()
    trainer = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 1e-5}, kv)

    def step():
        with mx.autograd.record():
            losses = loss(net(x), y)
        losses.backward()
        trainer.step(len(x) * kv.num_workers)

    return step
