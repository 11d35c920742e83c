"""The memory of MXNet's random number generators for the CPU, which its API does not offer.

They are `std::mt19937`s, which the calling thread's resource manager hands to operators: one for
sequential draws, and sets of 1,024 for parallel ones. See resource.h and random_generator.h.
"""

from __future__ import annotations

import ctypes
import os
from ctypes import POINTER, c_int, c_void_p

import mxnet as mx
import numpy as np

from kvstore_hvd.mxcompat.c_api import LIB

WORDS = 624
_PARALLEL_GENERATORS = 1024
_SEQUENTIAL, _PARALLEL = 0, 2  # ResourceRequest::Type


class _Context(ctypes.Structure):
    _fields_ = (("type", c_int), ("id", c_int))


class _Resource(ctypes.Structure):
    _fields_ = (("request", c_int), ("variable", c_void_p), ("id", c_int), ("object", c_void_p))


def cpu_generators() -> list[np.ndarray]:
    """Writable views, with a row for each generator: its words, and the index of the next one.
    They are safe to use until the next operator is queued."""
    sequential = _request(_SEQUENTIAL)
    # Requests go round the sets, so this many leave the turn where it was.
    copies = int(os.environ.get("MXNET_CPU_PARALLEL_RAND_COPY") or 1)
    sets = [_request(_PARALLEL) for _ in range(copies)]
    # A thread's first request only queues the allocation and the seeding of its generators.
    mx.nd.waitall()
    firsts = [c_void_p.from_address(one).value or 0 for one in sets]
    return [_view(sequential, 1), *(_view(first, _PARALLEL_GENERATORS) for first in firsts)]


def _request(kind: int) -> int:
    manager = ctypes.CFUNCTYPE(c_void_p)(("_ZN5mxnet15ResourceManager3GetEv", LIB))()
    first_virtual = ctypes.cast(manager, POINTER(POINTER(c_void_p)))[0][0]
    request = ctypes.CFUNCTYPE(_Resource, c_void_p, _Context, POINTER(c_int))(first_virtual)
    return request(manager, _Context(mx.cpu().device_typeid, 0), c_int(kind)).object


def _view(address: int, count: int) -> np.ndarray:
    return np.ctypeslib.as_array(ctypes.cast(address, POINTER(ctypes.c_uint64)), (count, WORDS + 1))
