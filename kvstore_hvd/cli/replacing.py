"""Says when `run --replace` means `--split`.

A script that asks for MXNet's `device` or `local` store was written for one process. With our store
in that place, all ranks would train on the same batches, and their gradients would add up. Only a
toolkit's adapter divides the data. `--split` must begin before the script's first line, so the
script's text has to show whether an adapter will take over.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from pathlib import Path

from kvstore_hvd.process import launcher

# To import one of these, or anything within it, is to import what toolkits/ adapts.
_ADAPTED = "gluonts.mx.", "sockeye.train."


def means_split(script: str, replaced: list[str]) -> bool:
    names = {name.strip().lower() for name in replaced}
    if not names & {"device", "local"} or launcher.announced_size()[1] == 1:
        return False
    is_adapted = any(f"{name}.".startswith(_ADAPTED) for name in _certain_imports(script))
    return not (is_adapted and "device" in names)


def _certain_imports(script: str) -> Iterator[str]:
    """An import in a function or under a condition may never happen."""
    for statement in ast.parse(Path(script).read_bytes(), script).body:
        if isinstance(statement, ast.Import):
            yield from (alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            yield from (f"{statement.module}.{alias.name}" for alias in statement.names)
