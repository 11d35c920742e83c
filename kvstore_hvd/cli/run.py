"""Runs a script that has never heard of the plugin, in this process."""

from __future__ import annotations

import importlib
import os
import runpy
import sys
import types
from importlib.machinery import SourceFileLoader

import psutil

from kvstore_hvd.cli.replacing import means_split

BALANCE_NEEDS_SPLIT = (
    "--balance needs --split. In a script that uses the store, write "
    "DistributedLoader(batches, kv, balance=True) in its place."
)


def run(
    script: str, arguments: list[str], replaced: list[str], splits: bool, balance: bool
) -> None:
    if not os.path.isfile(script):
        sys.exit(f"kvstore-hvd run: there is no file {script!r}. Give the path of a Python script.")
    if means_split(script, replaced):
        splits, replaced = True, []
    if balance and not splits:
        sys.exit(f"kvstore-hvd run: {BALANCE_NEEDS_SPLIT}")

    if splits and (variables := hash_variables()):
        # Python reads the variable only as it starts.
        os.environ.update(variables)
        os.execv(sys.executable, [sys.executable, *psutil.Process().cmdline()[1:]])

    # These need MXNet, unlike `install` and `doctor`.
    from kvstore_hvd import toolkits
    from kvstore_hvd.frontends import registry

    for name in replaced:
        try:
            registry.replace(name)
        except ValueError as error:
            sys.exit(f"kvstore-hvd run: {error}")
    if splits:
        importlib.import_module("kvstore_hvd.split").start(balance)
    elif replaced and registry.job_size() > 1:
        toolkits.watch_imports()
    sys.argv = [script, *arguments]
    sys.path[0] = os.path.dirname(os.path.realpath(script))
    if splits:
        with importlib.import_module("kvstore_hvd.split.effects.endings").shown_once():
            _run_as_main(script)
    else:
        runpy.run_path(script, run_name="__main__")


def hash_variables() -> dict[str, str]:
    """Under --split, a set of strings must have the same order on all ranks."""
    is_random = os.environ.get("PYTHONHASHSEED", "") in ("", "random")
    return {"PYTHONHASHSEED": "0"} if is_random else {}


def _run_as_main(script: str) -> None:
    """runpy would drop the module at once, and with it the files that exit handlers write to."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = os.path.abspath(script)
    main.__loader__ = loader = SourceFileLoader("__main__", main.__file__)
    source = loader.get_data(main.__file__)
    exec(compile(source, main.__file__, "exec", dont_inherit=True), vars(main))
