"""Runs a call without consequences, on weights that hide nothing.

A gate that starts at zero hides what is behind it, so every weight is moved a little while the
sandbox is open. Afterwards the weights, their gradients, the random numbers and all else within the
call's reach are as they were, and nothing has been printed.
"""

from __future__ import annotations

import contextlib
import io
import logging
import math
from collections.abc import Iterator, Sequence

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from kvstore_hvd import mxcompat
from kvstore_hvd.mxcompat.autograd import needs_gradient, set_fresh_grad
from kvstore_hvd.native.packing import checksum_of
from kvstore_hvd.randomness.state import State
from kvstore_hvd.split import internals, lockstep
from kvstore_hvd.split.call import Call
from kvstore_hvd.split.operators import Rules, Trace

# Of a prime length, so that it keeps to no row or column of an array. It begins with a one, which
# opens a single gate even behind a ReLU.
_PATTERN = np.append(1, np.random.default_rng(0).standard_normal(4098)).astype("float32")


def pattern(shape: tuple[int, ...]) -> np.ndarray:
    """Numbers that look random, and are the same on all ranks."""
    return np.resize(_PATTERN, math.prod(shape)).reshape(shape)


@mxcompat.untracked()
def _unless_zero(array: NDArray) -> NDArray:
    """An input of zeros may be a gate too. If it holds indices, numbers below 1 still mean 0."""
    if array.stype != "default" or not array.size or np.dtype(array.dtype).kind != "f":
        return array
    if array.asnumpy().any():
        return array
    return mx.nd.array(np.abs(pattern(array.shape)) / 5, array.context, array.dtype)


class Run:
    """What a call has given in the sandbox."""

    def __init__(self, call: Call, inputs: list[NDArray], trace: Trace) -> None:
        self.inputs, self.trace = inputs, trace
        before = list(map(_checksum, inputs))
        results = call.run([mxcompat.like(*pair) for pair in zip(inputs, call.inputs)], trace)
        self.plain = results.plain
        self.arrays = [mxcompat.legacy(array) for array in results.arrays]
        self.values = [array.asnumpy() for array in self.arrays]
        trace.check_tape(results.arrays)
        if any(array.stype != "default" for array in results.arrays):
            raise trace.refuse("gives a sparse array")
        if list(map(_checksum, inputs)) != before:
            raise trace.refuse("writes into one of its inputs")
        self.written: dict[int, np.ndarray] = {}  # by their place among the call's weights


class Sandbox:
    """Use it by `opened`."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self.inputs = [_unless_zero(mxcompat.legacy(array)) for array in call.inputs]
        self._recorded = {id(a) for a in call.held if a.grad is None and needs_gradient(a)}
        self._arrays = {
            number: mxcompat.legacy(array)
            for number, array in enumerate(call.weights)
            if array.stype == "default" and array.size and id(array) not in self._recorded
        }
        self._trained = [array for array in self._arrays.values() if array.grad is not None]
        # Tapes share the node of an array that is not trained, such as a running mean. A backward
        # pass that frees its own tape clears that node, and so breaks a tape of the script's.
        constants = (array for array in self._arrays.values() if array.grad is None)
        self._retains_tape = any(map(internals.tape_behind, constants))
        self._random = State.read()
        with mxcompat.untracked():
            self._saved = {number: array.copy() for number, array in self._arrays.items()}
            self._gradients = [
                (array.grad.copy(), mxcompat.has_fresh_grad(array)) for array in self._trained
            ]
        self._checksums: dict[int, int] = {}

    def run(self, inputs: Sequence[NDArray], quantile: float) -> Run:
        """On copies of these inputs, and from the same state as every other run."""
        self._call.reach.undo()
        self._random.write()
        with mxcompat.untracked():
            for number in self._changed():
                self._perturb(number)
            copies = [array.copy() for array in inputs]
        for array, is_needed in zip(copies, self._call.needs_gradients):
            if is_needed:
                array.attach_grad()
        known = {mxcompat.storage_id(array.handle) for array in (*copies, *self._call.weights)}
        rules = Rules(quantile, known, self._recorded, mx.autograd.is_recording())
        run = Run(self._call, copies, Trace(rules))
        run.written = self.written()
        return run

    def written(self) -> dict[int, np.ndarray]:
        """The weights that the latest run or its backward pass has changed, by their places."""
        return {number: self._arrays[number].asnumpy() for number in self._changed()}

    def backward(self, run: Run, gradients: Sequence[np.ndarray]) -> list[np.ndarray] | None:
        """From these gradients of the run's arrays, to the weights'. None if there are none."""
        pairs = [pair for pair in zip(run.arrays, gradients) if needs_gradient(pair[0])]
        if not pairs:
            return None
        is_training = mx.autograd.is_training()
        with mxcompat.untracked():
            for array in self._trained:
                mx.nd.zeros_like(array.grad, out=array.grad)
            given = [mx.nd.array(values, head.context, head.dtype) for head, values in pairs]
            heads = [head for head, _ in pairs]
            mx.autograd.backward(heads, given, self._retains_tape, is_training)
            return [
                array.grad.asnumpy() for array in self._trained if array.grad.stype == "default"
            ]

    @mxcompat.untracked()
    def close(self) -> None:
        with contextlib.suppress(mx.MXNetError):  # of a run that has failed
            mx.nd.waitall()
        for number, array in self._arrays.items():
            self._saved[number].copyto(array)
        for array, (gradient, is_fresh) in zip(self._trained, self._gradients):
            gradient.copyto(array.grad)
            set_fresh_grad(array, is_fresh)
        self._call.reach.undo()
        self._random.write()

    def _changed(self) -> list[int]:
        return [
            n for n, array in self._arrays.items() if _checksum(array) != self._checksums.get(n)
        ]

    def _perturb(self, number: int) -> None:
        """An array that is not trained may hold indices or a mask, so it moves only if it is 0."""
        array, values = self._arrays[number], self._saved[number].asnumpy()
        if values.dtype.kind == "f" and (array.grad is not None or not values.any()):
            size = np.linalg.norm(values.astype("float32").reshape(-1)) / math.sqrt(values.size)
            scale = 0.1 * size if size > 1e-3 else 0.2 / math.sqrt(math.prod(values.shape[1:]))
            values = (values + scale * pattern(values.shape)).astype(values.dtype)
        mx.nd.array(values, array.context, array.dtype).copyto(array)
        self._checksums[number] = _checksum(array)


@contextlib.contextmanager
def opened(call: Call) -> Iterator[Sandbox]:
    mx.nd.waitall()  # an error that is pending is the script's
    sandbox, level = Sandbox(call), logging.root.manager.disable
    logging.disable()
    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(lockstep.alone())
            stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
            stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
            yield sandbox
    finally:
        logging.disable(level)
        sandbox.close()


@mxcompat.untracked()
def _checksum(array: NDArray) -> int:
    return int(checksum_of(array).asnumpy()[0])
