"""The `kvstore-hvd` command. `install` and `doctor` must work without a working MXNet."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from kvstore_hvd.cli import doctor, install, probe, run


def main() -> None:
    parser = argparse.ArgumentParser(prog="kvstore-hvd", description="Horovod training for MXNet.")
    version = probe.version("kvstore-hvd") or "(not installed by pip)"
    parser.add_argument("--version", action="version", version=f"%(prog)s {version}")
    commands = parser.add_subparsers(dest="command", required=True)

    installer = commands.add_parser("install", help="add MXNet and MPI, and build Horovod for them")
    installer.add_argument(
        "--mxnet",
        choices=install.MXNET_VERSIONS,
        help=f"the MXNet to use (default: the installed one, else {install.MXNET_VERSIONS[0]})",
    )
    installer.add_argument(
        "--rebuild", action="store_true", help="ignore the installed and the cached Horovod"
    )

    commands.add_parser("doctor", help="check the installation with a real job on two ranks")

    runner = commands.add_parser("run", help="run an unmodified script with the plugin loaded")
    runner.add_argument(
        "--replace",
        action="append",
        default=[],
        metavar="NAME",
        help="a store name, such as dist_sync, that shall give the Horovod store; repeatable",
    )
    runner.add_argument(
        "--split", action="store_true", help="distribute a script that was written for one process"
    )
    runner.add_argument(
        "--balance", action="store_true", help="with --split, give faster ranks more of each batch"
    )
    runner.add_argument("script")
    runner.add_argument("arguments", nargs=argparse.REMAINDER)

    commands.add_parser("launch", help="run horovodrun, with restarts and time for a last save")

    exporter = commands.add_parser("export", help="turn a checkpoint into a plain params file")
    exporter.add_argument("checkpoint", type=Path, help="its folder")
    exporter.add_argument("file", type=Path, help="the params file to write")
    exporter.add_argument("--net", help="its key or index, if the checkpoint holds several")

    if sys.argv[1:2] == ["launch"]:  # most of its flags are horovodrun's
        sys.exit(_launch(sys.argv[2:]))
    args = parser.parse_args()
    if args.command == "install":
        install.install(args.mxnet, args.rebuild)
    elif args.command == "doctor":
        sys.exit(doctor.examine())
    elif args.command == "export":
        _export(args.checkpoint, args.file, args.net)
    else:
        # argparse drops a "--" that follows the script's name, but it is the script's.
        start = len(sys.argv) - len(args.arguments)
        start -= sys.argv[start - 1] == "--"
        run.run(args.script, sys.argv[start:], args.replace, args.split, args.balance)


def _launch(words: list[str]) -> int:
    try:
        from kvstore_hvd.cli.launch import launch
    except ImportError as error:
        sys.exit(f"kvstore-hvd launch: {error}. Run `kvstore-hvd install`.")
    return launch(words)


def _export(checkpoint: Path, file: Path, net: str | None) -> None:
    try:
        from kvstore_hvd.checkpoint.export import export

        print(f"Wrote {export(checkpoint, file, net)} tensors to {file}.")
    except (ImportError, OSError, ValueError) as error:
        sys.exit(f"kvstore-hvd export: {error}")
