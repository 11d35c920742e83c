"""Keeps a signal to the whole job from killing a DataLoader's workers, whom the rank needs for its
last step."""

from __future__ import annotations

import os
import threading
import time
from typing import Any

from kvstore_hvd.comm import job, launcher
from kvstore_hvd.frontends.wrapping import Method, wrap
from kvstore_hvd.mxcompat import loaders
from kvstore_hvd.native.library import library


def install() -> None:
    @wrap(loaders.MODULE, loaders.WORKER_START)
    def start_worker(original: Method, *args: Any) -> None:
        if job.running or launcher.is_rank():
            library().kvstore_hvd_obey_parent_only()
            threading.Thread(target=_end_with_parent, args=[os.getppid()], daemon=True).start()
        original(*args)


def _end_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)
