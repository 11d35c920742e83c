"""Names the cause and the remedy of a broken installation."""

from __future__ import annotations

import json
import os
import platform
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from kvstore_hvd.cli import build, cuda, probe
from kvstore_hvd.hooks import Hook

_INSTALL = "Run `kvstore-hvd install`."
_REBUILD = "Run `kvstore-hvd install --rebuild`."
_REINSTALL = "Install kvstore_hvd again, with `pip install --force-reinstall --no-deps .`"
_EMBEDDING_OFF = "KVSTORE_HVD_FAST_EMBEDDING=0"
_BINDING = "--binding-args=--bind-to none --map-by slot"
_JOB_SECONDS = 120


class _Findings:
    """Prints what the checks find, and counts the problems."""

    def __init__(self) -> None:
        self.problems = 0
        self.hooks: list[Hook] = []

    def good(self, subject: str, text: str) -> None:
        print(f"ok      {subject}: {text}", flush=True)

    def note(self, subject: str, text: str) -> None:
        print(f"note    {subject}: {text}", flush=True)

    def bad(self, subject: str, cause: str, remedy: str) -> None:
        self.problems += 1
        print(f"PROBLEM {subject}: {cause}\n        {remedy}", flush=True)


def examine() -> int:
    """Prints the findings and returns the exit status."""
    findings = _Findings()
    findings.good("Python", f"{platform.python_version()} on {platform.machine()}")
    findings.good("kvstore_hvd", probe.version("kvstore-hvd") or "not installed by pip")
    _check_numpy(findings)
    mxnet = _check_mxnet(findings)
    if mxnet:
        _check_native_code(findings)
    controllers = _check_horovod(findings, mxnet["version"], mxnet["cuda"]) if mxnet else []
    flags = _check_mpi(findings) if controllers != ["Gloo"] else []
    if not findings.problems:
        for controller in controllers:
            with tempfile.TemporaryDirectory() as folder:
                _check_job(findings, controller, flags, Path(folder, "report.json"))
    if not findings.problems:
        _print_hooks(findings.hooks)
    return 1 if findings.problems else 0


def _check_numpy(findings: _Findings) -> None:
    version = probe.version("numpy")
    if version is None:
        findings.bad("NumPy", "it is not installed", _INSTALL)
    elif [int(part) for part in re.findall(r"\d+", version)[:2]] < [1, 20]:
        findings.bad("NumPy", f"{version} is older than 1.20", _INSTALL)
    else:
        findings.good("NumPy", version)


def _check_mxnet(findings: _Findings) -> dict[str, Any] | None:
    mxnet = probe.mxnet()
    if mxnet.failure:
        findings.bad("MXNet", f"it cannot be imported: {mxnet.failure}", _INSTALL)
        return None
    findings.good("MXNet", f"{mxnet.facts['version']}, {'CUDA' if mxnet.facts['cuda'] else 'CPU'}")
    return mxnet.facts


def _check_native_code(findings: _Findings) -> None:
    if failure := probe.kernels().failure:
        findings.bad("Update kernels", failure, _REINSTALL)
    else:
        findings.good("Update kernels", "they load")
    subject, embedding = "Sparse Embedding's backward pass", probe.embedding()
    if embedding.failure:
        findings.bad(subject, embedding.failure, f"{_REINSTALL}, or set {_EMBEDDING_OFF}.")
    elif embedding.facts["off"]:
        findings.good(subject, f"MXNet's own, as {_EMBEDDING_OFF} asks")
    elif embedding.facts["obstacle"]:
        findings.note(subject, f"MXNet's own, which is slower: {embedding.facts['obstacle']}")
    else:
        findings.good(subject, "replaced, and its gradient is right")


def _check_horovod(findings: _Findings, mxnet_version: str, has_cuda: bool) -> list[str]:
    built_for = probe.horovod_frameworks().get("mxnet")
    if probe.package_folder("horovod") is None:
        findings.bad("Horovod", "it is not installed", _INSTALL)
    elif built_for is None:
        findings.bad("Horovod", "it was built without its MXNet extension", _INSTALL)
    elif built_for != mxnet_version:
        findings.bad(
            "Horovod", f"it was built for MXNet {built_for}, not {mxnet_version}", _INSTALL
        )
    elif (horovod := probe.horovod()).failure:
        findings.bad("Horovod", f"its MXNet extension does not load: {horovod.failure}", _REBUILD)
    elif problem := cuda.mismatch(has_cuda, horovod.facts["built"], os.environ):
        findings.bad("Horovod", problem, _INSTALL)
        try:
            cuda.build_variables(os.environ)
        except cuda.MissingToolError as error:
            findings.bad("CUDA", str(error), "Then run `kvstore-hvd install`.")
    else:
        built = horovod.facts["built"]
        findings.good(
            "Horovod", f"{horovod.facts['version']}, for MXNet {built_for} with {', '.join(built)}"
        )
        if build.lacks_mend():
            findings.bad("Horovod", "this build can crash in a broadcast on a busy host", _INSTALL)
        return [controller for controller in ("MPI", "Gloo") if controller in built]
    return []


def _check_mpi(findings: _Findings) -> list[str]:
    """Returns the flags that horovodrun needs for it."""
    mpirun = probe.program("mpirun")
    if mpirun is None:
        findings.bad("MPI", "there is no mpirun on the PATH", _INSTALL)
    elif (mpi4py := probe.mpi4py()).failure:
        findings.bad("MPI", f"mpi4py cannot be imported: {mpi4py.failure}", _INSTALL)
    else:
        banner = subprocess.run([mpirun, "--version"], capture_output=True, text=True).stdout
        version = re.search(r"\d+(\.\d+)+", banner)
        name = banner.partition("\n")[0]
        name = f"MPICH {version[0]}" if version and name.startswith("HYDRA") else name
        findings.good("MPI", f"{name}, mpi4py {mpi4py.facts['version']}")
        if version and "Open MPI" in name and int(version[0].partition(".")[0]) >= 5:
            advice = f"use `kvstore-hvd launch`, or give it {shlex.quote(_BINDING)}"
            findings.note("MPI", f"horovodrun passes flags that Open MPI 5 refuses, so {advice}")
            return [_BINDING]
    return []


def _check_job(findings: _Findings, controller: str, flags: list[str], report: Path) -> None:
    subject = f"2 ranks under {controller}"
    launcher = [
        sys.executable,
        "-m",
        "horovod.runner.launch",
        "-np",
        "2",
        f"--{controller.lower()}",
        "--disable-cache",  # it lies under HOME, which may be read-only
        *flags,
    ]
    command = probe.python_command("from kvstore_hvd.cli import trial; trial.run(sys.argv[1])")
    job = subprocess.run(
        ["timeout", "--kill-after=5", str(_JOB_SECONDS), *launcher, *command, str(report)],
        env=probe.environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if job.returncode == 0:
        findings.good(subject, "a broadcast and a sum are right, and so is a step of Adam")
        facts = json.loads(report.read_text())
        findings.hooks = findings.hooks or [Hook(*fields) for fields in facts["hooks"]]
        way = facts["way"]
        if not facts["shared"]:
            findings.note(subject, f"gradients are summed {way}")
        else:
            findings.good(subject, f"gradients are summed with {way}")
        return
    print("\n".join(job.stdout.splitlines()[-30:]))
    if job.returncode == 124:
        remedy = "Check that this host's name resolves, and that no firewall blocks loopback."
        findings.bad(subject, f"the job did not end in {_JOB_SECONDS} s", remedy)
    elif re.search(r"signal \d+|Segmentation fault|Exit code: (13[2-9]|-\d)", job.stdout):
        cause = "a rank crashed, as when Horovod was compiled against another MXNet or MPI"
        findings.bad(subject, cause, _REBUILD)
    else:
        findings.bad(subject, "the job failed with the output above", _REBUILD)


def _print_hooks(hooks: list[Hook]) -> None:
    occasions: dict[str, dict[str, list[str]]] = {}
    for hook in hooks:
        occasions.setdefault(hook.when, {}).setdefault(hook.reason, []).append(hook.target)
    for when, reasons in occasions.items():
        print(f"\nChanged {when}:")
        for reason, targets in reasons.items():
            print(f"  {', '.join(targets)}\n      {reason}")
