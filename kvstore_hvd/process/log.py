"""Messages about the job, on the logger "kvstore_hvd"."""

from __future__ import annotations

import logging
import sys
from typing import TextIO

from kvstore_hvd.process import events

_logger = logging.getLogger("kvstore_hvd")
# The real stderr of a rank whose own has been silenced.
last_resort: TextIO | None = None


def warning(text: str) -> None:
    _logger.warning("kvstore_hvd: %s", text)


def fatal(text: str) -> None:
    """Says why the job has failed."""
    ending(text)
    events.send("failed", text)


def ending(text: str) -> None:
    """Why a job ends reaches stderr however logging is set up, and even if it is stuck."""
    stream = last_resort or sys.__stderr__
    if stream and not stream.closed:
        stream.write(f"kvstore_hvd: {text}\n")
        stream.flush()
    if _logger.hasHandlers():
        _logger.critical("kvstore_hvd: %s", text)


def trace(text: str) -> None:
    """For lines that an option has asked for, which no set-up of logging should hide."""
    (last_resort or sys.stderr).write(f"{text}\n")
