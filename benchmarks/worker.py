"""Runs in each rank of a contender's job, and does what jobs.py asks: worker.py CONTENDER SOCKET"""

import functools
import gc
import itertools
import math
import os
import sys
import time
from multiprocessing.connection import Client

import large_model
import model_parallel
import mxnet as mx
import numpy as np
import psutil
import tables
import workloads
from contenders import CONTENDERS, BareMpi

CYCLE_SECONDS = 1.07e-3  # Horovod's, with the time that its thread takes to wake


def link_bytes():
    """What this rank's host has sent, if it is one of our network namespaces."""
    between_hosts = os.getenv("OMPI_MCA_btl_tcp_if_include") == "eth0"  # noqa: SIM112
    return psutil.net_io_counters(pernic=True)["eth0"].bytes_sent if between_hosts else 0


class Training:
    def __init__(self, contender, workload, optimizer, only_sums):
        self.net, self.x, self.y = workloads.build(workload, contender.rank)
        params = self.net.collect_params()
        self.trained = [p for p in params.values() if p.grad_req != "null"]
        self.trainer = contender.trainer(params, *workloads.OPTIMIZERS[optimizer], only_sums)
        self.batch_size = len(self.x) * contender.scale
        # Parameter servers copy the optimizer at a sparse table's first read, before any step.
        self.trainer.optimizer.rescale_grad = self.trainer._scale / self.batch_size
        self.loss = mx.gluon.loss.SoftmaxCrossEntropyLoss()
        self.loss.hybridize()
        self.is_table = "table" in workload
        self.batches = itertools.repeat(self.x)
        if optimizer == "adagrad":  # other rows in each step, or they would stay in the cache
            rows = int(workload.split()[1])
            self.batches = itertools.cycle([(self.x + 1009 * n) % rows for n in range(500)])

    def passes(self):
        with mx.autograd.record():
            loss = self.loss(self.net(next(self.batches)), self.y)
        loss.backward()
        return loss

    def update(self):
        self.trainer.step(self.batch_size)

    def step(self):
        self.passes()
        self.update()

    def step_of_series(self):
        """Waits only for its loss, as a script that logs that does."""
        loss = self.passes()
        self.update()
        loss.wait_to_read()

    def sample(self):
        """Some weights of every tensor; or of a table, from rows that this rank touches."""
        arrays = [self.net[0](self.x)] if self.is_table else [p.data() for p in self.trained]
        return some_values(arrays)


class ModuleTraining:
    """The same model, exported to a symbol and trained by MXNet 1.9's Module."""

    def __init__(self, contender, workload, optimizer):
        net, x, y = workloads.build(workload, contender.rank)
        symbol = mx.sym.SoftmaxOutput(net(mx.sym.var("data")), name="softmax")
        self.module, self.batch = mx.mod.Module(symbol), mx.io.DataBatch([x], [y])
        self.module.bind([("data", x.shape)], [("softmax_label", y.shape)])
        values = {name: param.data() for name, param in net.collect_params().items()}
        self.module.set_params(values, values, allow_extra=True)
        self.trained = [name for name in symbol.list_arguments() if name in values]
        contender.init_optimizer(self.module, *workloads.OPTIMIZERS[optimizer])

    def passes(self):
        self.module.forward_backward(self.batch)

    def step(self):
        self.passes()
        self.module.update()

    def sample(self):
        return some_values(map(self.module.get_params()[0].get, self.trained))


def first_change(run):
    before = run.sample()
    run.step()
    return run.sample() - before


def some_values(arrays):
    return np.concatenate([a.asnumpy().reshape(-1)[:: a.size // 20 + 1] for a in arrays])


class Worker:
    def __init__(self, contender):
        self.contender = contender
        self.action = self.untimed = None
        self.phase = 0

    def prepare(self, measure, workload, optimizer):
        """step: all of it. update: `trainer.step` once the backward pass has ended. sync: summing
        the gradients. pass: forward and backward. sum: one array of `workload` bytes. series:
        steps that may overlap."""
        self.action = self.untimed = None
        self.drains = measure != "series"
        self.staggers = measure in ("sum", "sync", "update")
        gc.collect()
        if measure == "sum":
            return self._prepare_sum(workload)
        if measure == "pipeline":
            schedule = {"plain": None, "interleaved": "interleaved"}.get(workload, "1f1b")
            self.action = model_parallel.pipeline_step(self.contender.kv, 8, schedule)
            return {}
        if measure == "large model":
            self.action = large_model.step(self.contender.kv, workload, self.contender.shards)
            return {}
        if measure in ("batch_norm", "slicing"):
            kind, *numbers = workload.split()
            build = getattr(model_parallel, f"{measure}_step")
            self.action = build(self.contender.kv, kind, *map(int, numbers))
            return {}
        if measure == "module step":
            run = ModuleTraining(self.contender, workload, optimizer)
            self.action = run.step
            return {"change": first_change(run)}
        run = Training(self.contender, workload, optimizer, measure == "sync")
        sizes = [math.prod(p.shape) for p in run.trained]
        size = 4 * sum(sizes)
        if isinstance(self.contender, BareMpi):
            return self._prepare_sum(size)
        change = first_change(run)
        self.action, self.untimed = {
            "step": (run.step, None),
            "series": (run.step_of_series, None),
            "update": (run.update, run.passes),
            "sync": (run.trainer.allreduce_grads, run.passes),
            "pass": (run.passes, None),
        }[measure]
        return {"bytes": size, "tensors": len(sizes), "sizes": sizes, "change": change}

    def time(self, count):
        """In milliseconds. A first run, which warms the caches after a pause, is left out."""
        times, sent = [], self.contender.bytes_sent()
        self.contender.barrier()
        on_link = link_bytes()
        for _ in range(count + 1):
            lap = time.perf_counter()
            if self.untimed:
                self.untimed()
                mx.nd.waitall()
                self.contender.barrier()
            if self.staggers:
                self._stagger()
            start = time.perf_counter()
            self.action()
            if self.drains:
                mx.nd.waitall()
            times.append(1000 * (time.perf_counter() - start))
        last_lap = 1000 * (time.perf_counter() - lap)  # with what is not timed
        mx.nd.waitall()
        return {
            "times": times[1:],
            "lap": last_lap,
            "sent": (self.contender.bytes_sent() - sent) / len(times),
            "on_link": (link_bytes() - on_link) / len(times),
        }

    def traffic(self, contender, workload):
        """Bytes on this rank's link in one sum of the gradients, with all headers."""
        self.contender = CONTENDERS[contender]()
        size = self.prepare("sync", workload, "sgd")["bytes"]
        return {"bytes": size, "on_link": self.time(1)["on_link"]}

    def optimizer_memory(self):
        run = Training(self.contender, "resnet50", "adam", False)
        return model_parallel.optimizer_memory(run)

    def table_memory(self, workload, folder):
        start = functools.partial(Training, self.contender, workload, "adagrad", False)
        return tables.memory(start, folder)

    def parameter_memory(self, axis):
        return model_parallel.parameter_memory(self.contender.kv, axis)

    def activation_memory(self, schedule, microbatches):
        return model_parallel.activation_memory(self.contender.kv, schedule, microbatches)

    def large_model_memory(self, model, cap):
        return large_model.memory(self.contender.kv, model, self.contender.shards, cap)

    def _stagger(self):
        """A barrier or a sum ends at a point of Horovod's cycle that depends on the contender, and
        the wait for the next cycle would be the same in every run. Steps of the golden ratio spread
        the starts evenly over the cycle, as a real backward pass does by chance."""
        self.phase = (self.phase + 0.618034) % 1
        time.sleep(self.phase * CYCLE_SECONDS)

    def _prepare_sum(self, size):
        values = np.zeros(size // 4, "float32")
        array = values if isinstance(self.contender, BareMpi) else mx.nd.array(values)
        self.action = lambda: self.contender.sum(array)
        return {"bytes": size}


def main():
    name, socket = sys.argv[1:]
    worker = Worker(CONTENDERS[name]())
    with Client(socket) as connection:
        connection.send((worker.contender.rank, os.getpid()))
        while request := connection.recv():
            connection.send(getattr(worker, request[0])(*request[1:]))


if __name__ == "__main__":
    main()
