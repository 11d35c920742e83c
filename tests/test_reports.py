"""The table and the trace that a job leaves."""

import json
import re

import pytest
from harness.launch import launch
from harness.table import JOBS

pytestmark = pytest.mark.once
JOB = """
import sys, time, kvstore_hvd
from kit import Side, mlp
kv = kvstore_hvd.create()
side = Side(kv)
net = side.start(mlp())
trainer = side.trainer(net, sys.argv[1])
for step in range(10):
    time.sleep(0.3 * (kv.rank == 1))
    side.train(net, trainer, 1)
stats = kv.stats()
assert stats["sum_seconds"] > 0 < stats["update_seconds"], stats
assert kv.rank == 1 or stats["wait_seconds"] + stats["sum_seconds"] > 2, stats
pipeline = kvstore_hvd.Pipeline(list(mlp()), lambda a, b: (a - b) ** 2, kvstore=kv, microbatches=2)
pipeline.initialize()
pipeline.forward_backward(*Side(kv, alone=True).batch(0))
"""


@pytest.mark.parametrize(
    ("way", "optimizer"), [(JOBS[0], "adam"), (JOBS[1], "ftml")], ids=["fused", "by Horovod"]
)
def test_the_slow_rank_is_named_and_the_trace_has_all_ranks(tmp_path, way, optimizer):
    file = tmp_path / "a trace.json"
    env = {**way.env, "KVSTORE_HVD_STATS": " Yes", "KVSTORE_HVD_TRACE": str(file)}
    output = launch(way.ranks, "-c", JOB, optimizer, env=env).check()
    assert re.findall(r"^ +(\d) +10 ", output, re.MULTILINE) == [*map(str, range(way.ranks))]
    assert "The others waited for rank 1," in output
    assert "--balance" in output
    bars = [bar for bar in json.loads(file.read_text())["traceEvents"] if bar["ph"] == "X"]
    for rank in range(way.ranks):
        own = [bar for bar in bars if bar["pid"] == rank + 1]
        assert sum(bar["cat"] == "steps" for bar in own) == 10
        assert sum("trainer 0.bucket0" in bar["name"] for bar in own) == 10
        assert sum(bar["cat"] == f"stage {rank}" for bar in own) == 4
    bars.sort(key=lambda bar: (bar["tid"], bar["ts"]))
    for bar, following in zip(bars, bars[1:]):
        assert bar["tid"] != following["tid"] or bar["ts"] + bar["dur"] <= following["ts"] + 0.01
