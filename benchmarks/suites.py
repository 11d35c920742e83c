"""What is measured. Each suite takes the number of rounds, and yields rows of results."""

import re
import tempfile

from harness.launch import launcher, run

from benchmarks.jobs import DELAY, GIGABIT, GLOO, TORCH_PYTHON, Job
from benchmarks.race import Case, race
from benchmarks.scripts import race_scripts, race_uneven_loader, race_uneven_split

OURS = ["ours", "ours sharded"]
HOROVOD = ["hvd", "hvd 1 group"]
PEERS = [*HOROVOD, "per tensor", "dist_sync"]
TUNED = ["hvd tuned", "hvd tuned 1 group"]
SHARDED_WEIGHTS = "ours with sharded weights"
FSDP = ["PyTorch FSDP"] if TORCH_PYTHON else []
ONE_RANK = "one rank on one core"
ALONE = ["no communication"]
PASSES = "passes alone"
MODELS = ["resnet50", "mobilenet", "transformer", "mlp"]
COMPRESSORS = ["fp16", "2bit", "1bit", "powersgd"]
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def step(rounds):
    names = [*OURS, "ours by Horovod", "hvd", "per tensor", "dist_sync", *TUNED, PASSES]
    entries = {Case("step", model, "adam"): names for model in MODELS}
    return race(entries, rounds, options={PASSES: {"env": ONE_THREAD}})


def optimizers(rounds):
    cases = [Case("step", "resnet50", name) for name in ("sgd", "rmsprop", "lamb")]
    return race(dict.fromkeys(cases, (*OURS, *PEERS, *TUNED)), rounds)


def module(rounds):
    """Horovod's contender uses its DistributedOptimizer here. With Adam that gets one tensor at a
    time, so groups make no difference."""
    names = ["ours", "dist_sync", "hvd tuned"]
    return race({Case("module step", "resnet50", "adam"): names}, rounds)


def sync(rounds):
    names = ["ours", "ours by Horovod", *HOROVOD, *TUNED, "bare MPI"]
    names += ["PyTorch DDP"] if TORCH_PYTHON else []
    return race({Case("sync", model): names for model in MODELS}, rounds)


def efficiency(rounds):
    """A batch of ordinary size, where computation dominates."""
    options = {ONE_RANK: {"contender": "ours", "env": ONE_THREAD, "ranks": 1}}
    options[PASSES] = {"env": ONE_THREAD}
    names = ["ours", "hvd", "hvd tuned", ONE_RANK, PASSES]
    return race({Case("step", "resnet18", "adam"): names}, rounds, options=options)


def hosts(rounds):
    """Two hosts at 1 Gbit/s, of one rank and of two."""
    options = {
        "ours, 2 hosts of 1": {"contender": "ours"},
        "ours, 2 hosts of 2": {"contender": "ours", "ranks": 4},
        "ours by Horovod, 2 hosts of 2": {"contender": "ours by Horovod", "ranks": 4},
    }
    return race({Case("sync", "resnet50"): list(options)}, min(rounds, 3), GIGABIT, options)


def idle(rounds):
    names = ["ours", *ALONE, "hvd"]
    return race({Case("pass", model): names for model in MODELS[:2]}, 2 * rounds)


def gloo(rounds):
    entries = {Case("sync", "resnet50"): ["ours", *HOROVOD]}
    for model in ("resnet50", "mobilenet", "mlp"):
        entries[Case("step", model, "adam")] = [*OURS, *HOROVOD]
    return race(entries, rounds, GLOO)


def gigabit(rounds):
    entries = {
        Case("series", "resnet50", "adam"): ["ours", *TUNED],
        Case("series", "mobilenet", "adam"): ["ours", *TUNED],
        Case("step", "mlp", "adam"): ["ours", *TUNED],
        Case("sum", 4): ["ours", "bare MPI"],
        Case("sync", "resnet50"): ["ours"],
    }
    return race(entries, rounds, GIGABIT)


def compression(rounds):
    names = [*OURS, *(f"ours {kind}" for kind in COMPRESSORS), "hvd", "hvd fp16"]
    return race({Case("step", "resnet50", "adam"): names}, min(rounds, 3), GIGABIT)


def delay(rounds):
    """The bare allreduce sums as many bytes as the model has."""
    names = ["ours", *TUNED, "bare MPI"]
    return race({Case("series", "mobilenet", "adam"): names}, rounds, DELAY)


def traffic(_rounds):
    """Each rank is a host. Bytes do not vary as times do, so one turn is enough."""
    for ranks in (2, 4, 8, 16):
        with Job("ours", GIGABIT, ranks, hosts=ranks) as job:
            for name in ("ours", "ours 2bit", "ours 1bit"):
                answers = job.ask("traffic", name, "dense 3 1024")
                busiest = max(answers, key=lambda answer: answer["on_link"])
                yield {"contender": name, "ranks": ranks, **busiest}


def sizes(rounds):
    cases = [Case("sum", size) for size in (4, 1 << 20, 16 << 20, 64 << 20)]
    in_place, to_out = ["ours", "hvd.allreduce_ tuned"], ["ours to out", "hvd.allreduce tuned"]
    return race(dict.fromkeys(cases, (*in_place, *to_out, "bare MPI")), rounds)


def scaling(rounds):
    """100 small tensors; ten times as many; and 100 that hold ten times the bytes."""
    models = "dense 100 100", "dense 1000 100", "dense 100 316"
    return race({Case("update", model): [*OURS, *HOROVOD] for model in models}, rounds)


def sparse(rounds):
    """The tables of ten million rows take 11 GB in all."""
    forms = {
        "ours row_sparse": "row_sparse-table 1000000",
        "ours 10x rows": "sparse-table 10000000",
        "no communication 10x rows": "sparse-table 10000000",
        "hvd": "dense-table 1000000",
        "dist_sync": "row_sparse-table 1000000",
    }
    options = {name: {"contender": "ours"} for name in forms if name.startswith("ours")}
    options["no communication 10x rows"] = {"contender": "no communication"}
    work = "sparse-table 1000000", "plain sgd"
    entries = {
        Case("step", *work): [*OURS, *forms, *ALONE],
        Case("update", *work): ["ours", "ours 10x rows", "hvd", "dist_sync"],
    }
    return race(entries, rounds, options=options, workloads=forms)


def tables(rounds):
    forms = {
        "ours, 1M rows": "sharded-table 1000000 32",
        "dist_sync": "row_sparse-table 10000000 32",
    }
    entries = {Case("step", "sharded-table 10000000 32", "adagrad"): ["ours", *forms]}
    return race(entries, rounds, options={"ours, 1M rows": {"contender": "ours"}}, workloads=forms)


def table_memory(_rounds):
    for what, contender, ranks, kind in [
        ("Embedding(sparse_grad=True)", "ours", 1, "sparse"),
        ("dist_sync, without its servers", "dist_sync", 2, "row_sparse"),
        ("ShardedEmbedding", "ours", 2, "sharded"),
        ("ShardedEmbedding", "ours", 4, "sharded"),
    ]:
        with Job(contender, ranks=ranks) as job, tempfile.TemporaryDirectory() as folder:
            saves_to = folder if kind == "sharded" else None
            answers = job.ask("table_memory", f"{kind}-table 10000000 32", saves_to)
        most = {key: max(answer[key] for answer in answers) for key in answers[0]}
        yield {"what": what, "ranks": ranks, "share": 2 * 4 * 32 * 10**7 / ranks, **most}


def pipeline(rounds):
    options = {
        "2 stages": {"contender": "ours", "env": ONE_THREAD},
        "4 stages, interleaved": {"contender": "ours", "env": ONE_THREAD},
        "one process": {"contender": "ours", "env": ONE_THREAD, "ranks": 1},
        # What a second core is worth on this machine, with no schedule and no communication.
        "half the batch on each core": {"contender": "ours", "env": ONE_THREAD},
    }
    entries = {Case("pipeline", "8 microbatches"): list(options)}
    forms = {"one process": "plain", "half the batch on each core": "plain"}
    forms["4 stages, interleaved"] = "interleaved"
    return race(entries, rounds, options=options, workloads=forms)


def batch_norm(rounds):
    options = {name: {"contender": "ours"} for name in ("SyncBatchNorm", "BatchNorm")}
    for batch in ("8 32", "32 128"):
        forms = {"BatchNorm": f"plain {batch}"}
        entries = {Case("batch_norm", f"resnet18 {batch}"): list(options)}
        yield from race(entries, rounds, options=options, workloads=forms)


def unmodified(rounds):
    return race_scripts(rounds)


def uneven(rounds):
    return race_uneven_split(rounds)


def uneven_loader(rounds):
    return race_uneven_loader(rounds)


def slicing(rounds):
    options = {
        "2 slices": {"contender": "ours", "env": ONE_THREAD},
        "one process": {"contender": "ours", "env": ONE_THREAD, "ranks": 1},
    }
    entries = {
        Case("slicing", f"transformer {batch}"): list(options) for batch in ("4 32", "4 128")
    }
    return race(entries, rounds, options=options)


def memory(_rounds):
    """A job for each figure, since a process's peak only ever rises."""

    def measure(what, contender, ranks, *request):
        with Job(contender, ranks=ranks) as job:
            answers = job.ask(*request)
        most = {key: max(answer[key] for answer in answers) for key in answers[0]}
        return {"what": what, "ranks": ranks, **most}

    yield measure("Adam's state, replicated", "ours", 2, "optimizer_memory")
    for ranks in (2, 4):
        yield measure("Adam's state, sharded", "ours sharded", ranks, "optimizer_memory")
    for axis, ranks in [
        ("data", 1),
        ("tensor", 2),
        ("tensor", 4),
        ("pipeline", 2),
        ("pipeline", 4),
    ]:
        what = "parameters" if ranks == 1 else f"parameters, {axis} axis"
        yield measure(what, "ours", ranks, "parameter_memory", axis)
    for schedule in ("1f1b", "gpipe"):
        for count in (4, 16):
            what = f"activations, {schedule}, {count} microbatches"
            yield measure(what, "ours", 2, "activation_memory", schedule, count)


def weights(rounds):
    names = ["ours", SHARDED_WEIGHTS]
    entries = {
        Case("large model", "dense 512"): [*names, *FSDP],
        Case("large model", "resnet50 8 32"): [*names, f"{SHARDED_WEIGHTS}, by Horovod"],
        Case("large model", "resnet50 16 128"): names,
        Case("large model", "distilgpt2 4 64"): names,
    }
    return race(entries, min(rounds, 3))


def weights_memory(_rounds):
    """Under the cap there is no shared memory, which the cap would not count."""
    cap = 1_000_000_000
    for contender, model, ranks, capped in [
        *((name, "dense 512", 2, False) for name in ("ours", SHARDED_WEIGHTS, *FSDP)),
        *((name, "dense 8", 4, False) for name in ("ours", SHARDED_WEIGHTS)),
        ("ours by Horovod", "dense 8", 1, True),
        (f"{SHARDED_WEIGHTS}, by Horovod", "dense 8", 4, True),
    ]:
        what = f"{contender}: {model}" + (f", capped at {cap // 10**6} MB" if capped else "")
        with Job(contender, ranks=ranks) as job:
            try:
                answers = job.ask("large_model_memory", model, capped * cap)
            except RuntimeError as error:
                if not (capped and re.search("Failed to allocate|bad_alloc", str(error))):
                    raise
                yield {"what": f"{what}: runs out of memory", "ranks": ranks}
            else:
                yield {"what": what, "ranks": ranks, "peak": max(one["peak"] for one in answers)}


def accuracy(rounds):
    """A seed for each round, up to three."""
    digits = *launcher(2, "mpirun"), "python", "examples/digits.py"
    for kind in (None, *COMPRESSORS):
        flags = ["--compression", kind] if kind else []
        jobs = [run(*digits, "--seed", seed, *flags) for seed in range(min(rounds, 3))]
        scores = [float(re.search(r"accuracy: ([\d.]+)%", job.check())[1]) for job in jobs]
        yield {"compression": kind or "none", "scores": scores}


SUITES = {
    suite.__name__: suite
    for suite in (
        unmodified,
        uneven,
        uneven_loader,
        step,
        optimizers,
        module,
        sync,
        efficiency,
        idle,
        gloo,
        gigabit,
        compression,
        traffic,
        delay,
        hosts,
        sizes,
        scaling,
        sparse,
        tables,
        table_memory,
        pipeline,
        batch_norm,
        slicing,
        memory,
        weights,
        weights_memory,
        accuracy,
    )
}
