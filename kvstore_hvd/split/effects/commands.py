"""The programs that a script starts. Rank 0 runs each, and all ranks get its status and output."""

from __future__ import annotations

import io
import os
import weakref
from subprocess import Popen
from typing import Any

from kvstore_hvd.hooks import Method
from kvstore_hvd.split.effects import meetings, paths, roles
from kvstore_hvd.split.effects.relays import relayed
from kvstore_hvd.split.effects.replacing import replace
from kvstore_hvd.split.effects.roles import Role

_STREAMS = "stdin", "stdout", "stderr"
# On the other ranks, such an object has no process behind it.
_shared = weakref.WeakKeyDictionary["Popen[Any]", paths.Changes]()
_pids: set[int] = set()


def install() -> None:
    @replace(os, "system")
    def system(original: Method, command: Any) -> int:
        """Only rank 0 runs a command."""
        if roles.is_together():
            meetings.meet("os.system()")
            return paths.Changes().after(lambda: original(command))
        return original(command)

    @replace(Popen, "__init__")
    def start(original: Method, process: Any, args: Any, *more: Any, **kwargs: Any) -> None:
        """Only rank 0 runs a command."""
        if not roles.is_together():
            original(process, args, *more, **kwargs)
            return

        def run() -> tuple[int, dict[str, Any]]:
            original(process, args, *more, **kwargs)
            streams = {name: getattr(process, name) for name in _STREAMS}
            return process.pid, {name: _coding(pipe) for name, pipe in streams.items() if pipe}

        changes = paths.Changes()
        process.pid, pipes = meetings.call("the start of a program", run)
        if not meetings.is_first():
            _stand_in(process, args, pipes)
        for name in pipes.keys() - {"stdin"}:
            pipe, coding = getattr(process, name), pipes[name]
            relay = relayed(f"a program's {name}", pipe.detach() if coding else pipe)
            setattr(process, name, io.TextIOWrapper(relay, *coding) if coding else relay)
        _shared[process] = changes
        _pids.add(process.pid)

    @replace(Popen, "communicate", "poll", "wait", "send_signal")
    def ask(original: Method, process: Any, *args: Any, **kwargs: Any) -> Any:
        """All ranks get rank 0's answer."""
        if process in _shared and roles.is_together():
            meetings.meet(f"Popen.{original.__name__}()")
            result, process.returncode = _shared[process].after(
                lambda: (original(process, *args, **kwargs), process.returncode)
            )
            return result
        if process not in _shared or meetings.is_first():
            return original(process, *args, **kwargs)
        return (None, None) if original.__name__ == "communicate" else process.returncode or 0

    @replace(os, "kill", "killpg", "getpgid", "waitpid")
    def by_number(original: Method, pid: int, *args: Any) -> Any:
        """On another host, the number of rank 0's child may be a stranger's."""
        _, caller = next(roles.callers())
        if caller.startswith("multiprocessing."):  # or that of a worker of this rank's
            return original(pid, *args)
        if pid in _pids and roles.is_together():
            return meetings.call(f"os.{original.__name__}()", lambda: original(pid, *args))
        if pid in _pids and not meetings.is_first() and roles.current() is Role.UNORDERED:
            return None
        return original(pid, *args)


def _coding(pipe: Any) -> tuple[str, ...]:
    """Empty for a binary pipe."""
    return (pipe.encoding, pipe.errors or "strict") if isinstance(pipe, io.TextIOWrapper) else ()


def _stand_in(process: Any, args: Any, pipes: dict[str, Any]) -> None:
    process.args, process.returncode = args, None
    for name in _STREAMS:
        pipe = None
        if name in pipes:
            mode = ("w" if name == "stdin" else "r") + ("" if pipes[name] else "b")
            with roles.forced(Role.OWN):
                pipe = open(os.devnull, mode)  # noqa: SIM115
        setattr(process, name, pipe)
