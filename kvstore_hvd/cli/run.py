"""Runs a script that has never heard of the plugin, in this process."""

from __future__ import annotations

import os
import runpy
import sys


def run(script: str, arguments: list[str], replaced: list[str]) -> None:
    if not os.path.isfile(script):
        sys.exit(f"kvstore-hvd run: there is no file {script!r}. Give the path of a Python script.")

    from kvstore_hvd.frontends import registry  # needs MXNet, unlike the other commands

    for name in replaced:
        try:
            registry.replace(name)
        except ValueError as error:
            sys.exit(f"kvstore-hvd run: {error}")
    sys.argv = [script, *arguments]
    sys.path[0] = os.path.dirname(os.path.realpath(script))
    runpy.run_path(script, run_name="__main__")
