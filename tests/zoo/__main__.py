"""Trains published models in every mode, resumes each in another job, and compares."""

import argparse
import fnmatch
import itertools
import re
import sys
import tempfile
import time

from harness.launch import LOCAL_MPIRUN, ROOT, Running

from zoo.table import MODELS, MODES, TOOLKITS, TRIALS

MODELS_IN_A_JOB = 4
PASSED = re.compile(r"^ok \w+ .*\n", re.M)


def parse():
    parser = argparse.ArgumentParser(prog="python -m zoo", description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    for flag, names in (("--models", [model.name for model in MODELS]), ("--modes", MODES)):
        explanation = f"some of {', '.join(names)}, or patterns such as '{names[0][:4]}*'"
        parser.add_argument(
            flag, nargs="+", type=matching(names), default=[names], help=explanation
        )
    parser.add_argument("--hybridized", choices=["yes", "no"], help="both by default")
    parser.add_argument("--timeout", type=float, default=180, help="seconds for one trial")
    return parser.parse_args()


def matching(names):
    def expand(pattern):
        if found := fnmatch.filter(names, pattern.strip().lower()):
            return found
        raise argparse.ArgumentTypeError(f"{pattern!r} matches none of {', '.join(names)}")

    return expand


def choose(arguments):
    models, modes = (set(itertools.chain(*lists)) for lists in (arguments.models, arguments.modes))
    if "pipeline-recompute" in modes:
        modes.add("pipeline")  # which it is compared with
    graphs = {"yes": [True], "no": [False], None: [False, True]}[arguments.hybridized]
    chosen = [
        trial
        for trial in TRIALS.values()
        if trial.model.name in models and trial.mode in modes and trial.hybridized in graphs
    ]
    if not chosen:
        sys.exit("None of these modes applies to these models.")
    if any(trial.model.needs_toolkit for trial in chosen) and not TOOLKITS.exists():
        sys.exit("bert and ssd need GluonNLP and GluonCV, which `make zoo` installs.")
    return chosen


def run_job(phase, trials, folder, arguments):
    """Returns how many trials passed, and what else the job printed if it failed."""
    command = [*LOCAL_MPIRUN, "-np", arguments.ranks, sys.executable, "-m", "zoo.rank"]
    passed, output, last = 0, "", time.monotonic()
    with Running(*command, phase, folder, *trials, cwd=ROOT / "tests", bare=True) as job:
        while True:
            running = job.is_running()
            output += job.new_output()
            for line in PASSED.findall(output):
                print(line, end="", flush=True)
                passed, last = passed + 1, time.monotonic()
            output = PASSED.sub("", output)
            if not running:
                return passed, f"{output}\nThe job failed." if job.wait(0).status else None
            if time.monotonic() - last > arguments.timeout:
                return passed, f"{output}\nNo progress for {arguments.timeout:g} s."
            time.sleep(0.2)


def run_phase(phase, trials, folder, arguments):
    """Returns the trials that failed. After each of them, a new job takes the rest."""
    failed = []
    while trials:
        passed, complaint = run_job(phase, trials, folder, arguments)
        if complaint is None and passed == len(trials):
            break
        failed.append(trials[min(passed, len(trials) - 1)])
        print(f"FAILED {phase} {failed[-1]}\n{complaint}", flush=True)
        trials = trials[passed + 1 :]
    return failed


def main():
    arguments, start, failed = parse(), time.monotonic(), []
    chosen = choose(arguments)
    models = list(dict.fromkeys(trial.model for trial in chosen))
    for first in range(0, len(models), MODELS_IN_A_JOB):
        trials = [trial for trial in chosen if trial.model in models[first:][:MODELS_IN_A_JOB]]
        with tempfile.TemporaryDirectory() as folder:
            failed += run_phase("train", trials, folder, arguments)
            failed += run_phase("resume", [t for t in trials if t not in failed], folder, arguments)
    seconds = time.monotonic() - start
    print(f"{len(failed)} of {len(chosen)} trials failed, in {seconds:.0f} s")
    for trial in failed:
        print(f"    {trial}")
    return int(bool(failed))


sys.exit(main())
