"""Runs the benchmark, and writes tables.md, results.json and speed.png. It needs MXNet 1.9.1.

python -m benchmarks.run [--rounds N] [--out FOLDER] [SUITE...]
"""

import argparse
import json
import platform
import re
from importlib import metadata
from pathlib import Path

import psutil
from harness.hosts import Unavailable
from harness.launch import ROOT

from benchmarks import report
from benchmarks.suites import SUITES


def parse_arguments():
    parser = argparse.ArgumentParser(description="Races the store against its peers.")
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}")
    parser.add_argument("--rounds", type=int, default=7, help="turns for each contender")
    parser.add_argument("--out", type=Path, default=ROOT / "benchmarks" / "results")
    args = parser.parse_args()
    for name in set(args.suites) - SUITES.keys():
        parser.error(f"there is no suite {name!r}; choose from {', '.join(SUITES)}")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not metadata.version("mxnet").startswith("1."):
        parser.error("the models and the peers need MXNet 1.9.1; leave out MXNET=")
    return args


def describe_machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("mxnet", "horovod"))
    return (
        f"{model[1] if model else platform.machine()}, {psutil.cpu_count()} logical cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB; "
        f"Python {platform.python_version()}, {versions}"
    )


def main():
    args = parse_arguments()
    args.out.mkdir(parents=True, exist_ok=True)
    file = args.out / "results.json"
    # Suites that are not run again are kept, each with the machine that measured it.
    results = json.loads(file.read_text()) if file.exists() else {"machines": {}, "suites": {}}
    for name in args.suites or SUITES:
        print(f"Running {name}...", flush=True)
        try:
            results["suites"][name] = list(SUITES[name](args.rounds))
        except Unavailable as reason:
            print(f"Skipped, since network namespaces are not available here: {reason}")
            continue
        results["machines"][name] = describe_machine()
        print(report.section(name, results), flush=True)
        file.write_text(json.dumps(results) + "\n")
    report.write(results, args.out)
    print(f"The results are in {args.out}")


if __name__ == "__main__":
    main()
