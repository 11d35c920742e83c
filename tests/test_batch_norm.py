"""The compiled BatchNorm for every node of the process, as under `--split`, and at a job's end."""

import pytest
from harness.launch import launch


def test_uneven_parts_equal_the_whole_and_a_missing_rank_is_named():
    job = launch(3, "tests/jobs/batch_norm.py", timeout=120)
    assert "all equal" in job.output, job.output
    assert "Rank 1 has ended without reaching a BatchNorm over several ranks" in job.output
    assert job.status != 0 and not job.survivors


@pytest.mark.once
def test_a_rank_may_end_before_its_engine_has_come_to_the_operator():
    """Without shared memory, where the operator's sum is counted like any other collective."""
    code = """
import time, mxnet as mx, kvstore_hvd
from kit import Side
kv = kvstore_hvd.create(shared_memory=False)
class Late(mx.operator.CustomOp):
    def forward(self, is_train, req, in_data, out_data, aux):
        time.sleep(3 * kv.rank)
        self.assign(out_data[0], req[0], in_data[0])
@mx.operator.register("late")
class Properties(mx.operator.CustomOpProp):
    def create_operator(self, *_):
        return Late()
layer = Side(kv).start(kvstore_hvd.nn.SyncBatchNorm(in_channels=2, kvstore=kv))
with mx.autograd.train_mode():
    layer(mx.nd.ones((2, 2)))
    layer(mx.nd.Custom(mx.nd.ones((2, 2)), op_type="late"))
"""
    launch(2, "-c", code, timeout=60).check()
