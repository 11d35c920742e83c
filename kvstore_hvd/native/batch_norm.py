"""Gives MXNet's BatchNorm the kernels of batch_norm.cc, which can cover several ranks."""

from __future__ import annotations

import ctypes
import functools

import mxnet as mx
from mxnet.ndarray import NDArray

from kvstore_hvd import hooks, mxcompat
from kvstore_hvd.mxcompat.c_api import LIB, check_call
from kvstore_hvd.native.library import function_table, handle, library
from kvstore_hvd.native.passes import Team

# The attribute of a node that holds the number of its exchange, negated if its batch is padding.
MARK = "__kvstore_hvd_ranks__"
SUMMED, DISAGREED, FAILED = range(3)
Callback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int64, ctypes.c_uint32)
_AXES_WITHIN_A_SHAPE = 8 if mxcompat.MXNET_2 else 4  # TShape::kStackCache

# In the order of struct Functions. A C++ name spells out its arguments' types and their ABI.
_SET = "_ZN4nnvm2Op8set_attrISt8functionIF{}EEERS0_RKSsRKT_i"
_SET_KERNEL = _SET.format(
    "vRKNS_9NodeAttrsERKN5mxnet9OpContextERKSt6vectorINS6_{}ESaISB_EERKSA_INS6_9OpReqTypeESaISG_"
    "EESF_E"
)
_ON_BLOBS = (
    "_ZN5mxnet2op{}IN7mshadow3cpuEEEvRKN4nnvm9NodeAttrsERKNS_9OpContextERKSt6vectorINS_5TBlobESaI"
    "SC_EERKSB_INS_9OpReqTypeESaISH_EESG_"
)
_ON_ARRAYS = (
    "_ZN5mxnet2op{}ERKN4nnvm9NodeAttrsERKNS_9OpContextERKSt6vectorINS_7NDArrayESaIS9_EERKS8_INS_"
    "9OpReqTypeESaISE_EESD_"
)
_NEEDED = (
    _SET.format("St6vectorIN5mxnet15ResourceRequestESaIS5_EERKNS_9NodeAttrsEE"),
    _SET_KERNEL.format("5TBlob"),
    _SET_KERNEL.format("7NDArray"),
    _ON_BLOBS.format("16BatchNormCompute"),
    _ON_BLOBS.format("20BatchNormGradCompute"),
)
_WITH_ONEDNN = (
    _ON_ARRAYS.format("21BatchNormComputeExCPU"),
    _ON_ARRAYS.format("25BatchNormGradComputeExCPU"),
    "_ZNK5mxnet7NDArray5Chunk{}Ev".format("6IsDNNL" if mxcompat.MXNET_2 else "8IsMKLDNN"),
    "_ZN5mxnet7NDArray{}ERKN4dnnl6memory4descE".format(
        "14CreateDNNLData" if mxcompat.MXNET_2 else "16CreateMKLDNNData"
    ),
    "_ZNK5mxnet7NDArray15Reorder2DefaultEv",
)


@functools.cache
def replace_kernels() -> bool:
    """False in a build of MXNet that has another C++ ABI than its PyPI wheels."""
    with_onednn = list(function_table(_WITH_ONEDNN))
    if not all(function_table(_NEEDED)) or any(with_onednn) != all(with_onednn):
        return False
    operators = ctypes.c_void_p(), ctypes.c_void_p()
    for name, operator in zip((b"BatchNorm", b"_backward_BatchNorm"), operators):
        check_call(LIB.NNGetOpHandle(name, ctypes.byref(operator)))
    functions = function_table(_NEEDED + _WITH_ONEDNN)
    epsilon = ctypes.c_double(0.125)
    sample = mx.sym.BatchNorm(mx.sym.var("x"), eps=epsilon.value, name="sample")
    facts = sample.handle, epsilon, _AXES_WITHIN_A_SHAPE
    if not library().kvstore_hvd_replace_batch_norm(functions, *operators, *facts):
        return False
    hooks.note("BatchNorm (operator)", "Can take the statistics of several ranks' samples.")
    return True


def add_exchange(number: int, team: Team, callback: object) -> None:
    """The ranks sum on the team's board, or if it has none by the Callback. Keep both for ever."""
    library().kvstore_hvd_add_exchange(number, handle(team.board), *team[1:], callback)


def exchanges_begun(number: int) -> int:
    count = ctypes.c_uint64()
    library().kvstore_hvd_exchanges_begun(number, ctypes.byref(count))
    return count.value


def cover_unmarked(number: int) -> None:
    """Gives this exchange to the nodes that have no mark, or with 0 none."""
    library().kvstore_hvd_cover_batch_norm(number)


def keep_local(is_local: bool) -> bool:
    """Whether the operators that run from now on are MXNet's own. Returns what held before."""
    return bool(library().kvstore_hvd_keep_batch_norm_local(is_local))


def wait_inside_operator(array: NDArray) -> None:
    """MXNet's own wait takes a turn on the operators' thread, unless the array is ready."""
    library().kvstore_hvd_await(array.handle)
    array.wait_to_read()
