"""Outside references: PyTorch's DistributedDataParallel on Gloo, summing tensors of the same
sizes, and its FSDP on the dense model of large_model.py. It answers jobs.py as worker.py does, in
an environment that needs no MXNet."""

import contextlib
import os
import resource
import sys
import time
from multiprocessing.connection import Client

import torch
from torch import distributed
from torch.distributed.fsdp import fully_shard


class Tensors(torch.nn.Module):
    def __init__(self, sizes):
        super().__init__()
        self.all = torch.nn.ParameterList(torch.zeros(size) for size in sizes)

    def forward(self, scale):
        return sum(tensor.sum() for tensor in self.all) * scale


class Worker:
    def prepare(self, _measure, sizes, _optimizer):
        self.model = torch.nn.parallel.DistributedDataParallel(Tensors(sizes))
        return {"bytes": 4 * sum(sizes)}

    def time(self, count):
        """It sums inside the backward pass, so this is what the sum adds to one."""
        start = time.perf_counter()
        times = [self._backward(True) - self._backward(False) for _ in range(count + 1)]
        lap = 1000 * (time.perf_counter() - start) / len(times)
        return {"times": times[1:], "lap": lap, "sent": 0}

    def _backward(self, sums):
        with contextlib.nullcontext() if sums else self.model.no_sync():
            loss = self.model(1)
            distributed.barrier()
            start = time.perf_counter()
            loss.backward()
        return 1000 * (time.perf_counter() - start)


class FsdpWorker:
    def prepare(self, _measure, model, _optimizer=None):
        mesh, net = distributed.init_device_mesh("cpu", (distributed.get_world_size(),)), []
        for _ in range(24):  # each is sharded as soon as it is made, which keeps the peak low
            block = torch.nn.Sequential(torch.nn.Linear(2048, 2048), torch.nn.Tanh())
            net.append(fully_shard(block, mesh=mesh))
        self.net = fully_shard(torch.nn.Sequential(*net), mesh=mesh)
        self.optimizer = torch.optim.Adam(self.net.parameters(), 1e-5, fused=True)
        self.x, self.y = torch.randn(2, int(model.split()[1]), 2048)
        return {}

    def time(self, count):
        distributed.barrier()
        times = [self._step() for _ in range(count + 1)]
        return {"times": times[1:], "lap": times[-1], "sent": 0}

    def large_model_memory(self, model, _cap):
        with open("/proc/self/statm") as pages:
            idle = int(pages.read().split()[1]) * resource.getpagesize()
        self.prepare("large model", model)
        self.time(1)
        return {"peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - idle}

    def _step(self):
        start = time.perf_counter()
        torch.nn.functional.mse_loss(self.net(self.x), self.y).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return 1000 * (time.perf_counter() - start)


def main():
    socket = sys.argv[2]
    rank, size = (int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE"))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)  # as torchrun does
    distributed.init_process_group("gloo", f"file://{socket}.torch", world_size=size, rank=rank)
    worker = FsdpWorker() if sys.argv[1] == "PyTorch FSDP" else Worker()
    with Client(socket) as connection:
        connection.send((rank, os.getpid()))
        while request := connection.recv():
            connection.send(getattr(worker, request[0])(*request[1:]))


if __name__ == "__main__":
    main()
