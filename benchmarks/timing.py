"""Runs in each rank: timing.py CONTENDER RESULT_FILE MEASURE/WORKLOAD/OPTIMIZER...

step      a whole training step
update    `trainer.step` alone, after the backward pass has ended
sync      summing the gradients
pass      forward and backward, with the store idle
sum       one array, whose size in bytes stands in place of the workload
"""

import gc
import json
import sys
import time

import mxnet as mx
import numpy as np
import workloads
from contenders import CONTENDERS, BareMpi


def run_times(contender, action, count, prepare=None):
    """In milliseconds, after one run to warm up."""
    times = []
    contender.barrier()
    for _ in range(count + 1):
        if prepare:
            prepare()
            mx.nd.waitall()
            contender.barrier()
        start = time.perf_counter()
        action()
        mx.nd.waitall()
        times.append(1000 * (time.perf_counter() - start))
    return times[1:]


def time_sum(contender, size):
    values = np.zeros(size // 4, "float32")
    array = values if isinstance(contender, BareMpi) else mx.nd.array(values)
    count = 200 if size < 1e6 else 20 if size < 5e7 else 4
    return {"times": run_times(contender, lambda: contender.sum(array), count)}


def time_training(contender, measure, workload, optimizer):
    net, x, y = workloads.build(workload, contender.rank)
    trained = [p for p in net.collect_params().values() if p.grad_req != "null"]
    size = sum(4 * p.data().size for p in trained)
    if isinstance(contender, BareMpi):
        return time_sum(contender, size)
    settings = workloads.OPTIMIZERS[optimizer]
    trainer = contender.trainer(net.collect_params(), optimizer, settings, measure == "sync")
    loss_of = mx.gluon.loss.SoftmaxCrossEntropyLoss()
    loss_of.hybridize()

    def passes():
        with mx.autograd.record():
            loss = loss_of(net(x), y)
        loss.backward()

    def update():
        trainer.step(len(x) * contender.scale)

    def step():
        passes()
        update()

    def sample():
        """Of every tensor; of a table, the rows that rank 0 touches."""
        arrays = [p.data() for p in trained]
        if "table" in workload:
            arrays = [a.take(x) if len(a) > 4096 else a for a in arrays]
        return np.concatenate([a.asnumpy().reshape(-1)[:: a.size // 20 + 1] for a in arrays])

    before = sample()
    step()
    change = (sample() - before).tolist()
    step()
    action, prepare = {
        "step": (step, None),
        "update": (update, passes),
        "sync": (trainer.allreduce_grads, passes),
        "pass": (passes, None),
    }[measure]
    count = 300 if workload == "mlp" else 25 if size < 2e7 or "sparse" in workload else 7
    sent = contender.bytes_sent()
    times = run_times(contender, action, count, prepare)
    sent = (contender.bytes_sent() - sent) / (count + 1)
    return {"times": times, "change": change, "bytes": size, "sent": sent}


def main():
    contender = CONTENDERS[sys.argv[1]]()
    results = {}
    for case in sys.argv[3:]:
        measure, workload, optimizer = case.split("/")
        if measure == "sum":
            results[case] = time_sum(contender, int(workload))
        else:
            results[case] = time_training(contender, measure, workload, optimizer)
        gc.collect()
    contender.barrier()
    if contender.rank == 0:
        with open(sys.argv[2], "w") as file:
            json.dump(results, file)


if __name__ == "__main__":
    main()
