"""Small one-process programs, which this script runs one after another.

Each prints a line with its numbers, and how many of its calls were split. Its mark says what
--split is to do with it.
"""

import collections
import concurrent.futures
import contextlib
import dataclasses
import io
import json
import queue
import sys
import traceback

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon
from mxnet.gluon import nn

from split import state

MXNET_2 = mx.__version__.startswith("2.")
xp = mx.np if MXNET_2 else mx.nd
SCENARIOS = {}


def scenario(splits=True, message=None, only_mxnet_1=False):
    """`message` is a part of the one message that it causes."""

    def register(function):
        if not (only_mxnet_1 and MXNET_2):
            SCENARIOS[function.__name__] = function
            function.splits, function.message = splits, message
        return function

    return register


def normal(*shape):
    return xp.array(np.random.normal(size=shape).astype("float32"))


def sequence(*blocks):
    net = nn.HybridSequential()
    net.add(*blocks)
    return net


def mlp():
    return sequence(nn.Dense(6, "tanh"), nn.Dense(2))


def add_parameter(block, name, shape, init):
    make = gluon.Parameter if MXNET_2 else block.params.get
    setattr(block, name, make(name, shape=shape, init=init))


def weights(*nets):
    return [p.data() for net in nets for p in net._collect_params_with_prefix().values()]


def trainer_for(net, optimizer="sgd", **options):
    net.initialize(mx.init.Xavier())
    return gluon.Trainer(net.collect_params(), optimizer, {"learning_rate": 0.1}, **options)


def train(net, shape=(4,), sizes=(8, 8, 8, 7, 2, 4, 8), loss_of=None, before=None, **options):
    trainer, losses = trainer_for(net, **options), []
    for step, size in enumerate(sizes):
        x = normal(size, *shape)
        if before:
            before(step)
        with autograd.record():
            loss = loss_of(x) if loss_of else ((net(x) - 1) ** 2).mean()
        loss.backward()
        trainer.step(1, ignore_stale_grad=True)
        losses.append(loss)
    return [*losses, *weights(net)]


class Around(gluon.Block):
    """Two layers, and a function of the block and the hidden values between them."""

    def __init__(self, function, activation="tanh"):
        super().__init__()
        self.first, self.second, self.function = nn.Dense(6, activation), nn.Dense(2), function

    def forward(self, x):
        return self.second(self.function(self, self.first(x)))


def named(name, function):
    return type(name, (Around,), {})(function)


class Hybrid(gluon.HybridBlock):
    """`compute` is given the module of operators, on either MXNet."""

    if MXNET_2:

        def forward(self, *inputs):
            return self.compute(mx.np, *inputs)

    else:

        def hybrid_forward(self, operators, *inputs):
            return self.compute(operators, *inputs)


# What is split


@scenario()
def uneven_and_tiny_batches():
    return train(mlp())


@scenario()
def a_static_graph():
    net = mlp()
    net.hybridize(static_alloc=True, static_shape=True)
    return train(net, optimizer="adam")


@scenario()
def optimizers_with_a_schedule_and_saved_states():
    found = []
    for name, settings in ("sgd", {"momentum": 0.9}), ("rmsprop", {}), ("adadelta", {}):
        net, schedule = mlp(), mx.lr_scheduler.FactorScheduler(2, 0.5)
        net.initialize(mx.init.Xavier())
        net[0].weight.lr_mult = 0.5
        settings.update(wd=0.01, clip_gradient=0.3, lr_scheduler=schedule)
        trainer = gluon.Trainer(net.collect_params(), name, settings)
        for _ in range(5):
            with autograd.record():
                loss = net(normal(6, 4)) ** 2
            loss.backward()
            trainer.step(6)
            trainer.save_states("states")
            trainer.load_states("states")
        found += [*weights(net), trainer.learning_rate]
    return found


@scenario()
def a_store_of_ours():
    return train(mlp(), kvstore=mx.kv.create("horovod"), optimizer="adam")


@scenario()
def convolutions_with_batch_norm():
    layers = nn.Conv2D(8, 3, use_bias=False), nn.BatchNorm(), nn.Activation("tanh"), nn.Conv2D(8, 1)
    net = sequence(*layers)
    net.hybridize()
    return [*train(net, (3, 5, 5)), net(normal(5, 3, 5, 5)), net(normal(5, 3, 5, 5))]


@scenario()
def clipping_of_gradients_held_since_the_start():
    net = sequence(nn.Dense(6, "tanh", in_units=4), nn.Dense(2, in_units=6))
    trainer, norms = trainer_for(net), []
    gradients = [parameter.grad() for parameter in net.collect_params().values()]
    for _ in range(4):
        with autograd.record():
            loss = (net(normal(7, 4)) ** 2).sum()
        loss.backward()
        norms.append(sum((gradient**2).sum().asnumpy().item() for gradient in gradients) ** 0.5)
        for gradient in gradients:
            gradient[:] *= 1 / norms[-1]
        trainer.step(1)
    return [norms, *weights(net)]


@scenario()
def accumulation_and_a_penalty_on_the_weights():
    net = mlp()
    trainer = trainer_for(net)
    for parameter in net.collect_params().values():
        parameter.grad_req = "add"
    for step in range(6):
        with autograd.record():
            loss = (net(normal(7, 4)) ** 2).mean() + 0.1 * (net[0].weight.data() ** 2).sum()
        loss.backward()
        if step % 2:
            trainer.step(2)
            for parameter in net.collect_params().values():
                parameter.grad()[:] = 0
    return weights(net)


@scenario()
def a_gan():
    generator, critic = sequence(nn.Dense(5, "tanh"), nn.Dense(4)), mlp()
    trainers = trainer_for(generator), trainer_for(critic)
    for _ in range(4):
        with autograd.record():
            fake = generator(normal(7, 3))
            loss = (critic(fake.detach()) ** 2).mean() + ((critic(normal(7, 4)) - 1) ** 2).mean()
        loss.backward()
        trainers[1].step(1)
        with autograd.record():
            loss = ((critic(fake) - 1) ** 2).mean()
        loss.backward()
        trainers[0].step(1)
    return weights(generator, critic)


@scenario()
def two_calls_with_batch_norm_before_one_backward_pass():
    """The second call's trial comes while the first one's tape is still needed."""
    net = sequence(nn.Dense(6, use_bias=False), nn.BatchNorm(), nn.Dense(2, "tanh"))
    return train(net, sizes=[8] * 3, loss_of=lambda x: ((net(x) - net(x * x)) ** 2).mean())


@scenario()
def two_calls_of_a_static_graph_before_one_backward_pass():
    net = mlp()
    net.hybridize(static_alloc=True, static_shape=True)
    return train(net, sizes=[8] * 4, loss_of=lambda x: ((net(x) - net(x * x) - 1) ** 2).mean())


def uniform_like(values):
    return xp.random.uniform(0, 1, values.shape)


@scenario()
def masks_by_hand_on_sequences_with_time_first():
    """Hardly anything is dropped, so the numbers can be compared."""
    found = []
    for mask in (
        lambda h: uniform_like(h) > 1e-9,
        lambda h: xp.floor(uniform_like(h) + 0.9999999),
        lambda h: xp.random.normal(0, 1, h.shape) < 9,
    ):
        mx.random.seed(0)  # the ranks have drawn other numbers for the last model
        net = nn.Sequential()
        net.add(gluon.rnn.LSTM(3), nn.Lambda(lambda h, mask=mask: h * mask(h).astype("float32")))
        net[0].initialize()
        net.add(nn.Dense(2, flatten=False))
        found += train(Skip(net), (6, 2), sizes=[6] * 3)
    return found


class Skip(gluon.Block):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, x):
        return x + self.body(x)


@scenario()
def weights_and_state_that_no_attribute_holds():
    side, kept = mlp(), []

    def add_side(hidden):
        add_side.latest = hidden
        kept.append(hidden)
        state.calls += 1
        state.kept.append(hidden)
        return hidden + side(hidden) * state.calls + state.head(hidden)

    state.calls, state.kept, state.head = 1, [], mlp()
    net, everything = nn.Sequential(), nn.Sequential()
    net.add(mlp(), nn.Lambda(add_side))
    everything.add(net, side, state.head)
    found = train(everything, sizes=[8] * 4, loss_of=lambda x: (net(x) ** 2).mean() / 20)
    return [*found, *kept, *state.kept, state.calls, add_side.latest]


@scenario(only_mxnet_1=True)
def a_weight_that_only_a_parameter_dict_holds():
    net = Around(lambda block, hidden: hidden * block.extra["extra_scale"].data())
    net.extra = gluon.ParameterDict("extra_")
    net.extra.get("scale", shape=(6,), init="ones").initialize()
    return [*train(net, sizes=[8] * 3), net.extra["extra_scale"].grad()]


@scenario(False)
def a_summary():
    net = mlp()
    net.initialize()
    with contextlib.redirect_stdout(io.StringIO()) as table:
        for _ in range(2):
            net.summary(normal(8, 4))
    return [list(table.getvalue().encode())]


@scenario()
def a_model_that_magnifies_the_rounding_of_batch_norm():
    """Its numbers cannot be compared with another process's, but it mixes no samples."""
    net = sequence(nn.BatchNorm(), nn.HybridLambda(lambda *given: xp.sin(1e6 * given[-1])))
    return [array.shape for array in train(net, (4, 5, 5), sizes=[7] * 3)[3:]]


@scenario()
def a_language_model_with_a_carried_state():
    class Model(gluon.Block):
        def __init__(self):
            super().__init__()
            self.table, self.rnn, self.out = nn.Embedding(9, 5), gluon.rnn.LSTM(6, 2), nn.Dense(9)

        def forward(self, ids, state):
            hidden, state = self.rnn(self.table(ids), state)
            return self.out(hidden.reshape((-1, 6))), state

    net = Model()
    net.rnn.initialize()
    trainer, state = trainer_for(net), net.rnn.begin_state(batch_size=6, func=xp.zeros)
    for length in (6, 6, 6, 4, 1, 6, 6):  # at first, time cannot be told from the batch by its size
        ids = xp.array(np.random.randint(9, size=(length, 6)).astype("float32"))
        with autograd.record():
            scores, state = net(ids, [part.detach() for part in state])
            loss = gluon.loss.SoftmaxCrossEntropyLoss()(scores, ids.reshape(-1))
        loss.backward()
        trainer.step(6)
    return [*state, *weights(net)]


@scenario()
def gradients_of_inputs():
    net, found = mlp(), []
    train(net, sizes=[8])
    for _ in range(3):
        x = normal(7, 4)
        x.attach_grad()
        with autograd.record():
            loss = (net(x) ** 2).sum()
        found += autograd.grad(loss, [x, net[0].weight.data()], retain_graph=True)
        loss.backward()
        found.append(x.grad)
    return found


@scenario()
def a_shared_input_and_a_shared_output():
    class Scaled(gluon.Block):
        def __init__(self):
            super().__init__()
            self.body = mlp()

        def forward(self, x, scale):
            return self.body(x) * scale, self.body[1].bias.data() * scale, x[:, 0] > 0

    net, scale = Scaled(), normal(2)
    scale.attach_grad()

    def loss_of(x):
        scores, shift, _ = net(x, scale)
        return ((scores + shift - 1) ** 2).mean()

    return [*train(net, loss_of=loss_of), scale.grad, net(normal(7, 4), scale)[2]]


@scenario()
def arrays_that_leave_by_side_doors():
    extra, hooked = [], []

    def keep(block, hidden):
        block.kept = {"hidden": hidden}
        extra.append(hidden * 2)
        return hidden

    net = Around(keep)
    net.first.register_forward_hook(lambda _block, _inputs, output: hooked.append(output))

    def loss_of(x):
        loss = net(x).mean() + (net.kept["hidden"] ** 2).mean() + (sum(extra) ** 2).mean()
        extra.clear()
        return loss

    return [*train(net, loss_of=loss_of), *hooked]


@scenario()
def objects_as_arguments_and_results():
    pair = collections.namedtuple("Pair", "left right")
    output = dataclasses.make_dataclass("Output", ["scores", "name"])

    class Model(Around):
        def forward(self, inputs):
            return output(super().forward(inputs.left + inputs.right["x"]), "scores")

    net = Model(lambda _, hidden: hidden)
    return train(net, loss_of=lambda x: (net(pair(x, {"x": x * x})).scores ** 2).mean())


@scenario()
def a_block_that_counts_and_tosses_coins():
    generator = np.random.default_rng(0)

    def anneal(block, hidden):
        block.calls += 1
        return hidden * (block.calls * 0.1 + np.random.rand() + generator.random())

    net = Around(anneal)
    net.calls = 1
    return [*train(net), net.calls, np.random.rand(), generator.random()]


@scenario(only_mxnet_1=True)
def a_sparse_gradient():
    net = sequence(nn.Embedding(30, 3, sparse_grad=True), nn.Dense(2))
    net.initialize(mx.init.Xavier())
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"momentum": 0.9, "wd": 0.1})
    for _ in range(5):
        with autograd.record():
            loss = net(xp.array(np.random.randint(30, size=(7, 2)))) ** 2
        loss.backward()
        trainer.step(1)
    return weights(net)


@scenario()
def dropout_gives_each_sample_its_own_mask():
    facts = []
    for is_hybridized in (False, True):
        net = sequence(nn.Dense(200, bias_initializer="ones", in_units=1), nn.Dropout(0.5))
        net.initialize()
        net.hybridize(is_hybridized)
        masks = []
        for seed in (1, 1, 2, 2):
            mx.random.seed(seed)
            with autograd.record():
                masks.append(net(xp.zeros((6, 1))).asnumpy() > 0)
        rows = {row.tobytes() for mask in masks[1:3] for row in mask}
        facts += [len(rows), np.array_equal(*masks[2:]), 0.4 < masks[-1].mean() < 0.6]
    return facts


@scenario()
def a_block_that_squeezes():
    return train(Around(lambda _, hidden: hidden.squeeze() * 2), sizes=(8, 8, 3, 3, 4, 8))


@scenario()
def the_estimator():
    from mxnet.gluon.contrib.estimator import Estimator

    net, labels = mlp(), np.random.randint(2, size=23).astype("float32")
    dataset = gluon.data.ArrayDataset(normal(23, 4), labels)
    loader, loss = gluon.data.DataLoader(dataset, 8, True), gluon.loss.SoftmaxCrossEntropyLoss()
    estimator = Estimator(net, loss, trainer=trainer_for(net))
    estimator.logger.disabled = True
    estimator.fit(loader, loader, epochs=2)
    metrics = *estimator.train_metrics, *estimator.val_metrics
    return [*weights(net), [metric.get()[1] for metric in metrics]]


@scenario()
def pictures_from_pillow():
    """MXNet's library holds another version of libjpeg, which must not replace Pillow's."""
    from PIL import Image

    net, file = mlp(), io.BytesIO()
    Image.fromarray(np.arange(32, dtype="uint8").reshape(8, 4)).save(file, "JPEG")
    pixels = xp.array(np.asarray(Image.open(file), "float32") / 32)
    return train(net, sizes=[8] * 2, loss_of=lambda x: (net(x + pixels) ** 2).mean())


# What runs whole


@scenario(False, "Centred mixes the samples, in `")
def a_mean_over_the_batch():
    return train(named("Centred", lambda _, hidden: hidden - hidden.mean(axis=0, keepdims=True)))


@scenario(False, "runs Gated whole")
def mixing_behind_a_gate_of_zero():
    net = named("Gated", lambda block, hidden: hidden + block.gate.data() * xp.flip(hidden, 0))
    add_parameter(net, "gate", (1,), "zeros")
    return train(net)


@scenario(True, "runs Switched whole")
def mixing_that_the_script_turns_on():
    net = named("Switched", lambda block, h: xp.flip(h, 0) if block.mixes else h)
    return train(net, sizes=[8] * 7, before=lambda step: setattr(net, "mixes", step > 3))


@scenario(True, "runs Late whole")
def mixing_that_begins_by_a_count():
    def mix_late(block, hidden):
        block.calls += 1
        return xp.flip(hidden, 0) if block.calls > 6 else hidden

    net = named("Late", mix_late)
    net.calls = 1
    return [*train(net, sizes=[8] * 8), net.calls]


def mixed_later(name, mix, is_hybridized=False):
    """The factor is an array, which is zero in the first steps, as in a warm-up."""

    class Mixing(Hybrid):
        def __init__(self):
            super().__init__()
            self.body = mlp()

        def compute(self, operators, x, factor):
            hidden = self.body(x)
            times = operators.multiply if MXNET_2 else operators.broadcast_mul
            return hidden + times(factor, mix(operators, hidden))

    net, steps = type(name, (Mixing,), {})(), []
    net.hybridize(is_hybridized)

    def loss_of(x):
        return ((net(x, xp.ones((1, 1)) * (len(steps) > 4)) - 1) ** 2).mean()

    return train(net, sizes=[8] * 7, loss_of=loss_of, before=steps.append)


@scenario(True, "Flipped mixes the samples")
def a_flip_behind_a_factor_that_grows():
    return mixed_later("Flipped", lambda operators, h: operators.flip(h, 0))


@scenario(True, "mixes the samples, in `")
def a_flip_in_a_graph_behind_a_factor_that_grows():
    return mixed_later("FlippedInGraph", lambda operators, h: operators.flip(h, 0), True)


def rotate(operators, hidden):
    if MXNET_2:
        return operators.concatenate([hidden[1:], hidden[:1]])
    return operators.concat(hidden.slice_axis(0, 1, None), hidden.slice_axis(0, 0, 1), dim=0)


@scenario(True, "Rotated mixes the samples")
def slices_behind_a_factor_that_grows():
    return mixed_later("Rotated", rotate)


@scenario(True, "mixes the samples, in `")
def slices_in_a_graph_behind_a_factor_that_grows():
    return mixed_later("RotatedInGraph", rotate, not MXNET_2)


@scenario(True, "runs Anchored whole")
def the_first_sample_behind_a_factor_that_grows():
    return mixed_later("Anchored", lambda _, h: h[:1] - h)


def mixed_behind_a_gate(name, pick, is_hybridized=False):
    """The gate is all but shut at first, and no array shows that by being zero."""

    def mix(operators, hidden, opening):
        gate = (mx.npx if MXNET_2 else operators).sigmoid(opening)
        times = operators.multiply if MXNET_2 else operators.broadcast_mul
        return times(hidden, 1 + times(gate, pick(operators, hidden)))

    class Gated(Hybrid):
        def __init__(self):
            super().__init__()
            self.body = sequence(nn.Dense(6, "tanh", in_units=4), nn.Dense(2, in_units=6))

        def compute(self, operators, x, opening):
            return mix(operators, self.body(x), opening)

    net, steps = type(name, (Gated,), {})(), []
    net.hybridize(is_hybridized)

    def loss_of(x):
        return ((net(x, xp.ones((1, 1)) * (1 if len(steps) > 3 else -20)) - 1) ** 2).mean()

    return train(net, sizes=[8] * 6, loss_of=loss_of, before=steps.append)


def first_row(operators, hidden):
    return hidden[:1] if MXNET_2 else operators.slice_axis(hidden, 0, 0, 1)


@scenario(True, "Picked mixes the samples")
def one_sample_behind_a_gate_that_opens():
    return mixed_behind_a_gate("Picked", lambda _, hidden: hidden[-1].reshape((1, 2)))


@scenario(True, "mixes the samples, in `")
def one_sample_in_a_graph_behind_a_gate_that_opens():
    return mixed_behind_a_gate("PickedInGraph", first_row, True)


@scenario()
def a_sample_that_is_picked_for_its_shape():
    def ones(operators, hidden):
        return operators.ones_like(first_row(operators, hidden))

    return [one for way in (False, True) for one in mixed_behind_a_gate("Shaped", ones, way)]


def stacked(rows):
    return xp.stack(rows) if MXNET_2 else xp.stack(*rows)


@scenario()
def a_loop_over_the_samples():
    def loop(_, hidden):
        width = len(hidden[0])
        return stacked([row * row.sum() / width for row in list(hidden)])

    return train(Around(loop), sizes=(8, 7))


@scenario(True, "Stepped mixes the samples")
def a_negative_step_behind_a_factor_that_grows():
    return mixed_later("Stepped", lambda _, h: h[::-1])


@scenario(True, "Permuted mixes the samples")
def a_permutation_behind_a_factor_that_grows():
    return mixed_later("Permuted", lambda _, h: h[np.random.permutation(len(h))])


@scenario(True, "Paired mixes the samples")
def attention_among_samples_behind_a_factor_that_grows():
    return mixed_later("Paired", lambda _, h: xp.dot(xp.tanh(xp.dot(h, h.T)), h) / 8)


@scenario(True, "runs Annealed whole")
def mixing_by_a_loop_behind_a_number_that_grows():
    def mix(block, hidden):
        terms = (hidden, 0.5), (stacked(list(hidden)[::-1]), block.factor)
        return sum(term * factor for term, factor in terms)

    net = named("Annealed", mix)
    factors = np.array([1e-9] * 4 + [0.5] * 3, "float32")
    return train(net, sizes=[8] * 7, before=lambda step: setattr(net, "factor", factors[step]))


@scenario()
def operators_along_the_other_axes():
    def move(_, hidden):
        rows, columns = np.indices(hidden.shape)
        hidden = hidden[xp.array(rows, dtype="int32"), xp.array(5 - columns, dtype="int32")]
        return xp.flip(hidden, 1) + hidden[:, ::-1] + xp.cumsum(hidden, axis=1)

    return train(Around(move), sizes=(6, 6, 8, 8))


@scenario(not MXNET_2, "runs Selecting whole")
def a_graph_with_a_dynamic_shape():
    class Selecting(Hybrid):
        def __init__(self):
            super().__init__()
            self.layer = nn.Dense(2, in_units=4)

        def compute(self, operators, x):
            hidden, chosen = self.layer(x), operators.sum(x, axis=1) > -99
            rows = hidden[chosen] if MXNET_2 else operators.contrib.boolean_mask(hidden, chosen)
            return operators.mean(rows)

    net = Selecting()
    net.hybridize()
    return train(net, sizes=[8] * 3)


@scenario(False, "runs Sized whole")
def a_division_by_the_batch_size():
    return train(named("Sized", lambda _, hidden: hidden / len(hidden)))


@scenario(False, "Reading reads the values of an array into Python")
def a_decision_by_the_values():
    return train(named("Reading", lambda _, h: h / 2 if h.asnumpy().max() > 5 else h))


@scenario(False, "runs Clipped whole")
def a_backward_step_that_is_not_linear():
    class Sign(autograd.Function):
        def forward(self, x):
            return x * 1

        def backward(self, gradient):
            return xp.sign(gradient)

    return train(named("Clipped", lambda _, hidden: Sign()(hidden)))


@scenario(False, "runs Remembering whole")
def a_memory_of_the_last_batch():
    def remember(block, hidden):
        with autograd.pause():
            block.memory[:] = hidden[-1]
        return hidden

    net = named("Remembering", remember)
    net.memory = xp.ones((6,))
    return [*train(net), net.memory]


@scenario(False, "Conditioned uses an array from the tape")
def an_array_from_the_tape_in_an_attribute():
    net, code = named("Conditioned", lambda block, hidden: hidden * block.condition), normal(6)
    code.attach_grad()

    def loss_of(x):
        net.condition = code * code
        return (net(x) ** 2).mean()

    return [*train(net, loss_of=loss_of), code.grad]


@scenario(True, "Dense has an array with a gradient")
def a_weight_that_a_library_holds():
    side, shelf, everything = nn.Dense(6), queue.Queue(), nn.Sequential()
    shelf.put(side)
    net = named("Hidden", lambda _, hidden: shelf.queue[0](hidden))
    everything.add(net, side)
    found = train(everything, sizes=[8] * 4, loss_of=lambda x: (net(x) ** 2).mean())
    return [*found, net(normal(8, 4))]


@scenario(False, "Explained has an array with a gradient")
def the_gradient_of_an_activation():
    def keep(block, hidden):
        hidden.attach_grad()
        block.kept = hidden
        return hidden * 2

    net = named("Explained", keep)
    return [*train(net, sizes=[8] * 3), net.kept.grad]


@scenario(False, "begins to record by itself")
def a_block_that_records():
    class Recording(Around):
        def forward(self, x):
            with autograd.record():
                return super().forward(x)

    net = Recording(lambda _, hidden: hidden)
    net.initialize()
    for _ in range(3):
        net(normal(8, 4)).backward()
    return [net.first.weight.grad()]


@scenario(False, "runs Regression whole", only_mxnet_1=True)
def an_operator_that_ignores_its_head_gradient():
    def regress(_, hidden):
        return mx.nd.LinearRegressionOutput(hidden, hidden.zeros_like())

    return train(named("Regression", regress))


@scenario(False, "outside its main thread", only_mxnet_1=True)
def training_in_a_thread():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(train, mlp(), sizes=[8] * 3).result()


def with_a_mean_loss(name, is_hybridized):
    class WithLoss(Hybrid):
        def __init__(self):
            super().__init__()
            self.body = mlp()

        def compute(self, operators, x):
            return operators.mean((self.body(x) - 1) ** 2)

    net = type(name, (WithLoss,), {})()
    net.hybridize(is_hybridized)
    return train(net, loss_of=net)


@scenario(True, "runs Averaged whole")
def a_model_inside_a_block_with_its_loss():
    return with_a_mean_loss("Averaged", False)


@scenario(True, "runs Compiled whole")
def a_model_inside_a_graph_with_its_loss():
    return with_a_mean_loss("Compiled", True)


# Modules


def rows_for_a_module(count=30):
    features = np.random.normal(size=(count, 4)).astype("float32")
    return mx.io.NDArrayIter(features, (features.sum(1) > 0).astype("float32"), 8, shuffle=True)


def scores_of(data):
    hidden = mx.sym.FullyConnected(data, num_hidden=6, no_bias=True, name="first")
    hidden = mx.sym.tanh(mx.sym.BatchNorm(hidden, fix_gamma=False, name="norm"))
    return mx.sym.FullyConnected(hidden, num_hidden=2, name="second")


def fitted(module, rows, metric="acc"):
    module.fit(rows, rows, metric, num_epoch=2, initializer=mx.init.Xavier(), optimizer="adam")
    return [array for found in module.get_params() for _, array in sorted(found.items())]


@scenario(only_mxnet_1=True)
def a_module_that_ignores_some_labels():
    options = {"normalization": "valid", "use_ignore": True, "ignore_label": 0, "name": "softmax"}
    module = mx.mod.Module(mx.sym.SoftmaxOutput(scores_of(mx.sym.var("data")), **options))
    rows = rows_for_a_module()
    return [*fitted(module, rows), module.predict(rows)]


@scenario(only_mxnet_1=True)
def a_module_with_a_mean_loss_and_a_penalty():
    scores = scores_of(mx.sym.var("data"))
    errors = mx.sym.broadcast_sub(scores, mx.sym.var("softmax_label").expand_dims(1))
    penalty = (scores.get_internals()["first_weight"] ** 2).sum()
    symbol = mx.sym.Group([mx.sym.BlockGrad(scores), mx.sym.MakeLoss((errors**2).mean() + penalty)])
    return fitted(mx.mod.Module(symbol), rows_for_a_module(), mx.metric.Loss())


@scenario(only_mxnet_1=True)
def modules_that_pass_gradients_by_hand():
    first = mx.mod.Module(mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=4), label_names=None)
    second = mx.mod.Module(mx.sym.SoftmaxOutput(scores_of(mx.sym.var("data")), name="softmax"))
    first.bind([("data", (7, 3))])
    second.bind([("data", (7, 4))], [("softmax_label", (7,))], inputs_need_grad=True)
    for module in (first, second):
        module.init_params(mx.init.Xavier())
        module.init_optimizer(optimizer_params={"learning_rate": 0.1})
    for _ in range(4):
        first.forward(mx.io.DataBatch([normal(7, 3)]), is_train=True)
        second.forward_backward(mx.io.DataBatch(first.get_outputs(), [normal(7) > 0]))
        first.backward(second.get_input_grads())
        first.update()
        second.update()
    return [array for module in (first, second) for array in module.get_params()[0].values()]


@scenario(only_mxnet_1=True)
def an_executor_that_is_given_one_bare_gradient():
    module = mx.mod.Module(scores_of(mx.sym.var("data")), label_names=None)
    module.bind([("data", (7, 4))])
    module.init_params(mx.init.Xavier())
    (executor,) = module._exec_group.execs
    for _ in range(3):
        module.forward(mx.io.DataBatch([normal(7, 4)]), is_train=True)
        executor.backward(normal(7, 2))
    return [executor.grad_dict["first_weight"], executor.grad_dict["second_weight"]]


@scenario(only_mxnet_1=True)
def a_bucketing_module():
    cell = mx.rnn.LSTMCell(5)

    def symbol_for(length):
        cell.reset()
        words = mx.sym.Embedding(mx.sym.var("data"), input_dim=9, output_dim=4, name="table")
        hidden = cell.unroll(length, words, merge_outputs=True)[0].reshape((-1, 5))
        scores = mx.sym.FullyConnected(hidden, num_hidden=9, name="out")
        labels = mx.sym.var("softmax_label").reshape((-1,))
        return mx.sym.SoftmaxOutput(scores, labels, name="softmax"), ["data"], ["softmax_label"]

    sentences = [np.random.randint(1, 9, np.random.randint(2, 6)).tolist() for _ in range(40)]
    rows = mx.rnn.BucketSentenceIter(sentences, 7, [3, 5], invalid_label=0)
    return fitted(mx.mod.BucketingModule(symbol_for, 5), rows, mx.metric.Perplexity(0))


@scenario(False, "the node centre mixes the samples", only_mxnet_1=True)
def a_module_that_mixes_samples():
    data = mx.sym.var("data")
    centred = mx.sym.broadcast_sub(data, mx.sym.mean(data, 0, keepdims=True, name="centre"))
    module = mx.mod.Module(mx.sym.SoftmaxOutput(scores_of(centred), name="softmax"))
    return fitted(module, rows_for_a_module())


@scenario(True, "writes what it has seen", only_mxnet_1=True)
def a_module_whose_backward_pass_keeps_a_mean():
    hidden = mx.sym.sigmoid(mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=3, name="code"))
    sparse = mx.sym.IdentityAttachKLSparseReg(hidden, penalty=1e-9, name="sparse")
    module = mx.mod.Module(mx.sym.SoftmaxOutput(scores_of(sparse), name="softmax"))
    return fitted(module, rows_for_a_module())


@scenario(False, "is a sparse array", only_mxnet_1=True)
def a_module_with_a_sparse_weight():
    table = mx.sym.var("table_weight", stype="row_sparse")
    rows = mx.sym.Embedding(mx.sym.var("data") > 0, table, 2, 3, sparse_grad=True)
    module = mx.mod.Module(mx.sym.SoftmaxOutput(scores_of(rows), name="softmax"))
    return fitted(module, rows_for_a_module())


# The last, since no recorded call is split after it.
@scenario(False, "takes a gradient of a gradient", only_mxnet_1=True)
def a_gradient_penalty():
    critic = Around(lambda _, hidden: xp.sin(hidden), activation=None)

    def loss_of(x):
        x.attach_grad()
        slope = autograd.grad(critic(x), [x], create_graph=True, retain_graph=True)[0]
        return (slope**2).sum()

    return train(critic, loss_of=loss_of)


def main():
    import random

    module = sys.modules.get("kvstore_hvd.split.tally")
    for name in sys.argv[1:] or SCENARIOS:
        for seed in (random.seed, np.random.seed, mx.random.seed):
            seed(0)
        before = module.tally.split if module else 0
        print(f"<{name}>", file=sys.stderr)
        try:
            results = SCENARIOS[name]()
            arrays = [one.asnumpy() if hasattr(one, "asnumpy") else one for one in results]
            report = {"values": [np.asarray(array, "float64").tolist() for array in arrays]}
        except Exception:
            report = {"error": traceback.format_exc()}
        split = module.tally.split - before if module else 0
        print(json.dumps({"name": name, "split": split, **report}))


if __name__ == "__main__":
    main()
