"""Tells the script's own threads from those that work on their behalf."""

from __future__ import annotations

import threading


def is_helper(thread: threading.Thread | None = None) -> bool:
    """Whether it is a thread of the plugin's, or one of MXNet's that calls back into Python."""
    thread = thread or threading.current_thread()
    return thread.name.startswith(("kvstore_hvd", "Dummy-"))


def has_siblings(thread: threading.Thread) -> bool:
    """Whether the script runs other such threads. Libraries keep daemons, which do not count."""
    return any(
        other.daemon == thread.daemon and not is_helper(other)
        for other in threading.enumerate()
        if other not in (thread, threading.main_thread())
    )
