"""Each rank's default context: a GPU with TEST_CONTEXT=gpu, and a CPU context of its own with cpu.

MXNet lets CPU contexts mix, so for those the plugin is held to a GPU's rules here.
"""

import os
import sys

import mxnet as mx
from mxnet.ndarray import register

import kvstore_hvd

KIND = os.environ.get("TEST_CONTEXT", "").strip().lower()
PLUGIN, MXNET = (os.path.dirname(module.__file__) for module in (kvstore_hvd, mx))


def own_context(kv):
    if KIND == "gpu":
        return mx.gpu(kv.local_rank % mx.context.num_gpus())
    if KIND not in ("", "cpu"):
        raise ValueError(f"TEST_CONTEXT must be gpu or cpu, not {KIND!r}.")
    # The tests name the first few for a rank with several devices.
    return mx.cpu(4 + kv.local_rank if KIND else 0)


def strict(invoke):
    """MXNet's entry to all operators, which now refuses what it would refuse between devices."""

    def checked(handle, inputs, keys, values, out, *rest):
        outputs = [] if out is None else out if isinstance(out, (list, tuple)) else [out]
        arrays = [*inputs, *outputs]
        # By number, since an operator on cpu_pinned(i) puts its result on cpu(i).
        if len({array.context.device_id for array in arrays}) > 1 and _is_plugins_call():
            is_copy = sys._getframe(1).f_code.co_name in ("_copyto", "_npi_copyto", "copyto")
            if not is_copy or len({array.dtype for array in arrays}) > 1:
                found = [(str(array.context), array.dtype.__name__) for array in arrays]
                raise AssertionError(f"An array has strayed from its context: {found}")
        return invoke(handle, inputs, keys, values, out, *rest)

    return checked


def install():
    if KIND == "cpu":
        register._imperative_invoke = strict(register._imperative_invoke)


def _is_plugins_call():
    """A hook that only passes a call on to MXNet does not count."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_code.co_filename.startswith((MXNET, "<string>")):
        frame = frame.f_back
    file = frame.f_code.co_filename
    return file.startswith(PLUGIN) and not file.endswith(("hooks.py", "horovod_trainer.py"))
