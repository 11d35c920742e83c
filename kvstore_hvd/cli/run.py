"""Runs a script that has never heard of the plugin, in this process."""

from __future__ import annotations

import importlib
import os
import runpy
import sys


def run(script: str, arguments: list[str], replaced: list[str], splits: bool) -> None:
    if not os.path.isfile(script):
        sys.exit(f"kvstore-hvd run: there is no file {script!r}. Give the path of a Python script.")

    # These need MXNet, unlike `install` and `doctor`.
    from kvstore_hvd import toolkits
    from kvstore_hvd.frontends import registry

    for name in replaced:
        try:
            registry.replace(name)
        except ValueError as error:
            sys.exit(f"kvstore-hvd run: {error}")
    if splits:
        importlib.import_module("kvstore_hvd.split").start()
    elif replaced and registry.job_size() > 1:
        toolkits.watch_imports()
    sys.argv = [script, *arguments]
    sys.path[0] = os.path.dirname(os.path.realpath(script))
    runpy.run_path(script, run_name="__main__")
