"""One rank of a job that trains some trials, or that resumes them: `rank.py PHASE FOLDER TRIAL...`

Rank 0 prints a line for each trial that has passed. A failure ends the job.
"""

import gc
import json
import shutil
import sys
import time
import warnings
import zlib
from pathlib import Path

import mxnet as mx

import kvstore_hvd
from zoo import modes, reference
from zoo.table import TRIALS

references = {}


def digests(arrays):
    return {name: zlib.crc32(one.data) for name, one in arrays.items()}


def require_same(found, expected, what):
    if different := [
        name for name in {**found, **expected} if found.get(name) != expected.get(name)
    ]:
        raise AssertionError(f"{what}, {len(different)} tensors differ, such as {different[0]}.")


def record_of(trial, folder, kv):
    return folder / f"{trial}.{kv.rank}.json"


def train(trial, folder, kv):
    """A step, an inference pass, a save and another step. Every rank has its own seed."""
    run = modes.start(trial, kv.rank)
    mx.random.seed(kv.rank)
    run.train(0)
    after_first = run.weights()
    outputs = [one.asnumpy() for one in run.predict(run.batch(reference.VALIDATION)[0])]
    run.save(folder / str(trial))
    run.train(1)
    weights, statistics = run.weights(), run.statistics()
    ended = digests({**weights, **statistics})
    record_of(trial, folder, kv).write_text(json.dumps(ended))

    if not trial.staged:
        own = {name: ended[name] for name in weights}
        require_same(own, kv.broadcast_object(own), "Between the replicas")
    plain = record_of(trial._replace(mode="pipeline"), folder, kv)
    if trial.mode == "pipeline-recompute":
        require_same(ended, json.loads(plain.read_text()), "With and without recompute")
        return "as without recompute"
    if trial.staged and trial.dropout:  # stages draw other masks than one process
        for name, one in weights.items():
            reference.check_near(one, one, name)
        return "finite"

    balance = run.pipeline.balance if trial.staged else None
    steps, predicted, own_statistics = reference_for(trial, kv, after_first, balance)
    exact = steps[0].check(after_first, "After the first step")
    exact += steps[1].check(weights, "After the second step")
    # A Pipeline's statistics see all microbatches.
    if not trial.staged:
        for name, one in statistics.items():
            exact.append(reference.check_near(one, own_statistics[name], name))
    # A detector's symbol is that for training.
    if not trial.staged and (trial.mode, trial.model.kind) != ("module", "detector"):
        for index, one in enumerate(predicted):
            exact.append(reference.check_near(outputs[index], one, f"Output {index}"))
    return "exact" if all(kv.allgather_object(all(exact))) else "to rounding"


def reference_for(trial, kv, after_first, balance):
    if trial.staged:
        after_first = {
            n: one for part in kv.allgather_object(after_first) for n, one in part.items()
        }
    setting = trial.model, trial.hybridized, trial.dropout
    key = kv.broadcast_object((setting, frozenset(digests(after_first).items())))
    if key not in references:
        references.clear()
        references[key] = reference.follow(trial, kv, after_first, balance)
    return references[key]


def resume(trial, folder, kv):
    """From other initial weights, and with no seed."""
    run = modes.start(trial, 100 + kv.rank)
    run.load(folder / str(trial))
    run.train(1)
    unstopped = json.loads(record_of(trial, folder, kv).read_text())
    require_same(digests({**run.weights(), **run.statistics()}), unstopped, "After the resume")
    kv.barrier()
    if kv.rank == 0:
        shutil.rmtree(folder / str(trial))
    return "exact"


def main(phase, folder, *names):
    warnings.filterwarnings("ignore", "Cannot decide type")  # for the SymbolBlock in GluonCV
    kv = kvstore_hvd.create()
    for name in names:
        start = time.monotonic()
        verdict = {"train": train, "resume": resume}[phase](TRIALS[name], Path(folder), kv)
        gc.collect()  # the next trial is not to meet this one's model
        kv.barrier()
        if kv.rank == 0:
            print(
                f"ok {phase:6} {name:52} {time.monotonic() - start:5.1f} s  {verdict}", flush=True
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
