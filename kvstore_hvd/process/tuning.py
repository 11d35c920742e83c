"""Makes an idle Horovod cheap, and keeps ranks on one host from fighting over its cores."""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
from collections.abc import Iterator, Sequence
from typing import Callable, NamedTuple

import mxnet as mx
import psutil
import threadpoolctl

from kvstore_hvd import devices, hooks
from kvstore_hvd.mxcompat.c_api import LIB, check_call
from kvstore_hvd.native.library import library
from kvstore_hvd.process import cpu_quota, launcher

_GLOO_SECONDS = 14 * 24 * 3600
_TRANSPORTS = "OMPI_MCA_btl"
Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)


def set_defaults(timeout: float) -> None:
    """Must run before MPI and Horovod start."""
    hooks.note("os.environ", "Gives MPI and Horovod faster defaults, where the user has set none.")
    # Horovod's threads meet every millisecond, and the first to come spins until the last does.
    os.environ.setdefault("OMPI_MCA_mpi_yield_when_idle", "1")
    # A larger message waits for a go-ahead, which queues behind the data that flows the other
    # way: the link then carries one direction at a time. This covers half of our largest piece.
    os.environ.setdefault("OMPI_MCA_btl_tcp_eager_limit", str(devices.HOST.piece // 2 + 1024))
    # Without a launcher Open MPI would start a daemon, which its wheel on PyPI cannot find.
    os.environ.setdefault("OMPI_MCA_ess_singleton_isolated", "1")
    _leave_out_libfabric()
    if "HOROVOD_AUTOTUNE" not in os.environ:
        # Buckets are fused already. Fusing them again costs two copies.
        os.environ.setdefault("HOROVOD_FUSION_THRESHOLD", "0")
    # The watchdog takes over from these two, which would count the time of a suspension.
    gloo_seconds = max(_GLOO_SECONDS, min(int(timeout) + 10, 2**31 - 1))
    os.environ.setdefault("HOROVOD_GLOO_TIMEOUT_SECONDS", str(gloo_seconds))
    if not any(name.startswith("HOROVOD_STALL_") for name in os.environ):
        os.environ["HOROVOD_STALL_CHECK_DISABLE"] = "1"


def _leave_out_libfabric() -> None:
    """Ranks on one host have no use for it, and closing it can take a second of every exit."""
    everyone, here = (os.environ.get(f"OMPI_COMM_WORLD_{name}") for name in ("SIZE", "LOCAL_SIZE"))
    transports = os.environ.get(_TRANSPORTS, "^openib")  # which is what horovodrun sets
    is_one_host = everyone == here if everyone else not launcher.is_rank()
    if is_one_host and transports == "^openib":
        os.environ[_TRANSPORTS] = "^openib,ofi"


@contextlib.contextmanager
def polite_threads() -> Iterator[None]:
    """Threads started here do not interrupt a computation when they wake.

    Horovod's cycle then stays short on idle cores, and stretches by itself on busy ones.
    """
    changed = False
    if os.sched_getscheduler(0) == os.SCHED_OTHER:
        with contextlib.suppress(OSError):  # some sandboxes allow one policy only
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            changed = True
    try:
        yield
    finally:
        if changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


class Allowance(NamedTuple):
    """Where a rank may run, and for how much of the time."""

    cpus: set[int]
    quotas: dict[int, float]

    @classmethod
    def own(cls) -> Allowance:
        return cls(os.sched_getaffinity(0), cpu_quota.quotas())

    def time_among(self, neighbours: Sequence[Allowance]) -> float:
        """In CPUs, if each quota is divided evenly among the ranks under it."""
        shares = (
            quota / sum(group in other.quotas for other in neighbours)
            for group, quota in self.quotas.items()
        )
        return min(shares, default=math.inf)


class CoreShare:
    """Limits MXNet and BLAS to this rank's part of the cores, and of a container's CPU time."""

    def __init__(self, own: Allowance, neighbours: Sequence[Allowance]) -> None:
        """`neighbours` are all the ranks of the host, this one among them."""
        rivals = sum(1 for other in neighbours if other.cpus & own.cpus)
        logical, time = psutil.cpu_count() or 1, own.time_among(neighbours)
        cores = len(own.cpus) * (psutil.cpu_count(logical=False) or logical) // logical
        self.crowded = rivals > len(own.cpus) or time < 1
        self._threads = max(1, int(min(cores // rivals, time)))
        has_part = rivals > 1 or time < len(own.cpus)
        self._active = has_part and not _is_set("OMP_NUM_THREADS", "MXNET_OMP_MAX_THREADS")
        self._limited: set[int] = set()
        setter = ctypes.cast(LIB.MXSetNumOMPThreads, ctypes.c_void_p)
        self._call = (ctypes.c_void_p * 2)(setter, self._threads)
        if self._active:
            hooks.note("OpenMP, BLAS", "Keeps the ranks of a host from fighting over its cores.")
            check_call(LIB.MXSetNumOMPThreads(self._threads))
            if not _is_set("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
                threadpoolctl.threadpool_limits(self._threads, "blas")
            # MXNet replaces its workers whenever the process forks, as a DataLoader does.
            hooks.at_fork("Limits MXNet's new threads again.", after_in_parent=self._limited.clear)

    def apply(self, context: mx.Context) -> None:
        """OpenMP's limit belongs to a thread, so it is set from the context's own worker."""
        if self._active and context.device_type == "cpu" and context.device_id not in self._limited:
            self._limited.add(context.device_id)
            # A task in Python would deadlock with a fork, which holds the GIL until it has run.
            run_on_worker(library().kvstore_hvd_limit_threads, context, self._call)


def run_on_worker(
    task: Callable[..., object], context: mx.Context, argument: object = None
) -> None:
    where = (ctypes.c_int * 2)(context.device_typeid, context.device_id)
    check_call(LIB.MXEnginePushSync(task, argument, None, where, None, 0, None, 0, None, 0, None))


def _is_set(*variables: str) -> bool:
    return any(os.environ.get(variable, "").strip() for variable in variables)
