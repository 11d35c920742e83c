"""The ways to distribute a step. Only our own import the plugin."""

import os

import mxnet as mx
from mxnet import gluon


class Alone:
    """No communication, and no Horovod."""

    scale = 2  # times a rank's batch, for `step`
    kv = None

    def __init__(self):
        self.rank = int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["HOROVOD_RANK"])

    def trainer(self, params, optimizer, settings, only_sums):
        return gluon.Trainer(params, optimizer, settings, kvstore=None)

    def init_optimizer(self, module, optimizer, settings):
        module.init_optimizer(self.kv, optimizer, settings)

    def barrier(self):
        pass

    def bytes_sent(self):
        return 0


class PassesAlone(Alone):
    """No sum and no update: the least that a step could take with MXNet's own operators."""

    def trainer(self, params, optimizer, settings, only_sums):
        trainer = super().trainer(params, optimizer, settings, only_sums)
        trainer.step = lambda _batch_size: None
        return trainer


class Ours(Alone):
    def __init__(self, sharded=False, compression=None, shards=False, **options):
        import kvstore_hvd

        self.shards = shards  # its weights, in the suites of large models
        self.kv = kvstore_hvd.create(**options)
        self.rank, self.scale = self.kv.rank, self.kv.num_workers
        self.options = {"update_on_kvstore": sharded, "compression_params": compression}

    def trainer(self, params, optimizer, settings, only_sums):
        return gluon.Trainer(params, optimizer, settings, self.kv, **self.options)

    def barrier(self):
        self.kv.barrier()

    def sum(self, array):
        self.kv.pushpull(array.size, array)

    def bytes_sent(self):
        return self.kv.stats()["bytes_sent"]


class OursToOut(Ours):
    def sum(self, array):
        if getattr(self, "out", None) is None or self.out.shape != array.shape:
            self.out = mx.nd.zeros_like(array)
        self.kv.pushpull(array.size, array, self.out)


class DistributedTrainer(Alone):
    scale = 1  # it averages

    def __init__(self, groups=0, fp16=False, tuned=False):
        import horovod.mxnet as hvd

        if tuned:
            os.environ["KVSTORE_HVD_SHARED_MEMORY"] = "0"  # its gradients are born as MXNet's are
            from kvstore_hvd.process import tuning

            tuning.set_defaults(600)
            with tuning.polite_threads():
                hvd.init()
            own = tuning.Allowance.own()
            self.cores = tuning.CoreShare(own, [own] * 2)
            self.cores.apply(mx.cpu())
        else:
            hvd.init()
        self.hvd, self.rank = hvd, hvd.rank()
        compression = hvd.Compression.fp16 if fp16 else hvd.Compression.none
        self.options = {"num_groups": groups, "compression": compression}
        self.models = 0

    def trainer(self, params, optimizer, settings, only_sums):
        self.models += 1
        prefix = f"model{self.models}."
        return self.hvd.DistributedTrainer(
            params, optimizer, settings, prefix=prefix, **self.options
        )

    def init_optimizer(self, module, optimizer, settings):
        scale = 1 / module.data_shapes[0].shape[0]
        plain = mx.optimizer.create(optimizer, rescale_grad=scale, **settings)
        groups = self.options["num_groups"]
        module.init_optimizer(None, self.hvd.DistributedOptimizer(plain, num_groups=groups))

    def barrier(self):
        self.hvd.allreduce(mx.nd.zeros(1), name="barrier").wait_to_read()

    def sum(self, array):
        self.hvd.allreduce_(array, name=str(array.size), op=self.hvd.Sum)


class Allreduce(DistributedTrainer):
    """Like a pushpull, it leaves a second array with the sum."""

    def sum(self, array):
        self.hvd.allreduce(array, name=str(array.size), op=self.hvd.Sum)


class PerTensor(DistributedTrainer):
    """The obvious store: one allreduce for each key."""

    scale = 2

    def trainer(self, params, optimizer, settings, only_sums):
        hvd = self.hvd

        class Store(mx.kv.KVStoreBase):
            type = "per tensor"
            is_capable = staticmethod(lambda _capability: False)

            def broadcast(self, key, value, out, priority=0):
                """The workloads start with the same weights."""

            def pushpull(self, key, value, out=None, priority=0):
                hvd.allreduce_(value[0], name=f"{prefix}{key}", op=hvd.Sum, priority=priority)

        self.models += 1
        prefix = f"model{self.models}."
        return gluon.Trainer(params, optimizer, settings, Store())


class ParameterServers(Alone):
    """A process can make one such store, for one model."""

    def __init__(self):
        self.kv = mx.kv.create("dist_sync")
        self.rank = self.kv.rank

    def trainer(self, params, optimizer, settings, only_sums):
        return gluon.Trainer(params, optimizer, settings, self.kv, None, not only_sums)

    def barrier(self):
        self.kv._barrier()


class BareMpi(Alone):
    def __init__(self):
        from mpi4py import MPI

        self.mpi, self.rank = MPI, MPI.COMM_WORLD.rank

    def barrier(self):
        self.mpi.COMM_WORLD.Barrier()

    def sum(self, values):
        self.mpi.COMM_WORLD.Allreduce(self.mpi.IN_PLACE, values)


CONTENDERS = {
    "ours": Ours,
    "ours sharded": lambda: Ours(sharded=True),
    "ours by Horovod": lambda: Ours(shared_memory=False),
    "ours with sharded weights": lambda: Ours(shards=True),
    "ours with sharded weights, by Horovod": lambda: Ours(shards=True, shared_memory=False),
    "ours fp16": lambda: Ours(compression={"type": "fp16"}),
    "ours 2bit": lambda: Ours(compression={"type": "2bit"}),
    "ours 1bit": lambda: Ours(compression={"type": "1bit"}),
    "ours powersgd": lambda: Ours(compression={"type": "powersgd"}),
    "ours to out": OursToOut,
    "hvd.allreduce_ tuned": lambda: DistributedTrainer(tuned=True),
    "hvd.allreduce tuned": lambda: Allreduce(tuned=True),
    "hvd": DistributedTrainer,
    "hvd 1 group": lambda: DistributedTrainer(groups=1),
    "hvd fp16": lambda: DistributedTrainer(fp16=True),
    "hvd 1 group fp16": lambda: DistributedTrainer(groups=1, fp16=True),
    "hvd tuned": lambda: DistributedTrainer(tuned=True),
    "hvd tuned 1 group": lambda: DistributedTrainer(groups=1, tuned=True),
    "per tensor": PerTensor,
    "dist_sync": ParameterServers,
    "no communication": Alone,
    "passes alone": PassesAlone,
    "bare MPI": BareMpi,
}
