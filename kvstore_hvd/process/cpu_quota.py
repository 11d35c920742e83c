"""Reads the limits on this process's CPU time, by which a container gets "2 CPUs" of a large host.

Such a process still sees all the host's cores. With a thread for each, it uses up its time early in
every period, and then stands still. A limit belongs to a control group (cgroup), and holds for all
the processes in and below that group together.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path, PurePath

MEMBERSHIPS, MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def quotas() -> dict[int, float]:
    """How many CPUs each limited group above this process may use. A group is known by its folder's
    inode, since its path differs from container to container."""
    found = {}
    for folder, files in _groups():
        # A group without a limit has no such files, or says "max" or -1.
        with contextlib.suppress(OSError, ValueError):
            time, period = " ".join((folder / name).read_text() for name in files).split()
            if int(time) > 0:
                found[folder.stat().st_ino] = int(time) / int(period)
    return found


def _groups() -> Iterator[tuple[Path, list[str]]]:
    """A container may have its own group at the top of the mount, so some folders do not exist."""
    lines = os.fsdecode(MEMBERSHIPS.read_bytes()).splitlines() if MEMBERSHIPS.exists() else []
    for line in lines:
        _, controllers, path = line.split(":", 2)
        own = PurePath(path.lstrip("/"))
        for group in (own, *own.parents):
            if not controllers:  # cgroup v2
                yield MOUNT / group, ["cpu.max"]
            elif "cpu" in controllers.split(","):
                yield MOUNT / "cpu" / group, ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
