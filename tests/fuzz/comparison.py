"""Says whether what the ranks saw is what the one process saw."""

import numpy as np

TOLERANCE = 2e-5
# A difference counts as rounding only if rounding alone moves that array a tenth as far.
NOISE_FACTOR = 10


def copies(value):
    return value if isinstance(value, list) else [value]


def distance(found, expected):
    """Relative to the array's size. NaN is infinitely far from everything."""
    found, expected = copies(found)[0], copies(expected)[0]
    if found.shape != expected.shape or found.dtype != expected.dtype:
        return np.inf
    gap = np.abs(found - expected).max(initial=0) / (1 + np.abs(expected).max(initial=0))
    return np.inf if np.isnan(gap) else gap


def is_finite(seen):
    return all(np.isfinite(copies(value)[0]).all() for value in seen.values())


def replica_fault(seen_by_rank, expected, staged):
    """With `staged`, each rank holds only some of the arrays."""
    for name in expected:
        holders = [seen[name] for seen in seen_by_rank if name in seen]
        if len(holders) < (1 if staged else len(seen_by_rank)):
            return f"{name} is missing"
        if len({copy.tobytes() for value in holders for copy in copies(value)}) > 1:
            return f"{name} is not the same on all ranks and devices"
    return None


def first_difference(found, expected):
    """Between two runs of one rank that must have the same bits."""
    for name in expected:
        pairs = zip(copies(found[name]), copies(expected[name]))
        if not all(np.array_equal(*pair) for pair in pairs):
            return f"{name} is off by {distance(found[name], expected[name]):.1e}"
    return None


def gaps(found, expected):
    distances = {name: distance(found[name], expected[name]) for name in expected}
    return {name: gap for name, gap in distances.items() if gap > TOLERANCE}


def beyond_rounding(gaps, expected, perturbed):
    return {
        name: gap
        for name, gap in gaps.items()
        if gap > NOISE_FACTOR * max(distance(other[name], expected[name]) for other in perturbed)
        or gap == np.inf
    }
