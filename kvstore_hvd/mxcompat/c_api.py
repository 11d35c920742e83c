"""MXNet's C library, for what its Python package does not offer."""

from mxnet.base import _LIB, _notify_shutdown, check_call

from kvstore_hvd.mxcompat.version import MXNET_2

__all__ = ["CREATE", "FROM_DLPACK", "GET_SHAPE_64", "LIB", "SHUTDOWN_HOOK", "check_call"]

LIB = _LIB
# The exit handler by which MXNet waits for its engine.
SHUTDOWN_HOOK = _notify_shutdown

FROM_DLPACK = "MXNDArrayFromDLPack" if MXNET_2 else "MXNDArrayFromDLPackEx"
GET_SHAPE_64 = "MXNDArrayGetShape64" if MXNET_2 else "MXNDArrayGetShapeEx64"
CREATE = "MXNDArrayCreate" if MXNET_2 else "MXNDArrayCreateEx"
