"""Builds the published models, with random weights, and draws their batches."""

import functools
import sys

import mxnet as mx
import numpy as np
from mxnet import gluon
from mxnet.gluon import nn, rnn

from zoo.table import MXNET_2, TOOLKITS

CLASSES, WORDS, WIDTH = 10, 101, 32
sys.path.append(str(TOOLKITS))


def vision(model):
    return gluon.model_zoo.vision.get_model(model.name, classes=CLASSES)


class Unrolled(gluon.HybridBlock):
    """Runs a recurrent cell over a text."""

    def __init__(self, cell, length):
        super().__init__()
        self.cell, self.length = cell, length

    def unroll(self, x):
        return self.cell.unroll(self.length, x, merge_outputs=True)[0]

    if MXNET_2:
        forward = unroll
    else:

        def hybrid_forward(self, _, x):
            return self.unroll(x)


def recurrent(model):
    """A language model around MXNet's fused layers, or around its cells."""
    if model.name == "cells":
        cell = rnn.HybridSequentialRNNCell()
        cell.add(rnn.LSTMCell(WIDTH, input_size=WIDTH))
        cell.add(rnn.DropoutCell(0.3))
        cell.add(rnn.GRUCell(WIDTH, input_size=WIDTH))
        layer = Unrolled(cell, model.size)
    else:
        kind = {"lstm": rnn.LSTM, "gru": rnn.GRU, "rnn": rnn.RNN}[model.name]
        options = {"dropout": 0.3 * model.dropout, "bidirectional": model.name == "gru"}
        layer = kind(WIDTH, num_layers=2, layout="NTC", **options)
    net = nn.HybridSequential()
    net.add(nn.Embedding(WORDS, WIDTH), layer, nn.Dropout(0.3 * model.dropout))
    net.add(nn.Dense(WIDTH, "tanh", flatten=False), nn.Dense(WORDS, flatten=False))
    return net


def bert(_):
    """In the size of BERT-Tiny, with both heads of pretraining. One is tied to the embedding."""
    import gluonnlp

    sizes = {"num_layers": 2, "units": 128, "embed_size": 128, "hidden_size": 512, "num_heads": 2}
    vocabulary = gluonnlp.vocab.BERTVocab({str(word): 1 for word in range(WORDS)})
    options = {"vocab": vocabulary, "pretrained": False, "hparam_allow_override": True}
    return gluonnlp.model.get_model("bert_12_768_12", **options, **sizes)[0]


def detector(_):
    import gluoncv

    return gluoncv.model_zoo.get_model("ssd_300_mobilenet0.25_voc", pretrained_base=False)


BUILDERS = {"vision": vision, "recurrent": recurrent, "bert": bert, "detector": detector}


@functools.cache
def noise():
    return np.random.default_rng(0).standard_normal(2**20 + 7, "float32")


class Drawn(mx.init.Initializer):
    """He's initialization, by values that depend on `seed` and not on the order of drawing."""

    def __init__(self, seed):
        super().__init__()
        self.seed = seed

    def _init_weight(self, _, weight):
        start = np.random.default_rng(self.seed).integers(len(noise()))
        values = np.resize(np.roll(noise(), start)[: weight.size], weight.shape)
        # MXNet 2.0 keeps all weights of a recurrent layer in one vector.
        inputs = weight.size / weight.shape[0] if weight.ndim > 1 else WIDTH
        values *= (2 / inputs) ** 0.5
        weight[:] = array(values)


def build(model, seed, dropout):
    """Most shapes are left to the first pass, as the models come."""
    with mx.name.NameManager():
        net = BUILDERS[model.kind](model)
    for index, (name, parameter) in enumerate(parameters(net).items()):
        if name.endswith(("weight", "rnn_param")):
            parameter.init = Drawn([seed, index])
        elif parameter.init is None:  # in a SymbolBlock
            parameter.init = "ones" if name.endswith(("gamma", "var")) else "zeros"
    if not dropout:
        net.apply(remove_dropout)
    return net


def remove_dropout(block):
    for rate in ("_rate", "_dropout"):
        if isinstance(getattr(block, rate, None), float):
            setattr(block, rate, 0.0)


def parameters(net):
    """By names that are the same in every copy. A tied one is listed once."""
    names = {}
    for name, parameter in net._collect_params_with_prefix().items():
        names.setdefault(parameter, name)
    return {name: parameter for parameter, name in names.items()}


def blocks(model, net):
    """The model as a sequence, for a Pipeline."""
    return [*net.features, net.output] if model.kind == "vision" else list(net)


def array(values):
    return (mx.np if MXNET_2 else mx.nd).array(values, dtype="float32")


def batch(model, step, ranks):
    """The inputs and the labels of these ranks, end to end."""
    parts = zip(*(_samples(model, np.random.default_rng([step, rank])) for rank in ranks))
    *inputs, labels = (array(np.concatenate(part)) for part in parts)
    return inputs, labels


def _samples(model, random):
    count, size = model.samples, model.size
    labels = random.normal(size=(count, 1))
    if model.kind in ("vision", "detector"):
        return random.normal(size=(count, 3, size, size)), labels
    words = random.integers(WORDS, size=(count, size))
    if model.kind == "recurrent":
        return words, labels
    segments, lengths = random.integers(2, size=(count, size)), random.integers(4, size, count)
    return words, segments, lengths, random.integers(4, size=(count, 2)), labels


def as_list(outputs):
    return list(outputs) if isinstance(outputs, (list, tuple)) else [outputs]


def loss_of(outputs, labels):
    """A squared error, for each sample. A detector's anchors belong to no sample."""
    count = len(labels)
    errors = [one.reshape(count, -1) - labels for one in as_list(outputs) if len(one) == count]
    return sum((error * error).mean(axis=1) for error in errors)
