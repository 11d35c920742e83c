"""One model in one mode, as a user's script would train it."""

import mxnet as mx
from mxnet import autograd, gluon

import kvstore_hvd
from kvstore_hvd import checkpoint
from zoo import models

# These and the rates are powers of two, so every way to write the update rounds alike.
MOMENTUM, BATCH_SIZE = 0.5, 4
STORES = {
    "horovod": {"shared_memory": False},
    "reduce-scatter": {"shared_memory": False, "reduce_scatter": True},
}


def start(trial, seed):
    kind = Staged if trial.staged else Symbolic if trial.mode == "module" else Replica
    return kind(trial, seed)


class Run:
    """What the modes share. `weights` are those that train, and `statistics` the others."""

    def __init__(self, trial, seed):
        self.model, self.kv = trial.model, kvstore_hvd.create(**STORES.get(trial.mode, {}))
        self.net = models.build(trial.model, seed, trial.dropout)
        self.parameters = models.parameters(self.net)
        self.ranks = [self.kv.rank]
        self.sgd = {"learning_rate": trial.model.rate, "momentum": MOMENTUM}

    def batch(self, step):
        return models.batch(self.model, step, self.ranks)

    def read(self, trained):
        chosen = {n: p for n, p in self.parameters.items() if (p.grad_req != "null") == trained}
        return {name: self.value(parameter) for name, parameter in chosen.items()}

    def value(self, parameter):
        return parameter.data().asnumpy()

    def weights(self):
        return self.read(trained=True)

    def statistics(self):
        return self.read(trained=False)

    def save(self, folder):
        checkpoint.save(folder, *self.saved)

    def load(self, folder):
        checkpoint.load(folder, *self.saved)


class Replica(Run):
    """Data parallelism with a Trainer."""

    def __init__(self, trial, seed):
        super().__init__(trial, seed)
        if trial.mode == "sharded-weights":
            kvstore_hvd.shard_parameters(self.net, self.kv)
        self.net.initialize()
        self.net.hybridize(trial.hybridized)
        sharded = True if trial.mode in ("sharded-optimizer", "reduce-scatter") else None
        self.trainer = gluon.Trainer(
            self.net.collect_params(), "sgd", self.sgd, self.kv, update_on_kvstore=sharded
        )
        self.saved = self.net, self.trainer

    def train(self, step):
        inputs, labels = self.batch(step)
        with autograd.record():
            loss = models.loss_of(self.net(*inputs), labels)
        loss.backward()
        self.trainer.step(BATCH_SIZE)

    def predict(self, inputs):
        return models.as_list(self.net(*inputs))


class Staged(Run):
    """A Pipeline over all ranks. Its microbatches are the batches of the other modes' ranks."""

    def __init__(self, trial, seed):
        super().__init__(trial, seed - mx.kv.create("horovod").rank)
        mesh = kvstore_hvd.Mesh(pipeline=self.kv.num_workers)
        self.ranks = range(self.kv.num_workers)
        self.net.hybridize(trial.hybridized)
        blocks = models.blocks(self.model, self.net)
        for block in blocks:
            block.hybridize(trial.hybridized)
        options = {"microbatches": len(self.ranks), "recompute": trial.mode.endswith("recompute")}
        self.pipeline = kvstore_hvd.Pipeline(
            blocks, models.loss_of, kvstore=mesh.pipeline, schedule="gpipe", **options
        )
        self.pipeline.initialize()
        own = self.pipeline.collect_params()
        self.trainer = gluon.Trainer(own, "sgd", self.sgd, mesh.data)
        self.saved = self.pipeline, self.trainer
        held = set(own.values())
        self.parameters = {name: one for name, one in self.parameters.items() if one in held}

    def train(self, step):
        self.pipeline.forward_backward(*self.batch(step))
        self.trainer.step(BATCH_SIZE)

    def predict(self, inputs):
        return models.as_list(self.pipeline.predict(inputs))


class Symbolic(Run):
    """MXNet 1.9's Module, on the model's symbol."""

    def __init__(self, trial, seed):
        super().__init__(trial, seed)
        inputs, _ = self.batch(0)
        self.net.initialize()
        self.net(*inputs)
        names = [f"data{index}" for index in range(len(inputs))]
        with autograd.train_mode():
            outputs = models.as_list(self.net(*map(mx.sym.var, names)))
        # A Module takes only outputs with a batch axis, which a detector's anchors lack.
        symbol = mx.sym.Group(outputs[:2] if self.model.kind == "detector" else outputs)
        used = set(symbol.list_inputs())
        self.parameters = {name: one for name, one in self.parameters.items() if one.name in used}
        values = {one.name: one.data() for one in self.parameters.values()}
        fixed = [one.name for one in self.parameters.values() if one.grad_req == "null"]
        fixed = [name for name in fixed if name in symbol.list_arguments()]
        self.module = mx.mod.Module(symbol, names, None, fixed_param_names=fixed)
        self.module.bind([(name, one.shape) for name, one in zip(names, inputs)])
        self.module.init_params(arg_params=values, aux_params=values, allow_extra=True)
        self.module.init_optimizer(self.kv, "sgd", {**self.sgd, "rescale_grad": 1 / BATCH_SIZE})
        self.saved = (self.module,)

    def train(self, step):
        inputs, labels = self.batch(step)
        self.module.forward(mx.io.DataBatch(inputs), is_train=True)
        outputs = [one.copy() for one in self.module.get_outputs()]
        for one in outputs:
            one.attach_grad()
        with autograd.record():
            loss = models.loss_of(outputs, labels)
        loss.backward()
        self.module.backward([one.grad for one in outputs])
        self.module.update()

    def predict(self, inputs):
        self.module.forward(mx.io.DataBatch(inputs), is_train=False)
        return self.module.get_outputs()

    def value(self, parameter):
        """As this rank computes with it, whatever `get_params` would make of the ranks' copies."""
        executor = self.module._exec_group.execs[0]
        arrays = executor.arg_dict if parameter.name in executor.arg_dict else executor.aux_dict
        return arrays[parameter.name].asnumpy()
