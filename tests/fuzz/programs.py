"""Draws a program from a seed, as plain data.

Any part of a program's actions is a program too, since the interpreter adapts each action to what
came before. That keeps both drawing and shrinking simple.
"""

import json
import random
from pathlib import Path
from typing import NamedTuple

import mxnet as mx
from kit import MXNET_2

from fuzz.blocks import EXTRAS

# None leaves an option unset.
STORE_OPTIONS = {
    "average": [None, None, True],
    "bucket_bytes": [None, 4, 64, 256, 512, 1024, 4096],
    "check_every": [None, None, None, 1],
    "reduce_scatter": [None, False, True],
    "shared_memory": [None, None, None, False],
}

# MXNet has these for float32 only.
FLOAT32_STEMS = ["convs", "convs", "rnn", "lstm", "gru", "cell"]
SPARSE_STEMS = [] if MXNET_2 else ["sparse", "row_sparse"]

# The first value of each is the plainest, which shrinking tries.
MODEL_OPTIONS = {
    "stem": (["dense"] * 3 + ["conv", "embedding", *SPARSE_STEMS]) * 2 + FLOAT32_STEMS,
    "middle": [None, "dense", "shared", "tied", "parallel", "batch_norm"],
    # With any of these, one process is no oracle. The BatchNorm in the middle is synchronized.
    "noise": [[]] * 9 + [["dropout"], ["batch_norm"], ["batch_norm", "dropout"]],
    "extras": [[]],  # drawn with sharded weights
    "width": [3, 6, 9, 17, 33],
    "branch": [False, True],
    "deferred": [False, False, True],
    "contexts": [1, 1, 1, 1, 2],
    "dtype": ["float32"] * 4 + ["float64"],
}
PLAINEST_MODEL = {name: values[0] for name, values in MODEL_OPTIONS.items()}

# A large epsilon keeps the rules that divide by a gradient's size from amplifying its rounding.
EPSILON = {"epsilon": [1e-2]}
OLD_EPSILON = EPSILON if MXNET_2 else {"eps": [1e-2]}
MOMENTUM = {"momentum": [0.0, 0.9]}
OPTIMIZERS = {
    "adabelief": EPSILON,
    "adadelta": EPSILON,
    "adagrad": OLD_EPSILON,
    "adam": {**EPSILON, "beta1": [0.9, 0.5]},
    "adamax": {},
    "adamw": EPSILON,
    "dcasgd": MOMENTUM if MXNET_2 else {},  # with momentum, MXNet 1.9's raises
    "ftml": EPSILON,
    "ftrl": {},
    "lamb": EPSILON,
    "lans": EPSILON,
    "lars": {**MOMENTUM, "eta": [0.1]},
    "lbsgd": MOMENTUM,
    "nadam": EPSILON,
    "nag": MOMENTUM,
    "rmsprop": {**EPSILON, "centered": [False, True]},
    "sgd": MOMENTUM,
    "signum": MOMENTUM,
}
COMMON_SETTINGS = {
    "learning_rate": [0.01, 0.05],
    "wd": [None, 0.05],
    "clip_gradient": [None, None, 0.2],
    "rescale_grad": [None, None, 0.5],
}
STEP_OPTIONS = {
    "clip": [None] * 6 + ["gluon", "ours"],  # whose function is called before the step
    "split": [None, None, "plain", "clip"],
    "strict": [None, True],
    "total": [None, True],
}
SPARSE_OPTIMIZERS = {"sgd", "adam", "adagrad", "ftrl"}
OWN_GRADIENT_CODE = "_allreduce_grads", "_update"
# These need a gradient's or a weight's own array, or a rank that makes no pass.
NOT_FOR_SHARDED_WEIGHTS = {"keep_views", "join", "overflow"}
NEED_WHOLE_MODEL = {"lbsgd", "nadam"}

MESH_ACTIONS = {"train", "backward", "infer", "set_rate", "new_trainer", "use_trainer", "save"}
MESH_ACTIONS |= {"load", "hybridize", "overflow"}
# MXNet allows a row_sparse weight one Trainer, and no array of it to edit or convert.
NOT_FOR_SPARSE_WEIGHTS = {"new_trainer", "edit", "reinitialize", "reset_ctx", "freeze"}


class Program(NamedTuple):
    """An action is the name of a method of the interpreter, and its arguments.

    A `twin` is a second run on the ranks that must equal the first. The "unstopped" one skips each
    `stop`, "recompute" turns that setting of a Pipeline round, and "plain" shards nothing and sums
    the other way.
    """

    seed: int
    model: dict
    store: dict
    mesh: dict
    trainer: dict
    actions: list
    twin: str = ""

    def __str__(self):
        lines = [
            f"{name} = {value!r}" for name, value in self._asdict().items() if name != "actions"
        ]
        for name, arguments in self.actions:
            lines.append(f"{name}({', '.join(f'{k}={v!r}' for k, v in arguments.items())})")
        return "\n".join(f"    {line}" for line in lines)


def draw(seed, ranks, sharded_weights=None):
    """With `sharded_weights` True the program has them, and with False it has not."""
    return Drawing(seed, ranks, sharded_weights).program()


def stored():
    """Programs for 2 ranks that once found a fault, by name."""
    file = Path(__file__).with_name(f"stored-mxnet{1 + MXNET_2}.json")
    return {
        name: Program(**{**fields, "model": {**PLAINEST_MODEL, **fields["model"]}})
        for name, fields in json.loads(file.read_text()).items()
    }


class Drawing:
    """The choices for one program. Later ones depend on the model and the mesh."""

    def __init__(self, seed, ranks, sharded_weights):
        self.seed, self.random = seed, random.Random(seed)
        self.mesh = self.draw_mesh(ranks)
        if sharded_weights and self.mesh.get("data") == 1:
            self.mesh = {}
        self.replicas = self.mesh.get("data", ranks)
        self.model = self.draw_model()
        by_chance = self.flag(0.4 if self.mesh.get("data", 1) > 1 else 0 if self.mesh else 0.1)
        if by_chance if sharded_weights is None else sharded_weights:
            self.shard_weights()
        elif seed % (2 if self.mesh else 9) == 0:
            self.shard_table()

    def pick(self, *values):
        return self.random.choice(values)

    def flag(self, chance=0.5):
        return self.random.random() < chance

    def options(self, table):
        drawn = {name: self.pick(*values) for name, values in table.items()}
        return {name: value for name, value in drawn.items() if value is not None}

    def program(self):
        store = {} if self.mesh else self.options(STORE_OPTIONS)
        if self.model.get("sharded_weights"):
            store.pop("reduce_scatter", None)
        trainer, kinds = self.trainer("all"), self.kinds()
        # A few kinds in each program meet each other more often than all kinds in all would.
        names = self.random.sample(sorted(kinds), 4)
        names += ["load"] * ("save" in names) + ["save"] * ("load" in names)
        names += ["use_trainer"] * ("new_trainer" in names) + ["train"] * 2
        chosen = [*self.random.choices(names, k=self.random.randint(2, 7)), "train"]
        actions = [(name, kinds[name]()) for name in chosen]
        twin = self.twin()
        if twin == "unstopped":
            actions = self.with_stop(actions, kinds)
        return Program(self.seed, self.model, store, self.mesh, trainer, actions, twin)

    def twin(self):
        twins = ["unstopped"]
        if self.mesh.get("pipeline", 1) > 1:
            twins += ["recompute"] * 2
        if self.model["noise"]:
            return self.pick(*twins, "plain")
        return self.pick(*twins) if self.flag(0.15) else ""

    def with_stop(self, actions, kinds):
        """After a step, or between a backward pass and its step, or between two that add up."""
        stop = ("stop", {"background": self.flag(0.3)})
        # MXNet counts updates for each device, and a checkpoint holds one count for a weight.
        actions = [(name, {"first": 0} if name == "reset_ctx" else one) for name, one in actions]
        backward = ("backward", kinds["backward"]())
        ways = [[stop], [stop], [backward, stop, ("step", self.step())]]
        if not self.mesh:
            ways += [[("set_grad_req", {"request": "add"}), backward, stop]] * 2
        place = self.random.randrange(len(actions))
        before = [("train", kinds["train"]()), *actions[:place]]
        return [*before, *self.pick(*ways), *actions[place:]]

    def draw_mesh(self, ranks):
        grids = [
            {"data": ranks // (tensor * pipeline), "tensor": tensor, "pipeline": pipeline}
            for tensor in (1, 2, 3)
            for pipeline in (1, 2, 3)
            if tensor * pipeline > 1 and ranks % (tensor * pipeline) == 0
        ]
        return self.pick(*grids) if grids and self.flag(0.08) else {}

    def draw_model(self):
        model = {name: self.pick(*values) for name, values in MODEL_OPTIONS.items()}
        if self.mesh:
            stages = {"microbatches": [1, 2, 3, 5], "schedule": ["1f1b", "gpipe", "interleaved"]}
            stages = self.options({**stages, "recompute": [False, True]})
            own = {"middle": "sliced", "stages": stages, "loss_scaling": self.flag(0.3)}
            noise = self.pick(model["noise"], ["dropout"], ["batch_norm", "dropout"], [])
            return {**PLAINEST_MODEL, "width": model["width"], "noise": noise, **own}
        if model["stem"] in FLOAT32_STEMS:
            model["dtype"] = "float32"
        if model["middle"] == "batch_norm" or model["stem"] == "row_sparse":
            model["contexts"] = 1
        if model["stem"] == "row_sparse":
            model["deferred"] = False
        return model

    def shard_weights(self):
        """Each rank then has one device. A Pipeline passes only arrays from block to block."""
        stem = "dense" if self.model["stem"] in SPARSE_STEMS else self.model["stem"]
        extras = [] if self.mesh else self.random.sample(sorted(EXTRAS), self.pick(0, 1, 2, 3))
        branch = "routed" in extras or (self.model["branch"] and self.flag())
        self.model.update(sharded_weights=True, stem=stem, extras=extras, branch=branch, contexts=1)

    def shard_table(self):
        """A Pipeline refuses one, and `overflow` cannot write into its sparse gradient."""
        if self.mesh.get("pipeline", 1) == 1 and not self.model.get("loss_scaling"):
            self.model.update(stem="sharded_sparse", contexts=1)

    def optimizer(self):
        names = set(OPTIMIZERS) & set(mx.optimizer.Optimizer.opt_registry)
        sparse = "sparse" in self.model["stem"]
        if sparse:
            names &= SPARSE_OPTIMIZERS
        if self.model["stem"] == "row_sparse":
            names -= {"ftrl"}  # it is lazy only for such a weight, and the one process's is dense
        if self.mesh:
            names -= NEED_WHOLE_MODEL
        plain = self.model["stem"] in ("dense", "conv") and not self.model["noise"]
        if not plain or self.model["middle"] == "batch_norm":
            names -= {"adamax", "signum"}  # they have no epsilon, and some gradients here are zero
        name = self.pick("sgd", "adam") if self.flag(0.4) else self.pick(*sorted(names))
        settings = self.options({**COMMON_SETTINGS, **OPTIMIZERS[name]})
        if name == "lars" and self.mesh.get("pipeline", 1) > 1 and not MXNET_2:
            settings["momentum_correction"] = False  # it reaches only a Trainer's first tensors
        if sparse and name in ("sgd", "adam"):
            lazy = self.model["stem"] == "row_sparse" or self.flag()
            settings["lazy_update"] = lazy
        if sparse and name == "adagrad":
            settings.pop("wd", None)  # MXNet's sparse AdaGrad has no decay
        return name, settings

    def trainer(self, part):
        (optimizer, settings), whole = self.optimizer(), self.model.get("sharded_weights")
        return {
            "optimizer": optimizer,
            "settings": settings,
            "schedule": self.pick(None, None, "factor", "cosine"),
            "sharded": self.flag(),
            "subclass": self.pick(*[None] * 9, "step", *[] if whole else OWN_GRADIENT_CODE),
            "part": "all" if whole else part,
        }

    def batch(self):
        uneven = self.flag()
        return {
            "seed": self.random.randrange(1000),
            "sizes": [self.pick(0, 1, 2, 5) if uneven else 3 for _ in range(self.replicas)],
            "branch": [self.model["branch"] and self.flag() for _ in range(self.replicas)],
            "apart": self.seed % 5 in (0, 3) and not self.mesh and self.flag(),
        }

    def step(self):
        return self.options(STEP_OPTIONS)

    def kinds(self):
        pick, flag = self.pick, self.flag

        def layer():
            return pick("stem", "middle", "branch")

        kinds = {
            "train": lambda: {"batch": self.batch(), **self.step(), "zero": flag(0.7)},
            "backward": lambda: {"batch": self.batch()},
            "step": self.step,
            "allreduce_grads": dict,
            "overflow": lambda: {"batch": self.batch(), "layer": pick("stem", "middle", "head")},
            "two_graphs": lambda: {"batches": [self.batch(), self.batch()], "step": flag()},
            "set_grad_req": lambda: {"request": pick("add", "add", "write")},
            "zero_grad": dict,
            "keep_views": dict,
            "freeze": lambda: {"layer": layer(), "frozen": flag(0.6)},
            "edit": lambda: {"layer": pick(layer(), "head"), "how": pick("set_data", "in_place")},
            "reinitialize": lambda: {"layer": pick(layer(), "head")},
            "reset_ctx": lambda: {"first": pick(0, 0, 2)},
            "cast": lambda: {"dtype": pick("float32", "float64")},
            "hybridize": lambda: pick(
                {},
                {"active": False},
                {"static_alloc": True},
                {"static_alloc": True, "static_shape": True},
            ),
            "infer": dict,
            "set_rate": lambda: {"rate": pick(0.0, 0.02, 0.04)},
            "set_multipliers": lambda: {"layer": layer(), "lr": pick(0, 0.5), "wd": pick(0, 2)},
            "new_trainer": lambda: self.trainer(
                "all" if self.mesh else pick("all", "all", "stem", "head")
            ),
            "use_trainer": lambda: {"index": pick(0, 1, 2)},
            "save": lambda: {
                "what": pick(*self.stored()),
                "background": flag(),
                "keep": pick(None, 2),
            },
            "load": lambda: {"fresh": self.model["stem"] != "row_sparse" and flag()},
            "join": lambda: {
                "batches": [self.batch() for _ in range(3)],
                "steps": [pick(0, 1, 2, 3) for _ in range(self.replicas)],
                "split": pick(None, None, "clip"),
                "clip": pick(*STEP_OPTIONS["clip"]),
            },
        }
        return {name: kind for name, kind in kinds.items() if self.allows(name)}

    def stored(self):
        if self.mesh:
            return ["checkpoint"]
        weights = [] if self.model["stem"] == "row_sparse" else ["parameters"]
        return ["checkpoint", "states", *weights]

    def allows(self, action):
        stem = self.model["stem"]
        # A checkpoint restores the loss scale, and the one process's files do not.
        if action in (("save", "load") if self.model.get("loss_scaling") else ("overflow",)):
            return False
        if self.model.get("sharded_weights") and action in NOT_FOR_SHARDED_WEIGHTS:
            return False
        if self.mesh:
            return action in MESH_ACTIONS
        if stem == "row_sparse" and action in NOT_FOR_SPARSE_WEIGHTS:
            return False
        if action == "cast":
            return stem in ("dense", "conv")  # Embedding's operator keeps its first type
        if action == "two_graphs" and "batch_norm" in self.model["noise"]:
            return False
        if action in ("join", "two_graphs"):  # MXNet's BatchNorm fails in the second graph
            return self.model["middle"] != "batch_norm"
        # With several devices MXNet itself sums a summed gradient again.
        return action != "allreduce_grads" or self.model["contexts"] == 1
