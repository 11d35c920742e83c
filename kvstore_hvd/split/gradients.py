"""Makes every gradient one process's, before the script can read it.

After a backward pass, the weights of the split calls have gradients whose mean over the ranks is
the true one (exchange.py). That mean is queued at once, so clipping, logging and any optimizer see
it, and the script's Trainer or Module is MXNet's own.
"""

from __future__ import annotations

import inspect
import threading
import weakref
from typing import Any

import mxnet as mx
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from kvstore_hvd import devices, mxcompat, nested
from kvstore_hvd.comm.group import Group
from kvstore_hvd.hooks import Method, wrap
from kvstore_hvd.mxcompat.autograd import set_fresh_grad
from kvstore_hvd.split import agreement, internals, lockstep, operators
from kvstore_hvd.split.averaging import Averager
from kvstore_hvd.split.call import Call
from kvstore_hvd.split.trial import Refusal

_SECOND_ORDER = "takes a gradient of a gradient, which cannot pass between the ranks"


class Gradients:
    """Knows the weights that split calls have used, and sees every backward pass."""

    def __init__(self, group: Group, shares_memory: bool) -> None:
        self._group, self._averager = group, Averager(group, shares_memory)
        self._parameters = weakref.WeakKeyDictionary[Parameter, None]()  # in their order
        # Arrays take no weak reference, so those that are no Parameter's go with their owner.
        self._arrays = weakref.WeakKeyDictionary[object, list[NDArray]]()
        self._since_last_pass: dict[int, object] = {}  # keeps those alive on all ranks alike
        self._has_passed = self._is_second_order = False

    def install(self) -> None:
        wrap(mx.autograd, "backward")(self._backward)
        wrap(NDArray, "backward")(self._backward)
        wrap(mx.autograd, "grad")(self._grad)

    def obstacle(self, call: Call) -> Refusal | None:
        if any(array.stype != "default" for array in call.inputs):
            return Refusal("it takes a sparse array")
        if mx.autograd.is_recording() and self._is_second_order:
            return Refusal(f"the script {_SECOND_ORDER}", is_located=True)
        return None

    def awaits_first_pass(self, call: Call) -> bool:
        """An input that is a variable may be for a gradient penalty, as that pass would show."""
        is_open = mx.autograd.is_recording() and not self._has_passed
        return is_open and any(array.grad is not None for array in call.inputs)

    def note_split(self, call: Call) -> None:
        for parameter in call.reach.parameters:
            if parameter not in self._parameters:
                self._parameters[parameter] = None
                weakref.finalize(parameter, self._averager.forget).atexit = False
        if variables := [array for array in call.held if array.grad is not None]:
            if call.owner not in self._arrays:
                weakref.finalize(call.owner, self._averager.forget).atexit = False
            self._arrays[call.owner] = variables
        self._since_last_pass[id(call.owner)] = call.owner

    def note_whole(self, call: Call) -> None:
        """Other processors, and GPUs, round in their own ways, which a mean keeps from adding
        up."""
        is_exact = self._group.one_host and not devices.is_gpu(call.context)
        if mx.autograd.is_recording() and not is_exact:
            self.note_split(call)

    def _backward(self, original: Method, heads: Any, *args: Any, **kwargs: Any) -> None:
        """Has the ranks average the gradients that a backward pass has written."""
        if not self._is_joint(heads):
            return original(heads, *args, **kwargs)
        variables = self._variables()
        were_fresh = [array for array in variables if mxcompat.has_fresh_grad(array)]
        for array in were_fresh:
            set_fresh_grad(array, False)
        try:
            original(heads, *args, **kwargs)
            written = [array.grad for array in variables if mxcompat.has_fresh_grad(array)]
        finally:
            for array in were_fresh:
                set_fresh_grad(array, True)
        self._average(written[::-1])  # the last layers' come first

    def _grad(self, original: Method, heads: Any, *args: Any, **kwargs: Any) -> Any:
        """Has the ranks average the gradients that `autograd.grad` returns."""
        if not self._is_joint(heads):
            return original(heads, *args, **kwargs)
        if inspect.signature(original).bind(heads, *args, **kwargs).arguments.get("create_graph"):
            self._is_second_order = True
            if any("_CustomFunction" in internals.tape_behind(h) for h in nested.leaves(heads)):
                raise RuntimeError(
                    f"The script {_SECOND_ORDER}. --split runs the model whole if the script's "
                    "first backward pass shows that, but here it has been split already. Run the "
                    "script without --split."
                )
            return original(heads, *args, **kwargs)
        gradients = original(heads, *args, **kwargs)
        self._average(list(nested.leaves(gradients)))
        return gradients

    def _is_joint(self, heads: Any) -> bool:
        """Whether all ranks make this pass together, which they then check."""
        if trace := operators.current():
            raise trace.refuse("makes a backward pass of its own")
        if lockstep.in_step():
            arrays = list(nested.leaves(heads))
            agreement.meet(self._group, "a backward pass", shapes=[a.shape for a in arrays])
            if agreement.find_difference(self._group, arrays) is not None:
                raise agreement.PartedError("they have different losses")
            return True
        if self._since_last_pass and threading.current_thread() is not threading.main_thread():
            raise RuntimeError(
                "Under --split, a backward pass must be made in the main thread if the forward "
                "pass was. Move the two into one thread, or run the script without --split."
            )
        return False

    def _variables(self) -> list[NDArray]:
        arrays = [array for parameter in self._parameters for array in mxcompat.data_of(parameter)]
        arrays += [array for found in self._arrays.values() for array in found]
        return list({id(array): array for array in arrays}.values())

    def _average(self, gradients: list[NDArray]) -> None:
        gradients = [gradient for gradient in gradients if gradient is not None]
        agreement.meet(self._group, "a backward pass", gradients=len(gradients))
        self._averager.average(gradients)
        self._has_passed = True
        self._since_last_pass.clear()
