"""Where the samples lie in an array, and the search for that.

An input has its samples along one axis. An output's axis may hold several rows for each sample, as
after `reshape((-1, width))`: a sample's rows are adjacent if the batch came first, and interleaved
with the other samples' if time did. An array with no layout is *shared*, the same on all ranks.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, Optional

import numpy as np

from kvstore_hvd.plans.layout import Span

Shape = tuple[int, ...]
Axes = tuple[Optional[int], ...]  # for each input of a call; None for one that is shared

_SEARCHED_AXES = 3
_MOST_CANDIDATES = 12
_MASK_VALUE = 1e6  # larger numbers stand for infinity, and say nothing of an array's scale


class Layout(NamedTuple):
    """The samples' axis, and how their rows lie along it."""

    axis: int
    rows: str = "one"  # or "adjacent", or "interleaved"

    def folded(self, shape: Shape, samples: int) -> tuple[int, int, int]:
        """The shape in which the samples are the middle one of three axes."""
        before, after = math.prod(shape[: self.axis]), math.prod(shape[self.axis + 1 :])
        rows = shape[self.axis] // samples
        if self.rows == "interleaved":
            return before * rows, samples, after
        return before, samples, rows * after

    def resized(self, shape: Shape, samples: int, other_samples: int) -> Shape | None:
        """The shape for another number of samples. None if `shape` cannot have this layout."""
        if self.axis >= len(shape) or not all(shape):
            return None
        rows, rest = divmod(shape[self.axis], samples)
        if rest or (self.rows == "one" and rows != 1):
            return None
        return (*shape[: self.axis], rows * other_samples, *shape[self.axis + 1 :])


def count_samples(shapes: Sequence[Shape], axes: Axes) -> int | None:
    """None if the inputs disagree."""
    lengths = {shape[axis] for shape, axis in zip(shapes, axes) if axis is not None}
    return lengths.pop() if len(lengths) == 1 else None


def candidates(shapes: Sequence[Shape], ranks: int) -> list[Axes]:
    """The ways to divide these inputs, the likeliest first: by a length that most of them have,
    along early axes, and with few inputs left whole."""
    lengths = dict.fromkeys(length for shape in shapes for length in shape[:2] if length >= ranks)
    ranked = []
    for length in lengths:
        # Inputs of one shape, such as an RNN's states, are first taken to have one axis.
        kinds = list(dict.fromkeys(shapes))
        choices = [
            [*(axis for axis, n in enumerate(kind[:_SEARCHED_AXES]) if n == length), None]
            for kind in kinds
        ]
        for choice in itertools.islice(itertools.product(*choices), _MOST_CANDIDATES):
            axes = tuple(choice[kinds.index(shape)] for shape in shapes)
            if axes.count(None) < len(axes):
                ranked.append(axes)
    return sorted(ranked, key=lambda axes: axes.count(None))[:_MOST_CANDIDATES]


def possible_layouts(whole: Shape, part: Shape, samples: int, own: int) -> list[Layout | None]:
    """By the shapes of one output, for all samples and for `own` of them."""
    if whole == part:
        return [None]
    layouts = []
    for axis, length in enumerate(whole):
        kinds = ["one"] if length == samples else ["adjacent", "interleaved"]
        layouts += [Layout(axis, rows) for rows in kinds]
    return [layout for layout in layouts if layout.resized(whole, samples, own) == part]


def part_of(whole: np.ndarray, layout: Layout | None, samples: int, span: Span) -> np.ndarray:
    if layout is None:
        return whole
    shape = layout.resized(whole.shape, samples, span[1] - span[0])
    return whole.reshape(layout.folded(whole.shape, samples))[:, slice(*span)].reshape(shape or ())


def agrees(
    whole: np.ndarray,
    part: np.ndarray,
    layout: Layout | None,
    samples: int,
    span: Span,
    tolerance: float,
) -> bool:
    """Whether `part` holds the values of those samples. An error is measured against what tells
    the samples apart, which in a new model can be far less than the values themselves."""
    if not whole.size:
        return True
    if whole.dtype.kind != "f":
        return np.array_equal(part_of(whole, layout, samples, span), part)
    whole = whole.astype(np.promote_types(whole.dtype, "float32"), copy=False)
    with np.errstate(all="ignore"):
        ordinary = np.where(np.abs(whole) < _MASK_VALUE, whole, 0)
        spread = size = _root_mean_square(ordinary)
        if layout:
            by_sample = ordinary.reshape(layout.folded(whole.shape, samples))
            spread = _root_mean_square(by_sample - by_sample.mean(axis=1, keepdims=True))
        expected, rounding = part_of(whole, layout, samples, span), tolerance / 50
        return np.allclose(part, expected, rounding, tolerance * spread + rounding * size, True)


def _root_mean_square(values: np.ndarray) -> float:
    return float(np.linalg.norm(values.reshape(-1))) / math.sqrt(values.size)
