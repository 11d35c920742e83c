"""The models and the modes, and which go together. It needs no MXNet, so jobs start sooner."""

from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

MXNET_2 = version("mxnet").startswith("2.")
# `make zoo` installs GluonNLP and GluonCV here.
TOOLKITS = Path(__file__).resolve().parents[2] / ".venv-zoo"


class Model(NamedTuple):
    """`size` is an image's side, or a text's length. `samples` is one rank's batch."""

    name: str
    kind: str
    size: int
    samples: int = 2
    dropout: bool = False

    @property
    def rate(self):
        """Large enough for a step to stand well above the weights' last bit."""
        return 2.0 if self.kind == "recurrent" else 2**-8

    @property
    def needs_toolkit(self):
        return self.kind in ("bert", "detector")


# The smallest member of each family, on about the smallest input that it takes. Neighbours share
# a job, and all their checkpoints lie on the disk at once, so the large ones stand apart.
MODELS = [
    Model("resnet18_v1", "vision", 33),
    Model("mobilenet0.25", "vision", 33),
    Model("squeezenet1.1", "vision", 211, samples=1, dropout=True),
    Model("lstm", "recurrent", 5, dropout=True),
    Model("vgg11", "vision", 32, dropout=True),
    Model("densenet121", "vision", 221, samples=1),
    Model("gru", "recurrent", 5, dropout=True),
    Model("rnn", "recurrent", 5),
    Model("alexnet", "vision", 63, dropout=True),
    Model("resnet18_v2", "vision", 33),
    Model("mobilenetv2_0.25", "vision", 33),
    Model("cells", "recurrent", 5, dropout=True),
    Model("inceptionv3", "vision", 299, samples=1, dropout=True),
    Model("bert", "bert", 8, dropout=True),
    Model("ssd", "detector", 65),
]

MODES = [
    "shared-memory",
    "horovod",
    "sharded-optimizer",
    "reduce-scatter",
    "sharded-weights",
    "module",
    "pipeline",
    "pipeline-recompute",
    "pipeline-no-dropout",
]


class Trial(NamedTuple):
    """One model in one mode."""

    model: Model
    mode: str
    hybridized: bool

    def __str__(self):
        return f"{self.model.name} {self.mode}{' hybridized' if self.hybridized else ''}"

    @property
    def staged(self):
        return self.mode.startswith("pipeline")

    @property
    def dropout(self):
        return self.model.dropout and self.mode != "pipeline-no-dropout"

    @property
    def applies(self):
        if self.model.needs_toolkit and (MXNET_2 or self.staged):  # they are no sequences
            return False
        if self.mode == "module":
            return self.hybridized and not MXNET_2
        if self.mode == "pipeline-no-dropout":
            return self.hybridized and self.model.dropout
        return True


_ALL = [Trial(model, mode, graph) for model in MODELS for graph in (False, True) for mode in MODES]
TRIALS = {str(trial): trial for trial in _ALL if trial.applies}
