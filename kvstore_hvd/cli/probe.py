"""Looks at the installed packages from child processes, since a broken one may crash."""

from __future__ import annotations

import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from importlib import invalidate_caches, metadata, util
from pathlib import Path
from typing import Any

_MXNET = """
import mxnet
facts = {"version": mxnet.__version__, "folder": mxnet.__path__[0],
         "cuda": mxnet.runtime.Features().is_enabled("CUDA")}
"""
_HOROVOD = """
import horovod, horovod.mxnet as hvd
built = {"MPI": hvd.mpi_built(), "Gloo": hvd.gloo_built(), "NCCL": hvd.nccl_built()}
facts = {"version": horovod.__version__, "built": [name for name in built if built[name]]}
"""
_KERNELS = """
from kvstore_hvd.native.library import library
library()
facts = {}
"""
_EMBEDDING = """
import mxnet as mx
from kvstore_hvd.options import switch_variable
from kvstore_hvd.native import embedding
facts = {"off": switch_variable(embedding.SWITCH) is False, "obstacle": embedding.obstacle()}
table = mx.nd.ones((1000, 1))
table.attach_grad(stype="row_sparse")
with mx.autograd.record():
    rows = mx.nd.Embedding(mx.nd.array([7, 3, 7]), table, 1000, 1, sparse_grad=True)
rows.backward()
found = table.grad.indices.asnumpy().tolist(), table.grad.data.asnumpy().tolist()
if found != ([3, 7], [[1], [2]]):
    raise ArithmeticError(f"it gives the wrong gradient {found}")
"""
_MPI4PY = """
import mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
facts = {"version": mpi4py.__version__}
"""


@dataclass
class Report:
    """What a child process has found out about a package, or why it could not."""

    facts: dict[str, Any]
    failure: str = ""


def mxnet() -> Report:
    return _ask(_MXNET)


def horovod() -> Report:
    return _ask(_HOROVOD)


def kernels() -> Report:
    return _ask(_KERNELS)


def embedding() -> Report:
    return _ask(_EMBEDDING)


def mpi4py() -> Report:
    return _ask(_MPI4PY)


def horovod_frameworks() -> dict[str, str]:
    """The framework versions that the installed Horovod was built for."""
    folder = package_folder("horovod")
    if folder is None or not (folder / "metadata.json").exists():
        return {}
    return json.loads((folder / "metadata.json").read_text())


def package_folder(name: str) -> Path | None:
    invalidate_caches()
    spec = util.find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None


def version(distribution: str) -> str | None:
    invalidate_caches()
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def environment() -> dict[str, str]:
    """This process's variables, as they would be with its environment activated. A child's MXNet
    comes without the plugin, so that a fault of one is not taken for a fault of the other."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])
    return {**os.environ, "PATH": path, "KVSTORE_HVD_AUTOLOAD": "0"}


def program(name: str) -> str | None:
    return shutil.which(name, path=environment()["PATH"])


def python_command(code: str) -> list[str]:
    """It imports what is installed, even in a folder that holds this package's unbuilt source."""
    return [sys.executable, "-c", f"import sys; sys.path = list(filter(None, sys.path))\n{code}"]


def _ask(code: str) -> Report:
    child = subprocess.run(
        python_command(f"{code}\nimport json; print(); print(json.dumps(facts))"),
        env=environment(),
        capture_output=True,
        text=True,
        errors="replace",
    )
    if child.returncode == 0:
        return Report(json.loads(child.stdout.splitlines()[-1]))
    if child.returncode < 0:
        return Report({}, f"it crashes with {signal.Signals(-child.returncode).name}")
    lines = child.stderr.strip().splitlines() or [f"exit status {child.returncode}"]
    return Report({}, next((line for line in reversed(lines) if "Error" in line), lines[-1]))
