"""Blocks that do more than turn one array into another, as those of real models do.

Each is called as `block(x, side)`. They show whether sharded weights leave a model's code alone.
`dense()` makes a layer that keeps the width.
"""

from dataclasses import dataclass, field

import numpy as np
from mxnet import gluon


@dataclass
class Side:
    """What goes beside the features: which samples take a branch, and extra terms of the loss."""

    branching: object = None
    penalties: list = field(default_factory=list)

    def penalize(self, values):
        self.penalties.append(0.3 * (values * values).mean(axis=1))


class Parallel(gluon.HybridBlock):
    """Two paths that the engine may run side by side. It takes no `side`, so it can be a graph."""

    def __init__(self, dense):
        super().__init__()
        self.left, self.right = dense(), dense()

    def paths(self, x):
        return self.left(x) + 0.5 * self.right(x)

    if hasattr(gluon.HybridBlock, "hybrid_forward"):

        def hybrid_forward(self, _, x):
            return self.paths(x)
    else:
        forward = paths


class Extra(gluon.Block):
    """`use` is the caller's part, which runs outside the block. `state` is the block's own."""

    def __init__(self, dense):
        super().__init__()
        self.first, self.state = dense(), None

    def forward(self, x, side):
        return self.first(x)

    def use(self, x, side):
        return self(x, side)


class Routed(Extra):
    """Runs its branch only on a rank that has a sample for it."""

    def __init__(self, dense):
        super().__init__(dense)
        self.branch = dense(known=True)

    def forward(self, x, side):
        if side.branching is None:
            return self.first(x)
        return self.first(x) + side.branching.reshape(-1, 1) * self.branch(x)


class Appending(Extra):
    """Adds a term of the loss to a list that it is given."""

    def __init__(self, dense):
        super().__init__(dense)
        self.gate = dense()

    def forward(self, x, side):
        side.penalize(self.gate(x))
        return self.first(x)


@dataclass
class Code:
    mean: object
    spread: object


class Encoding(Extra):
    """Returns a dataclass."""

    def __init__(self, dense):
        super().__init__(dense)
        self.spread = dense()

    def forward(self, x, side):
        return Code(self.first(x), self.spread(x))

    def use(self, x, side):
        code = self(x, side)
        side.penalize(code.spread)
        return code.mean


class Keeping(Extra):
    """Leaves a result in an attribute."""

    def __init__(self, dense):
        super().__init__(dense)
        self.second = dense()

    def forward(self, x, side):
        self.hidden = self.first(x)
        return self.second(self.hidden)

    def use(self, x, side):
        output = self(x, side)
        side.penalize(self.hidden)
        return output


class Hooked(Extra):
    """Hooks on its layer collect that layer's input and output, once for each call."""

    def __init__(self, dense):
        super().__init__(dense)
        self.caught = caught = []
        self.first.register_forward_pre_hook(lambda _, inputs: caught.append(inputs[0]))
        self.first.register_forward_hook(lambda _, inputs, output: caught.append(output))

    def use(self, x, side):
        output = self(x, side)
        while self.caught:
            side.penalize(self.caught.pop())
        return output


class Lending(Extra):
    """The caller computes with its weight too, as a tied output layer or a penalty would."""

    def use(self, x, side):
        output, weight = self(x, side), self.first.weight.data(x.context)
        side.penalize(output * weight.sum(axis=1))
        return output + 0.2 * x * weight.mean(axis=0)


class Counting(Extra):
    """Depends on how often it has been called."""

    def forward(self, x, side):
        self.state = (self.state or 0) + 1
        return self.first(x) * (1 - 0.2 * (self.state % 3))


class Drawing(Extra):
    """Draws from a generator of its own."""

    def __init__(self, dense):
        super().__init__(dense)
        self.state = np.random.default_rng(0)

    def forward(self, x, side):
        return self.first(x) * float(self.state.uniform(0.5, 1))


EXTRAS = {
    "routed": Routed,
    "list": Appending,
    "dataclass": Encoding,
    "attribute": Keeping,
    "hooks": Hooked,
    "outside": Lending,
    "counter": Counting,
    "generator": Drawing,
}
