"""Runs a program as one rank, or as one plain process on all the ranks' samples.

Both keep the same account of the gradients, from the program alone. It says which of them are
defined, and steers round the few things that have no one-process meaning.
"""

import contextlib
import functools
import itertools
from dataclasses import dataclass

import mxnet as mx
import numpy as np
from kit import MXNET_2, amp, array, parameters, scale_losses
from mxnet import gluon

import kvstore_hvd
from fuzz.networks import WORDS, Network, own_rows, samples, squared_error
from fuzz.trainers import make_trainer, optimizer_state
from kvstore_hvd import checkpoint, job, nn
from kvstore_hvd.devices import is_gpu

SLICED_AXES = {"middle.0.0.weight": 0, "middle.0.0.bias": 0, "middle.0.1.weight": 1}
MAX_NORM = 1.5
# These use the gradient as scratch space, so it is undefined after their update.
SPOIL_GRADIENTS = {"adadelta", "adagrad", "adamax", "dcasgd", "nadam"} if MXNET_2 else {"adadelta"}


def devices(first, count):
    """They count on from the rank's own. Where there are too few GPUs, CPUs stand in for all."""
    own = mx.current_context()
    numbers = range(own.device_id + first, own.device_id + first + count)
    fits = own.device_type == "gpu" and numbers.stop <= mx.context.num_gpus()
    return [*map(mx.gpu if fits else mx.cpu, numbers)]


@functools.cache
def mesh_of(**sizes):
    """Meshes are kept, since each process set slows all later programs."""
    return kvstore_hvd.Mesh(**sizes, kvstore=kvstore_hvd.create(bucket_bytes=512))


def clip_by_hand(gradients):
    """Each gradient is a list, with a copy for each device. Returns their norm."""
    norm = float(np.sqrt(sum(np.square(copies[0].asnumpy()).sum() for copies in gradients)))
    if norm > MAX_NORM:
        for copy in itertools.chain(*gradients):
            copy *= MAX_NORM / norm
    return norm


@dataclass
class Training:
    """A Trainer, what it was made from, and the names of its parameters."""

    trainer: gluon.Trainer
    recipe: dict
    names: list
    has_state: bool = False


class Interpreter:
    """Each action is a method. `run` returns the arrays seen on the way, by name.

    With `alone` it uses nothing of the plugin. `shuffle` then seeds another order of the samples,
    and a change in their last bit. With `as_twin` it makes the program's second run on the ranks.
    """

    def __init__(self, program, ranks, folder, alone=False, shuffle=None, as_twin=False):
        self.program, self.model, self.folder = program, program.model, folder
        self.twin = program.twin if as_twin else ""
        store = program.store
        if self.twin == "plain":
            other_way = store.get("shared_memory") is False
            store = {**store, "shared_memory": other_way, "reduce_scatter": False}
        self.shuffle = shuffle and np.random.default_rng(shuffle)
        self.replicas = program.mesh.get("data", ranks)
        self.mesh = mesh_of(**program.mesh) if program.mesh and not alone else None
        self.kv = None
        if not alone:
            self.kv = self.mesh.data if self.mesh else kvstore_hvd.create(**store)
        self.ranks = list(range(self.replicas)) if alone else [self.kv.rank]
        self.own_name = "alone" if alone else str((self.mesh.world if self.mesh else self.kv).rank)
        self.dtype, self.request = self.model["dtype"], "write"
        self.contexts = devices(0, self.model["contexts"])
        self.fresh = set()  # written on some rank since its last update
        self.everywhere = set()  # and on every rank
        self.summed = set()  # holds the sum over the ranks
        self.shapes_known = not self.model["deferred"]
        self.replicas_agree = False
        self.sizes = [1] * self.replicas
        self.views, self.saved, self.seen, self.trainings = {}, None, {}, []
        self.graph_options = {"active": False}
        self.has_shards = bool(self.kv and self.model.get("sharded_weights"))
        self.has_shards &= self.twin != "plain"
        self.has_sharded_table = self.model["stem"] == "sharded_sparse"
        self.own_rows = own_rows(self.kv) if self.has_sharded_table and self.kv else None
        self.build(program.seed)
        self.new_trainer(**program.trainer)
        if self.model["noise"]:
            mx.random.seed(self.replicas * program.seed + self.ranks[0])

    def build(self, seed):
        tensor = self.mesh.tensor if self.mesh and self.mesh.tensor.num_workers > 1 else None
        self.net = net = Network(self.model, [seed, self.ranks[0]], self.kv, tensor)
        names = {}
        for name, parameter in parameters(net).items():
            names.setdefault(parameter, name)
        self.whole, self.tensor = net, tensor
        if self.mesh and self.mesh.pipeline.num_workers > 1:
            stages = dict(self.model["stages"])
            stages["recompute"] ^= self.twin == "recompute"
            self.whole = kvstore_hvd.Pipeline(
                [net.stem, *net.middle, net.head],
                lambda *arrays: self.scaled(squared_error(*arrays)),
                kvstore=self.mesh.pipeline,
                **stages,
            )
        if self.has_shards:
            kvstore_hvd.shard_parameters(self.whole, self.kv)
        self.whole.initialize(mx.init.Zero(), self.devices())
        own = set(self.whole.collect_params().values())
        self.parameters = {name: parameter for parameter, name in names.items() if parameter in own}

    def run(self):
        for index, (name, arguments) in enumerate(self.program.actions):
            self.position = f"action {index} ({name})"
            getattr(self, name)(**arguments)
        self.position = "the end"
        if self.kv:
            checkpoint.exists(self.folder)  # waits for a save in the background
        if self.shapes_known and not (self.program.mesh or self.model.get("sharded_weights")):
            for index, training in enumerate(self.trainings):
                state = optimizer_state(training.trainer, self.folder / f"seen{self.own_name}")
                for key, one in state.items():
                    if self.is_sharded(training.names[0]) and f"{key}/".startswith("state/0/"):
                        state[key] = self.whole_table(one)
                self.seen.update({f"trainer {index}: {key}": one for key, one in state.items()})
        mx.nd.waitall()
        return self.seen

    # What the actions share

    def devices(self):
        return self.contexts if self.kv else self.contexts[:1]

    def layer(self, name):
        return {key: one for key, one in self.parameters.items() if key.startswith(name)}

    def trainable(self, names=None):
        return [
            name for name in names or self.parameters if self.parameters[name].grad_req != "null"
        ]

    def is_sparse(self, name):
        return name == "stem.0.weight" and "sparse" in self.model["stem"]

    def is_sharded(self, name):
        return self.own_rows is not None and self.is_sparse(name)

    def whole_table(self, own):
        whole = np.empty((WORDS, *own.shape[1:]), own.dtype)
        for rows, values in self.kv.allgather_object((self.own_rows, own)):
            whole[rows] = values
        return whole

    def forget_gradients(self, names):
        """MXNet has given these parameters new gradient arrays."""
        for account in (self.fresh, self.everywhere, self.summed):
            account.difference_update(names)
        self.views = {name: view for name, view in self.views.items() if name not in names}
        # MXNet's graph with static shapes goes on writing to the old arrays, and here we have none.
        imperative = self.model["middle"] == "batch_norm" or self.model.get("sharded_weights")
        if self.graph_options.get("static_shape") and imperative:
            self.hybridize(**self.graph_options)

    def see(self, label, name, copies):
        if self.tensor and name in SLICED_AXES:
            copies = [nn.gather(copies[0], self.tensor, axis=SLICED_AXES[name])]
        # A list has one array for each device. An operator that still reads a weight may have
        # oneDNN reorder it at any moment, which `asnumpy` does not wait for. A copy does.
        values = [array.copy().asnumpy() for array in copies]
        values = [self.whole_table(values[0])] if self.is_sharded(name) else values
        self.seen[f"{self.position}: {label} {name}"] = values

    def see_weights(self):
        for name, parameter in self.parameters.items():
            if self.kv and self.is_sparse(name) and self.model["stem"] == "row_sparse":
                rows = mx.nd.arange(parameter.shape[0])
                self.see("weight", name, parameter.list_row_sparse_data(rows))
            else:
                self.see("weight", name, parameter.list_data())

    def defined(self):
        return [name for name in self.trainable(self.current.names) if name in self.summed]

    def see_gradients(self):
        for name in [] if self.model.get("sharded_weights") else self.defined():
            self.see("gradient", name, self.parameters[name].list_grad())
            if name in self.views:
                self.see("view", name, [self.views[name]])

    def mark_summed(self):
        self.summed |= self.fresh & set(self.current.names)
        if self.model["contexts"] > 1:
            self.summed &= self.fresh

    # Passes

    def may_idle(self):
        """A rank with no samples makes no pass, so nothing may depend on its making one."""
        overwrites = any(self.parameters[name].grad_req == "write" for name in self.fresh)
        collective = self.program.mesh or self.model["middle"] == "batch_norm"
        collective = collective or self.model.get("sharded_weights")
        return self.replicas_agree and not overwrites and not collective

    def inputs(self, batch, sizes):
        """For each device: samples, labels, and which samples take the branch."""
        parts = [
            (
                *samples(self.model, [batch["seed"], rank, device], sizes[rank]),
                np.full(sizes[rank], batch["branch"][rank] and self.model["branch"]),
            )
            for rank in self.ranks
            for device in range(len(self.contexts))
            if sizes[rank]
        ]
        if not self.kv:
            x, y, branching = map(np.concatenate, zip(*parts))
            order = slice(None)
            if self.shuffle and not self.model["noise"]:  # or the samples would get other masks
                order = self.shuffle.permutation(len(x))
            if self.shuffle:
                y = y * (1 + 1e-7 * self.shuffle.normal(size=y.shape))
            parts = [(x[order], y[order], branching[order])]
        for context, (x, y, branching) in zip(self.contexts, parts):
            convert = functools.partial(array, dtype=self.dtype, context=context)
            yield convert(x), convert(y), convert(branching) if branching.any() else None

    def scaled(self, loss):
        if not self.model.get("loss_scaling"):
            return loss
        with amp.scale_loss(loss, self.current.trainer) as scaled:
            return scaled

    def record(self, batch, sizes):
        """Returns the function that runs the backward pass."""
        inputs = list(self.inputs(batch, sizes))
        averaged = self.program.store.get("average") and not self.kv
        apart = batch.get("apart") and self.trainable(self.layer("stem"))
        losses = []  # for each device, one for each backward pass
        with mx.autograd.record():
            for one in inputs if self.whole is self.net else []:
                own = self.net.losses_apart(*one) if apart else [self.scaled(self.net.loss(*one))]
                losses.append([loss / self.replicas if averaged else loss for loss in own])
        self.shapes_known = True

        def backward():
            if self.model["contexts"] > 1 and self.summed and self.request == "add":
                self.zero_grad()  # MXNet itself would count the sum once for each device
            if self.whole is not self.net:
                self.whole.forward_backward(*inputs[0][:2])
            for heads in zip(*losses):
                mx.autograd.backward(list(heads))
            for name in self.trainable():
                takes = batch["branch"] if "branch" in name else [True] * self.replicas
                users = [bool(size and taken) for size, taken in zip(sizes, takes)]
                if any(users):
                    self.fresh.add(name)
                    self.summed.discard(name)
                    (self.everywhere.add if all(users) else self.everywhere.discard)(name)
            self.sizes = sizes

        return backward

    def backward(self, batch):
        self.record(batch, [max(1, size) for size in batch["sizes"]])()

    def two_graphs(self, batches, step):
        first, second = [self.record(b, [max(1, size) for size in b["sizes"]]) for b in batches]
        first()
        if step and not self.model.get("sharded_weights"):  # they refuse an outdated graph
            self.step()
            self.position += ", second"
        second()

    def train(self, batch, zero, **options):
        if self.may_idle() and any(batch["sizes"]):
            self.record(batch, batch["sizes"])()
        else:
            self.backward(batch)
        self.step(**options)
        if zero and self.request == "add":
            self.zero_grad()

    def infer(self):
        x = array(samples(self.model, 0, 2)[0], self.dtype, self.contexts[0])
        output = self.net(x) if self.whole is self.net else self.whole.predict(x)
        self.shapes_known = True
        output.wait_to_read()
        if self.replicas_agree:
            self.see("output", "", [output])

    # Steps

    def batch_size(self, total):
        sizes = [size * len(self.contexts) for size in self.sizes]
        size = sum(sizes) if total or not self.kv else sizes[self.kv.rank] * self.replicas
        return size / self.replicas if self.program.store.get("average") else size

    def allreduce_grads(self):
        if self.shapes_known:
            self.current.trainer.allreduce_grads()
            self.mark_summed()
            self.see_gradients()

    def clip(self):
        if self.mesh:
            norm = nn.clip_global_norm(self.whole, MAX_NORM)
            self.seen[f"{self.position}: norm"] = np.array(float(norm))
            return
        # Gluon's clip_global_norm takes neither float64 nor sparse gradients.
        names = [name for name in self.defined() if self.program.mesh or not self.is_sparse(name)]
        if self.has_shards:  # the same ones, and not what an earlier pass has left in others
            if names:
                nn.clip_global_norm([self.parameters[name] for name in names], MAX_NORM)
            return
        norm = clip_by_hand([self.parameters[name].list_grad() for name in names])
        if self.program.mesh:
            self.seen[f"{self.position}: norm"] = np.array(norm)

    def clip_first(self, function):
        """Right after the backward pass, as a script for one process does."""
        names = [n for n in self.trainable(self.current.names) if n in self.fresh | self.summed]
        if function == "gluon" and (self.dtype != "float32" or self.model.get("sharded_weights")):
            function = "ours"
        if function == "gluon":
            names = [name for name in names if not self.is_sparse(name)]
        # The plugin refuses this where a subclass sums in its own way.
        own_sum = any(one.recipe["subclass"] == "_allreduce_grads" for one in self.trainings)
        if not names or own_sum or self.model["contexts"] > 1:
            return None
        chosen = [self.parameters[name] for name in names]
        if not self.kv:
            norm = clip_by_hand([parameter.list_grad() for parameter in chosen])
        elif function == "ours":
            norm = nn.clip_global_norm(chosen, MAX_NORM)
        else:
            norm = gluon.utils.clip_global_norm([one.grad() for one in chosen], MAX_NORM)
        return np.array(float(norm))

    def step(self, split=None, strict=False, total=False, clip=None, watched=True):
        if not self.shapes_known:
            return
        norm = self.clip_first(clip) if clip else None
        if watched and norm is not None:
            self.seen[f"{self.position}: norm before the sum"] = norm
        training, size = self.current, self.batch_size(total)
        names = set(self.trainable(training.names))
        ignore_stale = not (strict and names <= self.everywhere)
        if split:
            training.trainer.allreduce_grads()
            self.mark_summed()
            if split == "clip":
                self.clip()
            training.trainer.update(size, ignore_stale)
        else:
            training.trainer.step(size, ignore_stale)
            self.mark_summed()
            scatters = self.program.store.get("reduce_scatter")
            if scatters is None:
                scatters = not (job.running is None or job.running.world.one_host)
            if training.recipe["sharded"] and scatters:
                self.summed -= names
        if training.recipe["optimizer"] in SPOIL_GRADIENTS:
            self.summed -= names
            self.zero_grad()
        self.fresh -= names
        self.everywhere -= names
        training.has_state = True
        self.replicas_agree |= training.recipe["part"] == "all"
        if watched:
            self.see_gradients()
            if self.replicas_agree:
                self.see_weights()

    def overflow(self, batch, layer):
        """In one element, which only one slice of one stage holds."""
        self.backward(batch)
        for name, parameter in self.layer(layer).items():
            holds = not (self.tensor and name in SLICED_AXES and self.tensor.rank)
            if (
                name.endswith(("stem.0.weight", "0.0.weight", "head.weight"))
                and holds
                and 0 in self.ranks
            ):
                parameter.grad()[0, 0] = np.inf
        self.step(watched=False)
        self.summed.clear()
        self.see_weights()

    def join(self, batches, steps, split, clip):
        if not self.may_idle() or self.fresh or self.current.recipe["part"] != "all":
            return
        if self.has_sharded_table:  # join() refuses a step in two halves then
            split = clip = None
            if self.current.recipe["subclass"] in ("step", "_allreduce_grads"):
                return
        self.zero_grad()
        self.summed.clear()
        with kvstore_hvd.join(self.current.trainer) if self.kv else contextlib.nullcontext():
            for index in range(max(steps[rank] for rank in self.ranks)):
                batch = batches[index]
                sizes = [max(1, n) * (index < last) for n, last in zip(batch["sizes"], steps)]
                self.record(batch, sizes)()
                self.step(split, clip=clip, watched=False)
                self.zero_grad()
                self.summed.clear()
        self.current.has_state = True
        self.sizes = [1] * self.replicas
        self.see_weights()

    # Gradients

    def zero_grad(self):
        if self.has_shards:
            (self.whole if MXNET_2 else self.whole.collect_params()).zero_grad()
            return
        for name in self.trainable() if self.shapes_known else []:
            if self.is_sparse(name):
                continue
            for gradient in self.parameters[name].list_grad():
                gradient[:] = 0

    def request_gradient(self, name, request):
        parameter = self.parameters[name]
        before = parameter.grad_req
        # MXNet cannot add to a sparse gradient.
        parameter.grad_req = "write" if request == "add" and self.is_sparse(name) else request
        if parameter.grad_req != before:
            self.forget_gradients([name])

    def set_grad_req(self, request):
        self.request = request
        for name in self.trainable():
            self.request_gradient(name, request)

    def freeze(self, layer, frozen):
        """Whole layers only: MXNet's Dense leaves the bias's gradient unwritten otherwise."""
        for name in self.layer(layer):
            self.request_gradient(name, "null" if frozen else self.request)

    def keep_views(self):
        for name in self.layer("head") if self.shapes_known else []:
            self.views[name] = self.parameters[name].list_grad()[0].as_nd_ndarray().reshape(-1)

    # Weights

    def edit(self, layer, how):
        for name, parameter in self.layer(layer).items() if self.shapes_known else []:
            if how == "set_data":
                shape = (WORDS, parameter.shape[1]) if self.is_sharded(name) else parameter.shape
                values = np.random.default_rng(len(name)).uniform(0.05, 0.3, shape)
                parameter.set_data(array(values, self.dtype))
            elif self.has_shards:
                parameter.set_data(parameter.data() * 0.75)
            else:
                for copy in parameter.list_data():
                    copy *= 0.75

    def reinitialize(self, layer):
        """Each rank draws its own values, and rank 0's must win."""
        if self.shapes_known:
            for parameter in self.layer(layer).values():
                parameter.initialize(None, self.devices(), force_reinit=True)
            self.forget_gradients(self.layer(layer))
            self.replicas_agree = False

    def reset_ctx(self, first):
        # MXNet's Trainer looks for its first contexts until it has been used.
        if all(training.has_state for training in self.trainings):
            self.contexts = devices(first, len(self.contexts))
        for parameter in self.parameters.values():
            parameter.reset_ctx(self.devices())
        if self.graph_options.get("static_shape"):  # it would notice only with the next new shape
            self.hybridize(**self.graph_options)
        self.forget_gradients(self.parameters)

    def cast(self, dtype):
        self.net.cast(dtype)
        self.forget_gradients(self.parameters)
        if dtype != self.dtype:
            self.dtype, self.saved = dtype, None
            for training in self.trainings:
                recipe = training.recipe
                stateless = recipe["optimizer"] == "sgd" and not recipe["settings"]["momentum"]
                if training.has_state and not stateless:  # MXNet does not convert the state
                    self.renew(training)

    def hybridize(self, **options):
        self.graph_options = options
        self.net.hybridize(**options)

    # Trainers

    def new_trainer(self, **recipe):
        names = list(self.layer("" if recipe["part"] == "all" else recipe["part"]))
        self.current = Training(None, recipe, names)
        self.renew(self.current)
        self.trainings.append(self.current)

    def renew(self, training):
        held = [self.parameters[name] for name in training.names]
        recipe = {**training.recipe, "sharded": False} if self.twin == "plain" else training.recipe
        training.trainer, training.has_state = make_trainer(recipe, held, self.kv), False
        if self.model.get("loss_scaling"):
            scale_losses(training.trainer)

    def use_trainer(self, index):
        self.current = self.trainings[index % len(self.trainings)]

    def set_rate(self, rate):
        # Some rules divide by the rate.
        if not self.current.recipe["schedule"]:
            divides = self.current.recipe["optimizer"] in ("ftml", "ftrl", "lars")
            self.current.trainer.set_learning_rate(rate or 0.03 * divides)

    def set_multipliers(self, layer, lr, wd):
        for parameter in self.layer(layer).values():
            parameter.lr_mult, parameter.wd_mult = lr or 2, wd

    # Files

    def save(self, what, **options):
        if not self.shapes_known or (what != "states" and not self.replicas_agree):
            return
        if what == "checkpoint":  # MXNet's files hold no gradients, so `stop` tests those
            if self.fresh & set(self.current.names):
                return
            self.zero_grad()
        self.saved, trainer = (what, self.current), self.current.trainer
        if what == "checkpoint" and self.kv:
            folder = self.folder_of(self.current)
            checkpoint.save(folder, self.whole, trainer, kvstore=self.all_ranks(), **options)
            return
        if what != "states":
            self.net.save_parameters(self.own_file("parameters"))
        if what != "parameters":
            trainer.save_states(self.own_file("states"))

    def load(self, fresh):
        """With `fresh`, into a new Trainer of the other mode."""
        if not self.saved:
            return
        what, training = self.saved
        if what != "parameters":
            if fresh:
                training.recipe = {**training.recipe, "sharded": not training.recipe["sharded"]}
                self.renew(training)
            self.current, training.has_state = training, True
        if what == "checkpoint":
            self.zero_grad()
            for account in (self.fresh, self.everywhere, self.summed):
                account.difference_update(training.names)
            for name in [] if self.kv else training.names:
                for data in self.parameters[name]._data:
                    data._fresh_grad = False
        if what == "checkpoint" and self.kv:
            multipliers = {one: (one.lr_mult, one.wd_mult) for one in self.parameters.values()}
            folder = self.folder_of(training)
            checkpoint.load(folder, self.whole, training.trainer, kvstore=self.all_ranks())
            for parameter, values in multipliers.items():  # as MXNet's files leave them
                parameter.lr_mult, parameter.wd_mult = values
            return
        if what != "states":
            self.net.load_parameters(self.own_file("parameters"), self.devices())
        if what != "parameters":
            training.trainer.load_states(self.own_file("states"))

    def folder_of(self, training):
        return self.folder / f"checkpoint{self.trainings.index(training)}"

    def stop(self, background):
        """Saves a checkpoint, makes everything anew as a restarted script would, and loads it."""
        if not (self.shapes_known and self.replicas_agree):
            return
        # A gradient that a step has used, and that the next pass overwrites, need not be kept.
        for name in self.trainable():
            parameter = self.parameters[name]
            if parameter.grad_req != "write" or name in self.fresh:
                continue
            if self.is_sparse(name):
                parameter.zero_grad()
            else:  # MXNet 2.0's method refuses its own arrays
                for gradient in parameter.list_grad():
                    gradient[:] = 0
        self.views = {}
        # A save gives a GPU's generator a new seed, so there the run that goes on saves too.
        goes_on = self.twin == "unstopped"
        if not self.kv or (goes_on and not is_gpu(mx.current_context())):
            return

        def everything():
            trainers = [training.trainer for training in self.trainings]
            return self.folder / ("went on" if goes_on else "stopped"), self.whole, trainers

        later = background and not goes_on
        checkpoint.save(*everything(), kvstore=self.all_ranks(), background=later)
        if goes_on:
            return
        self.rebuild()
        mx.random.seed(0)
        checkpoint.load(*everything(), kvstore=self.all_ranks())

    def rebuild(self):
        """With the settings that the script has made, and nothing that it has learned."""
        net, held = self.net, self.parameters
        self.model = {**self.model, "dtype": self.dtype}
        self.build(self.program.seed + 1)
        for name, parameter in self.parameters.items():
            parameter.lr_mult, parameter.wd_mult = held[name].lr_mult, held[name].wd_mult
            parameter.init = held[name].init  # for `reinitialize`
            if self.whole is self.net:  # a Pipeline sets it itself
                parameter.grad_req = held[name].grad_req
        for new, old in zip(self.net.middle_extras, net.middle_extras):
            new.state = old.state
        self.net.hybridize(**self.graph_options)
        for training in self.trainings:
            has_state = training.has_state
            self.renew(training)
            training.has_state = has_state

    def all_ranks(self):
        return self.mesh.world if self.mesh else None

    def own_file(self, kind):
        return str(self.folder / f"{kind}.{self.own_name}")
