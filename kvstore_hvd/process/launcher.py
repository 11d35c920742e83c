"""What the launcher's variables say about the job, before Horovod has started."""

from __future__ import annotations

import io
import os
import sys
import zlib

from kvstore_hvd import hooks

# A plain sbatch script has SLURM_NTASKS without being a rank, so only a step's count is read.
_SIZES = (
    "HOROVOD_SIZE",
    "OMPI_COMM_WORLD_SIZE",
    "MV2_COMM_WORLD_SIZE",
    "PMI_SIZE",
    "SLURM_STEP_NUM_TASKS",
)
# Some launchers give a rank its number and no size.
_RANKS = ("PMIX_RANK", "PMI_RANK", "PMI_ID", "PALS_RANKID")
_JOB_NAMES = ("PMIX_NAMESPACE", "HOROVOD_GLOO_RENDEZVOUS_PORT", "PMI_PORT", "SLURM_STEP_ID")
_OWNER = "KVSTORE_HVD_RANK_PROCESS"
_are_hidden = False


def announced_size() -> tuple[str, int]:
    """The variable that gives the number of ranks, and that number.

    It is 1 without a launcher, in a child of a rank, and after `hide_ranks`. If a launcher gives
    only this rank's number, it is the least that the job can have.
    """
    return ("", 1) if _are_hidden or _parent_rank() else _read_size()


def hide_ranks() -> None:
    """For a script that is to take itself for the only process."""
    global _are_hidden
    _are_hidden = True


def is_rank() -> bool:
    """Whether a launcher has started this process, or the one that it was forked from."""
    return bool(_read_size()[0])


def keep_lines_whole() -> None:
    """Launchers pass on each write at once, and an unbuffered `print` makes several."""
    if announced_size()[1] <= 1:
        return
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True, write_through=False)
            hooks.note("sys.stdout, sys.stderr", "Keeps the lines of different ranks whole.")


def check_not_inherited() -> None:
    """MPI or Gloo would take this process for its parent, and hang or end the job."""
    variable, size = _read_size()
    if size > 1 and (parent := _parent_rank()):
        raise RuntimeError(
            f"This process has inherited {variable} from process {parent}, which is a rank of a "
            "job, and cannot join that job too. Use a 'local' store here, or start this process "
            "without the launcher's variables."
        )


def check_seen(seen: int) -> None:
    """`seen` is the number of processes that Horovod, or its MPI, has found."""
    variable, size = announced_size()
    if seen == 1 < size:
        raise RuntimeError(
            f"{variable}={os.environ[variable]} says that this process is one of several ranks, "
            "but Horovod sees no others, so each would train alone. The launcher belongs to "
            "another MPI than Horovod's, or Horovod runs on Gloo. Start the job with horovodrun, "
            "or with the mpirun that Horovod was built with; under Slurm, try `srun --mpi=pmix`. "
            "If the processes are meant to be independent, set HOROVOD_SIZE=1."
        )


def claim_rank() -> None:
    """Lets child processes tell that the launcher's variables are not about them."""
    os.environ[_OWNER] = f"{os.getpid()} {_fingerprint()}"


def _parent_rank() -> str:
    owner, _, fingerprint = os.environ.get(_OWNER, "").partition(" ")
    return owner if owner != str(os.getpid()) and fingerprint == _fingerprint() else ""


def _fingerprint() -> str:
    """Differs in the ranks of another job that a rank launches."""
    values = [os.environ.get(variable) for variable in (*_SIZES, *_RANKS, *_JOB_NAMES)]
    return str(zlib.crc32(repr(values).encode()))


def _read_size() -> tuple[str, int]:
    for variable in (*_SIZES, *_RANKS):
        if (text := os.environ.get(variable, "").strip()).isdecimal():
            return variable, int(text) + (variable in _RANKS)
    return "", 1
