"""Matrices sent as two low-rank factors."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import mxnet as mx
import numpy as np
from mxnet.ndarray import NDArray

from kvstore_hvd.arrays import dtype_name
from kvstore_hvd.mxcompat.operators import uncast
from kvstore_hvd.plans.layout import end_to_end
from kvstore_hvd.reduce.codecs.base import Message, Option, Shape, Sum
from kvstore_hvd.reduce.codecs.error_feedback import (
    ErrorFeedback,
    all_finite,
    keep_if,
    spoil_unless,
)


@dataclass
class _Factored:
    """One matrix of PowerSGD, and its parts of the two messages."""

    residual: NDArray  # rows x columns
    result: NDArray
    left: NDArray  # rank x rows
    right: NDArray  # rank x columns
    start: NDArray  # the last usable right factor

    def keep_start(self, finite: NDArray) -> None:
        """Only a row's direction matters. Its size could overflow the next product, and a row of
        zeros would never find the gradient again."""
        sizes = self.right.abs().max(axis=1, keepdims=True)
        usable = mx.nd.broadcast_mul(sizes.reshape(-1) > 0, finite)
        mx.nd.where(usable, mx.nd.broadcast_div(self.right, sizes), self.start).copyto(self.start)


class PowerSGD(ErrorFeedback):
    """PowerSGD (Vogels, Karimireddy and Jaggi, 2019): one power iteration a step, which starts
    from the last step's right factor. Vectors and small matrices are sent exactly."""

    options = (Option("rank", 4, "a whole number from 1", lambda n: n >= 1 and n.is_integer()),)

    def __init__(self, flat: NDArray, shapes: Sequence[Shape], ranks: int, rank: float) -> None:
        """`rank` is that of the factors."""
        super().__init__(flat, shapes, ranks, flat.size)
        context, rank = flat.context, int(rank)
        self._result = flat if dtype_name(flat) == "float32" else mx.nd.zeros(flat.size, context)
        sides = {
            tensor: (shape[0], math.prod(shape[1:]))
            for tensor, shape in enumerate(shapes)
            if len(shape) > 1 and 2 * rank * (shape[0] + math.prod(shape[1:])) <= math.prod(shape)
        }
        first = [rank * sides[t][0] if t in sides else math.prod(s) for t, s in enumerate(shapes)]
        second = [rank * sides[t][1] if t in sides else 0 for t in range(len(shapes))]
        self._first = mx.nd.zeros(sum(first), context)
        start_values = np.random.RandomState(0).standard_normal(max(sum(second), 1))
        self._second = mx.nd.array(start_values, context, "float32")

        self._factored: dict[int, _Factored] = {}
        self._exact: list[tuple[NDArray, NDArray]] = []
        layout = zip(self._spans, end_to_end(first), end_to_end(second))
        for tensor, (span, left, right) in enumerate(layout):
            if tensor in sides:
                self._factored[tensor] = _Factored(
                    self._residual[slice(*span)].reshape(sides[tensor]),
                    self._result[slice(*span)].reshape(sides[tensor]),
                    self._first[slice(*left)].reshape((rank, -1)),
                    self._second[slice(*right)].reshape((rank, -1)),
                    self._second[slice(*right)].reshape((rank, -1)).copy(),
                )
            else:
                self._exact.append((self._result[slice(*span)], self._first[slice(*left)]))

    def memory(self, tensor: int) -> dict[str, NDArray]:
        if tensor not in self._factored:
            return {}
        return {**super().memory(tensor), "factor": self._factored[tensor].start}

    def messages(self) -> Iterator[Message]:
        gemm, gemm2 = uncast("_linalg_gemm"), uncast("_linalg_gemm2")
        if self._result is not self._flat:
            self._flat.copyto(self._result)
        for values, message in self._exact:
            values.copyto(message)
        for matrix in self._factored.values():
            matrix.result += matrix.residual
            gemm2(matrix.start, matrix.result, transpose_b=True, out=matrix.left)
        yield Sum(self._first, ".left")
        for values, message in self._exact:
            message.copyto(values)

        bases = [_basis(matrix.left) for matrix in self._factored.values()]
        for matrix, basis in zip(self._factored.values(), bases):
            unsent = matrix.result
            gemm2(basis, unsent, out=matrix.right)
            gemm(basis, matrix.right, unsent, transpose_a=True, alpha=-1, out=unsent)
        if bases:
            yield Sum(self._second, ".right")
        for matrix, basis in zip(self._factored.values(), bases):
            finite = all_finite(matrix.left) * all_finite(matrix.right)
            keep_if(finite, matrix.result, matrix.residual)
            matrix.keep_start(finite)
            spoil_unless(finite, matrix.right)
            gemm2(basis, matrix.right, transpose_a=True, out=matrix.result)
        if self._result is not self._flat:
            self._result.copyto(self._flat)


def _basis(rows: NDArray) -> NDArray:
    """Orthonormal rows that span the same space. LAPACK may refuse a NaN, so it is given none."""
    usable = mx.nd.where(rows.abs() < math.inf, rows, mx.nd.zeros_like(rows))
    return uncast("_linalg_gelqf")(usable)[0]
