"""Gives MXNet's sparse Embedding the backward pass of embedding.cc."""

from __future__ import annotations

import ctypes
import logging

from kvstore_hvd import hooks, mxcompat
from kvstore_hvd.mxcompat.c_api import LIB, check_call
from kvstore_hvd.native.library import function_table, library
from kvstore_hvd.options import switch_variable

SWITCH = "KVSTORE_HVD_FAST_EMBEDDING"

# In the order of struct Mxnet. A C++ name spells out its arguments' types and their ABI, so a
# build of MXNet that has all of these can be called as embedding.cc calls it.
_FUNCTIONS = (
    "_ZN4nnvm2Op8set_attrISt8functionIFvRKNS_9NodeAttrsERKN5mxnet9OpContextERKSt6vectorINS6_"
    "7NDArrayESaISB_EERKSA_INS6_9OpReqTypeESaISG_EESF_EEEERS0_RKSsRKT_i",
    "_ZN5mxnet2op21EmbeddingOpBackwardExIN7mshadow3cpuEEEvRKN4nnvm9NodeAttrsERKNS_9OpContextERK"
    "St6vectorINS_7NDArrayESaISC_EERKSB_INS_9OpReqTypeESaISH_EESG_",
    "_ZNK5mxnet7NDArray20CheckAndAllocAuxDataEmRKNS_6TShapeE",
    "_ZNK5mxnet7NDArray17CheckAndAllocDataERKNS_6TShapeE",
    "_ZNK5mxnet7NDArray8aux_dataEm",
    mxcompat.GET_SHAPE_64,
    "MXNDArrayGetData",
    "MXNDArrayGetDType",
    "MXNDArrayGetStorageType",
    "MXNDArrayGetAuxType",
)


def obstacle() -> str | None:
    """Why the pass cannot be replaced, if it cannot."""
    try:
        library()
    except (ImportError, OSError) as error:
        return str(error)
    if not all(function_table(_FUNCTIONS)):
        return "this build of MXNet has another C++ ABI than its PyPI wheels"
    return None


def replace_backward() -> None:
    """Where it cannot be replaced, MXNet's own stays, which differs only in its cost."""
    if switch_variable(SWITCH) is False:
        return
    if reason := obstacle():
        logging.getLogger("kvstore_hvd").warning(
            f"kvstore_hvd: A sparse Embedding keeps MXNet's slower backward pass: {reason}. "
            f"{SWITCH}=0 accepts that without this message."
        )
        return
    op = ctypes.c_void_p()
    check_call(LIB.NNGetOpHandle(b"_backward_Embedding", ctypes.byref(op)))
    library().kvstore_hvd_replace_backward(function_table(_FUNCTIONS), op)
    hooks.note("_backward_Embedding (operator)", "Sorts the ids, where MXNet scans the table.")
