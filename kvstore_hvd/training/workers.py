"""Makes a rank's forks, pools and DataLoader workers safe.

A scheduler warns every process of a job, but a rank needs its children for its last step. So once
the rank catches those signals, its forked children end only on a signal from the rank itself, as a
pool sends it. A DataLoader's workers always behave so, and they end when their rank has gone.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import threading
import time
import traceback
from typing import Any

import mxnet as mx
import psutil

from kvstore_hvd import hooks, job
from kvstore_hvd.hooks import Method, wrap
from kvstore_hvd.mxcompat import loaders
from kvstore_hvd.native.library import library
from kvstore_hvd.process import exits, launcher, threads
from kvstore_hvd.training import preemption

_forking = threading.local()


def install() -> None:
    hooks.at_fork(
        "Keeps a scheduler's signals from a rank's children.",
        before=_before_fork,
        after_in_parent=_unblock,
        after_in_child=_in_child,
    )

    @wrap(loaders.MODULE, loaders.WORKER_START)
    def start_worker(original: Method, *args: Any) -> None:
        """Has a DataLoader's worker obey its rank alone, and end with it."""
        # Under a fork server, this is the rank and getppid() is the server.
        if _in_a_job() and (rank := multiprocessing.parent_process()):
            for number in preemption.SIGNALS:
                library().kvstore_hvd_obey_parent(number, rank.pid, True)
            threading.Thread(target=_end_with, args=[rank.pid], daemon=True).start()
        original(*args)


def _in_a_job() -> bool:
    return bool(job.running) or launcher.is_rank()


def _before_fork() -> None:
    _forking.mask = None
    if not _in_a_job():
        return
    library()  # the child must share its page with the rank
    if job.running and not threads.is_helper():
        _drain()
    # Python would drop a signal that reaches the child before it has its own handlers.
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, preemption.SIGNALS)
    _forking.parent = os.getpid()


def _drain() -> None:
    """MXNet drains its engine in a fork, but with the GIL held, which a queued task may need."""
    try:
        mx.nd.waitall()
    except mx.MXNetError:  # Python would ignore it here, and MXNet raises it only once
        exits.abort(f"A computation has failed, which ends the job.\n{traceback.format_exc()}")


def _in_child() -> None:
    if _forking.mask is None:
        return
    try:
        preemption.remove_handlers()
        for number in preemption.SIGNALS:
            if signal.getsignal(number) == signal.SIG_DFL:
                library().kvstore_hvd_obey_parent(number, _forking.parent, False)
    finally:
        _unblock()


def _unblock() -> None:
    if _forking.mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _end_with(pid: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        rank = psutil.Process(pid)
        while rank.is_running() and rank.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    os._exit(1)
