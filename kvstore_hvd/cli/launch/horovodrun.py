"""A program: horovodrun, ignoring the signals that a scheduler sends to every process of a job.

Told to stop, horovodrun and mpirun would kill the ranks within seconds, perhaps in their save.
It is run by its path, since an import of the package would load MXNet.
"""

import ctypes
import json
import os
import re
import signal
import sys
from typing import Any

_SET_PARENT_DEATH_SIGNAL = 1


def main() -> None:
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    # Blocked for the programs that set handlers, and ignored for the shells that clear their mask.
    warnings = signal.SIGTERM, signal.SIGUSR1
    for number in warnings:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, warnings)

    from horovod.runner import launch, mpi_run
    from horovod.runner.common.util import safe_shell_exec

    library, overrides = sys.argv.pop(1), json.loads(sys.argv.pop(1))
    settings = launch.parse_args()
    vars(settings).update(overrides)
    if not (settings.binding_args or settings.use_gloo) and mpi_run.is_open_mpi():
        settings.binding_args = "--bind-to none --map-by slot"  # Open MPI 5 demands two dashes
    launch.parse_args = lambda: settings
    execve, prefix_lines = os.execve, safe_shell_exec.prefix_connection
    if not settings.tags_output:
        safe_shell_exec.prefix_connection = lambda pipe, stream, *_: prefix_lines(
            pipe, stream, None, None, False
        )

    def without_a_shell_between(shell: str, words: list[str], variables: Any) -> None:
        preloaded = f"{library} {variables.get('LD_PRELOAD', '')}"
        command = words[-1]
        if not settings.tags_output:
            command = re.sub(r" (--tag-output|-l) ", " ", command, count=1)
        execve(shell, [*words[:-1], f"exec {command}"], {**variables, "LD_PRELOAD": preloaded})

    vars(os)["execve"] = without_a_shell_between
    launch.run_commandline()


if __name__ == "__main__":
    main()
