"""Kills ranks at random under `kvstore-hvd launch`, and compares the weights. `make kills` runs
it."""

import argparse
import sys
import tempfile
from pathlib import Path

from harness.survival import kill_at_random, result, undisturbed


def main():
    parser = argparse.ArgumentParser(description="Kills ranks at random, and compares the weights.")
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--sharded", action="store_true")
    args = parser.parse_args()
    arguments = "--epochs", args.kills // 2 + 2, *["--sharded"] * args.sharded
    with tempfile.TemporaryDirectory() as folder:
        expected = undisturbed(Path(folder, "undisturbed"), *arguments)
        output = kill_at_random(Path(folder, "killed"), args.kills, *arguments, seed=1).check()
        same = result(Path(folder, "killed")) == expected
    restarts = output.count("kvstore-hvd launch: restart")
    print(f"After {restarts} restarts, the weights are {'the same' if same else 'DIFFERENT'}.")
    return not same or restarts != args.kills


if __name__ == "__main__":
    sys.exit(main())
