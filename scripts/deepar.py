"""Times examples/toolkits/deepar.py in one process and on 2 ranks, in turns: deepar.py [FLAG...]

The variable TOOLKITS names the folder that `make toolkits` has installed GluonTS into.
"""

import os
import re
import statistics
import sys

from harness.launch import run

SCRIPT = "examples/toolkits/deepar.py"
COMMANDS = {
    "one process": ["python"],
    "2 ranks": ["horovodrun", "-np", 2, "kvstore-hvd", "run", "--replace", "device"],
}
ENV = {"PYTHONPATH": os.environ.get("TOOLKITS", ".venv-toolkits"), "OMP_WAIT_POLICY": ""}

found = {name: [] for name in COMMANDS}
for seed in range(3):
    for name, command in COMMANDS.items():
        output = run(*command, SCRIPT, "--seed", seed, *sys.argv[1:], env=ENV).check()
        seconds, loss = re.search(r"Trained in (\S+) s.* (\S+)$", output, re.MULTILINE).groups()
        found[name].append((float(seconds), float(loss)))
for name, runs in found.items():
    seconds, losses = zip(*runs)
    print(f"{name}: a median of {statistics.median(seconds)} s; last losses {losses}")
