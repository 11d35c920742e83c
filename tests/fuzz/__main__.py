"""Runs random programs on several ranks and in one process, and compares them."""

import argparse
import os
import sys
import time

from harness.launch import MPIRUN

# Tiny programs spend their time in waiting for Horovod's next cycle.
SETTINGS = {
    "HOROVOD_CYCLE_TIME": "0.2",
    "HOROVOD_DYNAMIC_PROCESS_SETS": "1",
    "KVSTORE_HVD_TIMEOUT": "30",
    "MXNET_STORAGE_FALLBACK_LOG_VERBOSE": "0",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "OMP_NUM_THREADS": "1",
}


def parse():
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("--seeds", type=int, default=500, help="how many programs")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--shown", type=int, default=3, help="how many failures to shorten")
    parser.add_argument(
        "--sharded-weights", choices=["only", "none"], help="by default, a tenth of the programs"
    )
    parser.add_argument("--split", action="store_true", help="run one process's programs so")
    parser.add_argument("--in-job", action="store_true", help=argparse.SUPPRESS)
    return parser.parse_args()


def main():
    arguments = parse()
    if not arguments.in_job:
        rank = [sys.executable, "-m", "fuzz", "--in-job", *sys.argv[1:]]
        if arguments.split:
            script = os.path.join(os.path.dirname(__file__), "under_split.py")
            numbers = map(str, (arguments.first, arguments.seeds, arguments.shown))
            rank = [sys.executable, "-m", "kvstore_hvd", "run", "--split", script, *numbers]
        command = [*MPIRUN, "-np", str(arguments.ranks), *rank]
        os.execvpe(command[0], command, {**SETTINGS, **os.environ})

    # Only the ranks need MXNet.
    from harness import contexts

    import kvstore_hvd
    from fuzz import campaign

    world, start = kvstore_hvd.create(), time.monotonic()

    def say(text):
        if world.rank == 0:
            print(text, flush=True)

    seeds = range(arguments.first, arguments.first + arguments.seeds)
    sharded_weights = {"only": True, "none": False}.get(arguments.sharded_weights)
    contexts.install()
    with contexts.own_context(world):
        outcomes = campaign.run(world, seeds, arguments.shown, say, sharded_weights)
    say(f"{len(seeds)} programs on {world.num_workers} ranks in {time.monotonic() - start:.0f} s")
    say(campaign.summary(outcomes))
    world.barrier()
    return int(any(outcome.failed for outcome in outcomes.values()))


sys.exit(main())
