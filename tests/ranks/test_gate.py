"""The order in which a gate lets buckets go."""

import queue
import threading
import time

import mxnet as mx
import pytest

from kvstore_hvd.native.gate import Gate

begun, may_end = queue.Queue(), {}


class Turn(mx.operator.CustomOp):
    """Stands where a sum would, and lasts until the test lets it end."""

    def forward(self, is_train, req, in_data, out_data, aux):
        urgency = int(in_data[0].asnumpy()[0])
        begun.put(urgency)
        may_end[urgency].wait(60)


@mx.operator.register("turn")
class TurnProperties(mx.operator.CustomOpProp):
    def create_operator(self, context, shapes, dtypes):
        return Turn()


@pytest.mark.ranks(3)
def test_two_buckets_pass_and_then_the_most_urgent_of_those_that_wait(kv):
    gate = Gate(window=0)

    def send(urgency):
        may_end[urgency], flat = threading.Event(), mx.nd.full(1, urgency)
        flat.wait_to_read()
        with gate.passing(flat, 1, urgency):
            flat += mx.nd.Custom(flat, op_type="turn")

    order = []
    for urgency in 0, 1:
        send(urgency)
        order.append(begun.get(timeout=60))
    for urgency in 3, 2, 5, 4:
        send(urgency)
    time.sleep(0.5)  # nothing shows that a bucket has reached the gate
    assert begun.empty()
    for _ in range(4):
        may_end[order[-1]].set()
        order.append(begun.get(timeout=60))
    for event in may_end.values():
        event.set()
    mx.nd.waitall()
    assert order == [0, 1, 5, 4, 3, 2]
