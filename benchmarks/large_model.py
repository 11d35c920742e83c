"""Models that are replicated or under shard_parameters. "dense ROWS" has 24 equal blocks with 100M
weights in all."""

import importlib.util
import resource
import sys
from pathlib import Path

import mxnet as mx
import psutil
from model_parallel import peak_bytes, training_step
from mxnet import gluon

UNITS, BLOCKS = 2048, 24


def build(model):
    """The net, a rank's batch and the loss."""
    kind, *numbers = model.split()
    if kind == "dense":
        net = gluon.nn.HybridSequential()
        net.add(*(gluon.nn.Dense(UNITS, "tanh", in_units=UNITS) for _ in range(BLOCKS)))
        return net, *mx.nd.random.normal(shape=(2, int(numbers[0]), UNITS)), gluon.loss.L2Loss()
    if kind == "resnet50":
        images, pixels = map(int, numbers)
        net, classes = gluon.model_zoo.vision.resnet50_v1(), 1000
        x, samples = mx.nd.random.normal(shape=(images, 3, pixels, pixels)), (images,)
    else:
        example, classes, samples = _gpt2_example(), 50257, tuple(map(int, numbers))
        net = example.gpt2(example.Config(classes, 1024, 768, 3072, 12, 6, 1e-5))
        x = mx.nd.random.randint(0, classes, samples)
    y = mx.nd.random.randint(0, classes, samples).astype("float32")
    return net, x, y, gluon.loss.SoftmaxCrossEntropyLoss()


def _gpt2_example():
    path = Path(__file__).parent.parent / "examples" / "gpt2" / "model.py"
    spec = importlib.util.spec_from_file_location("gpt2_example", path)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def step(kv, model, sharded):
    from kvstore_hvd import shard_parameters

    net, *rest = build(model)
    if sharded:
        shard_parameters(net, kv)
    return training_step(kv, net, *rest)


def memory(kv, model, sharded, cap):
    """Above an idle rank's. Beyond `cap` more bytes of private memory, allocations fail."""
    idle = psutil.Process().memory_info()
    if cap:
        resource.setrlimit(resource.RLIMIT_DATA, (idle.data + cap,) * 2)
    run = step(kv, model, sharded)
    for _ in range(2):
        run()
    return {"peak": peak_bytes() - idle.rss}
