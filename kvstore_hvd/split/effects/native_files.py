"""The files that compiled code opens by name: MXNet's and OpenCV's."""

from __future__ import annotations

import ctypes
import os
from types import ModuleType
from typing import Any

import mxnet as mx
import wrapt

from kvstore_hvd import hooks
from kvstore_hvd.hooks import Method
from kvstore_hvd.mxcompat import MXNET_2
from kvstore_hvd.mxcompat.c_api import LIB, check_call
from kvstore_hvd.split.effects import meetings, paths, roles
from kvstore_hvd.split.effects.replacing import replace

# The position of the path among each function's arguments.
_WRITERS = {"MXNDArraySave": 0, "MXSymbolSaveToFile": 1}
if MXNET_2:
    _WRITERS["MXNDArrayLegacySave"] = 0
_READERS = {"MXNDArrayLoad": 0, "MXSymbolCreateFromFile": 0, "MXRecordIOReaderCreate": 0}

_record_files: dict[int, int] = {}  # the descriptor behind each RecordIO writer's handle


def install() -> None:
    for name, position in _WRITERS.items():
        _by_path(name, position, paths.write)
    for name, position in _READERS.items():
        _by_path(name, position, paths.read)
    _share_record_writers()

    @hooks.wrap(LIB, "MXDataIterCreateIter")
    def create_iterator(
        original: Method, kind: Any, count: Any, keys: Any, values: Any, out: Any
    ) -> int:
        """Its files may have rank 0's names, or be open for writing."""
        for n, key in enumerate(keys):
            if key.startswith((b"path_", b"data_csv", b"label_csv")) or key.endswith(b"_libsvm"):
                values[n] = paths.read("a DataIter", values[n], lambda path: path)
        return original(kind, count, keys, values, out)

    @replace(mx.profiler, "set_config", "set_state", "dump", "dumps", "pause", "resume")
    def profile(original: Method, *args: Any, **kwargs: Any) -> Any:
        """The profile is rank 0's."""
        if roles.is_together():
            return meetings.call("the profiler", lambda: original(*args, **kwargs))
        return original(*args, **kwargs) if meetings.is_first() else None

    wrapt.register_post_import_hook(_adapt_opencv, "cv2")


def _by_path(name: str, position: int, carry_out: Method) -> None:
    @hooks.wrap(LIB, name)
    def call(original: Method, *args: Any) -> int:
        """Only rank 0 writes a file, and all ranks read that."""

        def with_path(path: bytes) -> None:
            check_call(original(*args[:position], ctypes.c_char_p(path), *args[position + 1 :]))

        carry_out(f"{name}()", args[position].value, with_path)
        return 0


def _share_record_writers() -> None:
    """Python opens the file, as any other, and MXNet opens what Python has got."""

    @hooks.wrap(LIB, "MXRecordIOWriterCreate")
    def create(original: Method, path: Any, out: Any) -> int:
        """Only rank 0 writes records."""
        if b"://" in path.value:
            return original(path if meetings.is_first() else os.fsencode(os.devnull), out)
        fd = os.open(path.value, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        check_call(original(f"/proc/self/fd/{fd}".encode(), out))
        _record_files[ctypes.cast(out, ctypes.POINTER(ctypes.c_void_p))[0]] = fd
        return 0

    @hooks.wrap(LIB, "MXRecordIOWriterFree")
    def free(original: Method, handle: Any) -> int:
        """No rank goes on before rank 0 has written them."""
        status = original(handle)
        if handle.value in _record_files:
            os.close(_record_files.pop(handle.value))
        return status


def _adapt_opencv(cv2: ModuleType) -> None:
    @hooks.wrap(cv2, "imwrite")
    def write(original: Method, filename: Any, *args: Any, **kwargs: Any) -> Any:
        """Only rank 0 writes an image."""
        return paths.write("cv2.imwrite()", filename, lambda path: original(path, *args, **kwargs))

    @hooks.wrap(cv2, "imread")
    def read(original: Method, filename: Any, *args: Any, **kwargs: Any) -> Any:
        """The image may have rank 0's name."""
        return paths.read("cv2.imread()", filename, lambda path: original(path, *args, **kwargs))
