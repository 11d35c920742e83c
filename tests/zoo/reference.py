"""What two steps must give, by plain MXNet and a sum of the ranks' gradients.

A deep net with random weights amplifies a last bit into a different gradient, by way of ReLU and
BatchNorm. So the reference takes its second step from the very weights that the run under test
had after its first. Each step is then judged by itself, and the tolerance can be narrow. Runs that
agree bit for bit after the first step, as most do, share one reference.
"""

import itertools

import mxnet as mx
import numpy as np
from mxnet import autograd

from zoo import models
from zoo.modes import BATCH_SIZE, MOMENTUM

# Relative to how far the step moves the tensor.
TOLERANCE = 1e-4
VALIDATION = 99  # the step whose batch is for inference


def follow(trial, kv, after_first, balance):
    """Returns the weights before and after each step, the prediction between the two steps, and
    this rank's statistics at the end. `balance` is a Pipeline's, or None."""
    net = models.build(trial.model, 0, trial.dropout)
    net.initialize()
    net.hybridize(trial.hybridized)
    parameters = models.parameters(net)
    trained = {name: one for name, one in parameters.items() if one.grad_req != "null"}
    mx.random.seed(kv.rank)

    def forward(*inputs):
        if balance is None:
            return net(*inputs)
        blocks, (x,) = iter(models.blocks(trial.model, net)), inputs
        for count in balance:
            for block in itertools.islice(blocks, count):
                x = block(x)
            # A stage gets a view of a flat array, and oneDNN rounds otherwise on that.
            x = ((x * 1).reshape(-1) * 1).reshape(x.shape)
        return x

    def descent(step):
        inputs, labels = models.batch(trial.model, step, [kv.rank])
        with autograd.record():
            loss = models.loss_of(forward(*inputs), labels)
        loss.backward()
        sums = {name: kv.allreduce(one.grad()) for name, one in trained.items()}
        return {
            name: one.asnumpy() * (-trial.model.rate / BATCH_SIZE) for name, one in sums.items()
        }

    first = descent(0)
    initial = {name: one.data().asnumpy() for name, one in trained.items()}
    for name, one in trained.items():
        one.set_data(models.array(after_first[name]))
    outputs = models.as_list(net(*models.batch(trial.model, VALIDATION, [kv.rank])[0]))
    outputs = [one.asnumpy() for one in outputs]
    second = {name: one + MOMENTUM * first[name] for name, one in descent(1).items()}
    statistics = {n: one.data().asnumpy() for n, one in parameters.items() if n not in trained}
    return [Step(initial, first), Step(after_first, second)], outputs, statistics


class Step:
    """The weights that a step must give, and how far rounding may take each tensor from them."""

    def __init__(self, before, moves):
        self.weights = {name: before[name] + move for name, move in moves.items()}
        sizes = {name: largest(move) for name, move in moves.items()}
        if not 0 < max(sizes.values()) < np.inf:
            raise AssertionError("The reference does not move, or is not finite.")
        # Some gradients, such as a bias's before BatchNorm, are nothing but rounding.
        floor = 0.01 * max(sizes.values())
        self.allowed = {
            name: TOLERANCE * max(size, floor) + np.spacing(largest(self.weights[name]))
            for name, size in sizes.items()
        }

    def check(self, found, what):
        return [compare(found[n], self.weights[n], self.allowed[n], f"{what}: {n}") for n in found]


def largest(values):
    return max(values.max(), -values.min())


def compare(found, expected, allowed, what):
    """Returns whether the two are the very same. NaN equals nothing."""
    if found.shape != expected.shape:
        raise AssertionError(f"{what} has the shape {found.shape}, not {expected.shape}.")
    if (found == expected).all():
        return True
    gap = largest(found - expected)
    if not gap <= allowed:
        raise AssertionError(f"{what} is off by {gap:.1e}, and rounding explains {allowed:.1e}.")
    return False


def check_near(found, expected, what):
    return compare(found, expected, TOLERANCE * largest(expected), what)
