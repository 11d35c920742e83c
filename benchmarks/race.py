"""Times several contenders on the same cases, in turns."""

import contextlib
from typing import NamedTuple

import numpy as np

from benchmarks.jobs import SHARED_MEMORY, Job

TURN_MS = 300


class Case(NamedTuple):
    measure: str
    workload: object = ""
    optimizer: str = "sgd"


def race(entries, rounds, link=SHARED_MEMORY, options=None, workloads=None):
    """`entries` maps each case to its contenders. `options` may give a contender's Job arguments,
    and `workloads` its own form of the work. Yields a result for each pair."""
    options, workloads = options or {}, workloads or {}
    with contextlib.ExitStack() as lasting:
        jobs = {}

        def run(case, names):
            results = {}
            with contextlib.ExitStack() as for_this_case:
                for name in names:
                    if name == "dist_sync" or name not in jobs:
                        stack = for_this_case if name == "dist_sync" else lasting
                        job = Job(**{"contender": name, "link": link, **options.get(name, {})})
                        jobs[name] = stack.enter_context(job)
                for name in names:
                    own = case._replace(workload=workloads.get(name, case.workload))
                    if name == "PyTorch DDP":
                        own = own._replace(workload=results["ours"]["sizes"])
                    results[name] = jobs[name].ask("prepare", *own)[0]
                _take_turns({name: jobs[name] for name in names}, results, rounds)
            return results

        for case, names in entries.items():
            try:
                results = run(case, names)
            except RuntimeError as error:
                if "job of dist_sync" not in str(error):
                    raise
                print(f"{error}\nRunning {case} without it.", flush=True)
                results = run(case, [name for name in names if name != "dist_sync"])
            _check_weights(case, results)
            for name, result in results.items():
                result.pop("sizes", None)
                yield {"link": link, **case._asdict(), "contender": name, **result}


def _take_turns(jobs, results, rounds):
    counts = {
        name: int(np.clip(TURN_MS / job.ask("time", 1)[0]["lap"], 2, 100))
        for name, job in jobs.items()
    }
    turns = {name: [] for name in jobs}
    for number in range(rounds):
        for name in list(jobs)[:: -1 if number % 2 else 1]:
            answers = jobs[name].ask("time", counts[name])
            turns[name].append(float(np.median([answer["times"] for answer in answers])))
            results[name].update(sent=answers[0]["sent"], on_link=answers[0].get("on_link"))
    for name, times in turns.items():
        low, median, high = np.percentile(times, [25, 50, 75])
        results[name].update(ms=median, spread=(high - low) / median, turns=times)


def _check_weights(case, results):
    """All that are exact must move the weights alike in their first step."""
    changes = {name: result.pop("change") for name, result in results.items() if "change" in result}
    if case.measure == "sync":  # with no optimizer on its servers, its first step can differ
        changes.pop("dist_sync", None)
    inexact = (
        "no communication",
        "passes alone",
        "fp16",
        "bit",
        "powersgd",
        "10x",
        "1M rows",
        "one rank",
        "hosts of 1",
    )
    exact = {
        name: one for name, one in changes.items() if not any(word in name for word in inexact)
    }
    for name, change in exact.items():
        first = next(iter(exact.values()))
        if not np.linalg.norm(change - first) < 0.01 * np.linalg.norm(first):
            raise RuntimeError(
                f"In {case}, {name} and {next(iter(exact))} reach different weights."
            )
