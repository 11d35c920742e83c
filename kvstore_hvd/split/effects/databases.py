"""The files of SQLite, HDF5, netCDF and LMDB, which compiled code changes while they are open.

A script reads back through the handle by which it writes, so every rank needs a file that works.
Rank 0 has the real one, and the other ranks make the same changes to private copies. Anything may
happen to a file while it is closed, so each opening for writing begins with a new copy.
"""

from __future__ import annotations

import errno
import functools
import os
import shutil
import urllib.parse
from types import ModuleType
from typing import Any, Callable

import wrapt

from kvstore_hvd import hooks
from kvstore_hvd.hooks import Method
from kvstore_hvd.split import lockstep
from kvstore_hvd.split.effects import meetings, paths, private, roles
from kvstore_hvd.split.effects.replacing import reach_copies, replace
from kvstore_hvd.split.effects.roles import Role

Opener = Callable[[Any], Any]
_READ_ONLY = (
    'If it is only read, open it with mode "r", with readonly=True for lmdb, or by a URI with '
    "mode=ro for sqlite3."
)


def install() -> None:
    wrapt.register_post_import_hook(_adapt_h5py, "h5py")
    wrapt.register_post_import_hook(_adapt_lmdb, "lmdb")
    wrapt.register_post_import_hook(_adapt_netcdf, "netCDF4")
    wrapt.register_post_import_hook(_adapt_sqlite, "sqlite3")
    wrapt.register_post_import_hook(_adapt_tables, "tables")


def _adapt_sqlite(sqlite3: ModuleType) -> None:
    @replace(sqlite3, "connect")
    def connect(original: Method, database: Any, *args: Any, **kwargs: Any) -> Any:
        """Only rank 0 writes to the real database."""
        name, uri = os.fsdecode(database), None
        if name.startswith("file:") and (kwargs.get("uri") or any(args[6:7])):
            uri = urllib.parse.urlsplit(name)
            name = urllib.parse.unquote(uri.path)
        mode = dict(urllib.parse.parse_qsl(uri.query)).get("mode") if uri else None

        def opener(path: str) -> Any:
            place = f"file:{urllib.parse.quote(path)}?{uri.query}" if uri else path
            return original(place, *args, **kwargs)

        if name in ("", ":memory:") or mode == "memory":
            return original(database, *args, **kwargs)
        if mode == "ro":
            return _for_reading("sqlite3.connect()", name, opener)
        return _for_writing("sqlite3.connect()", name, opener, keeps_content=True)

    reach_copies()


def _adapt_h5py(h5py: ModuleType) -> None:
    @hooks.wrap(h5py.File, "__init__")
    def construct(
        original: Method, file: object, name: Any, mode: str = "r", *args: Any, **kwargs: Any
    ) -> None:
        """Only rank 0 writes to the real file."""
        _by_mode(
            "h5py.File()", name, mode, lambda path: original(file, path, mode, *args, **kwargs)
        )

    stock = h5py.File.filename.fget
    filename = property(lambda file: private.original_of(stock(file)))
    hooks.assign(h5py.File, "filename", filename, "A copy goes by the real file's name.")


def _adapt_tables(tables: ModuleType) -> None:
    """PyTables also serves pandas. The hook lies below the place where a File notes its name."""

    @hooks.wrap(tables.File, "_g_new")
    def connect(original: Method, file: object, name: Any, mode: str, **options: Any) -> None:
        """Only rank 0 writes to the real file."""
        _by_mode("PyTables", name, mode, lambda path: original(file, path, mode, **options))


def _adapt_netcdf(netcdf: ModuleType) -> None:
    """The constructor of a compiled class cannot be replaced, so a subclass takes its name."""
    stock = netcdf.Dataset

    class StandIn(type):
        """The library's own subclasses, such as Group, still count as one."""

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, stock) if cls is stand_in else super().__instancecheck__(value)

    def construct(file: object, filename: Any, mode: str = "r", *args: Any, **kwargs: Any) -> None:
        opener = functools.partial(stock.__init__, file)
        _by_mode("netCDF4.Dataset()", filename, mode, lambda p: opener(p, mode, *args, **kwargs))

    members = {"__init__": construct, "__module__": netcdf.__name__, "__slots__": ()}
    stand_in = StandIn("Dataset", (stock,), members)
    hooks.assign(netcdf, "Dataset", stand_in, "Only rank 0 writes to the real file.")


def _adapt_lmdb(lmdb: ModuleType) -> None:
    def connect(original: Method, _: object, args: Any, kwargs: Any) -> Any:
        options = {**dict(zip(("path", "map_size", "subdir", "readonly"), args)), **kwargs}
        if not paths.name_of(path := options.get("path")):
            return original(*args, **kwargs)
        is_folder = options.get("subdir", True)

        def opener(file: Any) -> Any:
            place = os.path.dirname(file) if is_folder else file
            if args:
                return original(place, *args[1:], **kwargs)
            return original(**{**kwargs, "path": place})

        file = os.path.join(os.fsdecode(options["path"]), "data.mdb") if is_folder else path
        if options.get("readonly"):
            return _for_reading("lmdb.open()", file, opener)
        return _for_writing("lmdb.open()", file, opener, keeps_content=True)

    # Both names are of one compiled class, which allows no subclass. A proxy serves `isinstance`.
    proxy = wrapt.FunctionWrapper(lmdb.Environment, connect)
    for name in ("open", "Environment"):
        hooks.assign(lmdb, name, proxy, "Only rank 0 writes to the real database.")


def _by_mode(what: str, path: Any, mode: str, opener: Opener) -> Any:
    if not paths.name_of(path):  # such as a file object
        return opener(path)
    if mode in ("r", "rs"):
        return _for_reading(what, path, opener)
    return _for_writing(what, path, opener, keeps_content=str(mode).startswith(("a", "r+")))


def _for_reading(what: str, path: Any, opener: Opener) -> Any:
    # The libraries lock a file that is open for writing, so then each rank keeps to its own.
    if paths.is_changing(paths.name_of(path)) and roles.is_together() and _all_write(what, path):
        return opener(paths.locate(path))
    return paths.read(what, path, opener)


def _for_writing(what: str, path: Any, opener: Opener, keeps_content: bool) -> Any:
    role = roles.current()
    if role is Role.OWN:
        return opener(paths.locate(path))
    if role is Role.UNORDERED:
        if keeps_content:
            _require_copy(what, path)
        return opener(paths.unordered_target(path))

    if not _all_write(what, path):
        if not meetings.is_first():
            private.drop_copy(private.original_of(paths.name_of(paths.locate(path))))
        if keeps_content:
            with meetings.group.collective_log.excused():
                paths.read_together(what, path, functools.partial(_copy, path))
    target, opened = paths.unordered_target(path), []
    # The others get rank 0's error, such as for a missing folder, which a copy would not give.
    meetings.act(lambda: opened.append(opener(target)))
    return opened[0] if opened else opener(target)


def _require_copy(what: str, path: Any) -> None:
    """Without a meeting, a rank could copy the file while rank 0 is changing it."""
    if meetings.is_first():
        has_copy = private.noted_size(paths.name_of(path)) is not None
    else:
        has_copy = paths.locate(path) != path
    if not has_copy and os.path.exists(path):
        raise RuntimeError(
            f"Under --split, {what} cannot open {os.fsdecode(path)} for changes in a thread or a "
            "child process, since the ranks cannot agree there on what it holds. Open it for "
            f"writing in the main thread first. {_READ_ONLY}"
        )


def _all_write(what: str, path: Any) -> bool:
    """Whether each rank has its file open for writing already. This is a meeting."""
    paths.meet(what, [paths.name_of(path)])
    with lockstep.alone():
        return all(
            meetings.group.gather_counts(private.is_written(paths.name_of(paths.locate(path))))
        )


def _copy(path: Any, source: Any) -> None:
    if meetings.is_first() or not os.path.isfile(source):
        return
    target = paths.unordered_target(path)
    if paths.name_of(source) == paths.name_of(target):  # Another host has just got its copy.
        return
    folder, needed = os.path.dirname(target), os.stat(source).st_blocks * 512
    hosts = meetings.group.hosts
    copies = hosts[1:].count(hosts[meetings.group.rank])
    if needed * copies > shutil.disk_usage(folder).free:
        raise OSError(
            errno.ENOSPC,
            f"Under --split, each rank but the first writes to a copy of {os.fsdecode(path)}, and "
            f"TMPDIR has no room for that. Set it to a larger folder. {_READ_ONLY}",
        )
    with open(source, "rb") as reader, open(target, "wb") as writer:
        _copy_around_holes(reader.fileno(), writer.fileno())


def _copy_around_holes(source: int, target: int) -> None:
    """With `writemap`, LMDB's file is as long as its map, which is often a terabyte."""
    os.ftruncate(target, os.fstat(source).st_size)
    end = 0
    while True:
        try:
            start = os.lseek(source, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:  # No data follows.
                return
            raise
        length = os.lseek(source, start, os.SEEK_HOLE) - start
        os.lseek(target, start, os.SEEK_SET)
        end = start + os.sendfile(target, source, start, length)
