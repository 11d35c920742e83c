"""Too long for CI: many clean exits, and many steps and Trainers with flat memory.

make soak ARGS="[--exits 100] [--steps 100000] [--trainers 1000]"
"""

import argparse
import sys

from harness.launch import launch


def main():
    parser = argparse.ArgumentParser(description="Soak tests on 2 ranks.")
    parser.add_argument("--exits", type=int, default=100)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--trainers", type=int, default=1000)
    args = parser.parse_args()
    clean = 0
    for turn in range(args.exits):
        controller = "gloo" if turn % 4 == 0 else "mpirun"
        job = launch(2, "tests/jobs/training.py", "queued work", controller=controller)
        clean += job.status == 0 and not job.survivors
        if job.status:
            print(job.output)
    print(f"{clean} clean exits out of {args.exits}", flush=True)
    print(launch(2, "tests/jobs/soak.py", args.steps, args.trainers, timeout=7200).check())
    return clean != args.exits


if __name__ == "__main__":
    sys.exit(main())
