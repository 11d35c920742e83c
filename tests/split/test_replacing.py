"""`run --replace device` and `--replace local` on a script that was written for one process."""

import pytest
from harness.launch import launcher, run

from kvstore_hvd.cli.replacing import means_split


@pytest.mark.parametrize(
    ("text", "names", "splits"),
    [
        ("import mxnet", ["device"], True),
        ("import gluoncv", ["dist_sync", " Local"], True),
        ("import mxnet", ["dist_sync"], False),
        ("import os, gluonts.mx as forecasting", ["device"], False),
        ("from gluonts.mx.trainer import Trainer", ["device", "local"], False),
        ("from sockeye import train", ["device"], False),
        ("from sockeye.train import main", ["local"], True),
        ("import sockeye.training, gluonts.dataset", ["device"], True),
        ("if False:\n    import gluonts.mx", ["device"], True),
    ],
)
def test_they_mean_split_unless_an_adapter_takes_over(tmp_path, monkeypatch, text, names, splits):
    (script := tmp_path / "train.py").write_text(text)
    assert not means_split(str(script), names)
    monkeypatch.setattr("kvstore_hvd.process.launcher.announced_size", lambda: ("PMI_SIZE", 2))
    assert means_split(str(script), names) == splits


@pytest.mark.once
def test_the_step_is_that_of_one_process(tmp_path):
    (script := tmp_path / "train.py").write_text("""
import sys
import mxnet as mx
new = mx.np.ones if mx.__version__.startswith("2.") else mx.nd.ones
net = mx.gluon.nn.Dense(1, in_units=1, use_bias=False)
net.initialize(mx.init.One())
trainer = mx.gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.25})
with mx.autograd.record():
    loss = net(new((4, 1)))
loss.backward()
trainer.step(4)
assert net.weight.data().asnumpy() == 0.75
assert sys.modules["kvstore_hvd.split.tally"].tally.split == 1
""")
    run(*launcher(2, "mpirun"), "kvstore-hvd", "run", "--replace", "device", script).check()
