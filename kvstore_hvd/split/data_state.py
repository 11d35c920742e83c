"""The trial of a loader's first batch, which finds out whether its data set has a state.

Samples are loaded twice, from the same global generators, and compared. A state may not show in
them yet, as with a rare transform or a count, so what the data set holds is compared too.
"""

from __future__ import annotations

import gc
import pickle
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from kvstore_hvd import randomness
from kvstore_hvd.comm.group import Group
from kvstore_hvd.mxcompat import loaders
from kvstore_hvd.plans.layout import Span, even_spans
from kvstore_hvd.randomness import held
from kvstore_hvd.randomness.state import State, Stream
from kvstore_hvd.reach import DataReach
from kvstore_hvd.split import parcels

_LARGEST_ARRAY = 1 << 24  # in bytes. A larger one is the data itself.


def try_shares(
    group: Group, dataset: Any, indices: Sequence[Any], salt: int
) -> tuple[list[bytes], bool]:
    """The first rank loads all shares, and each other rank its own again. Returns the first rank's
    parcels, and whether there is a state."""

    def load(span: Span) -> bytes:
        stream = Stream(scripts.branch(f"loading {span} in trial {salt}"))
        stream.swap()
        try:
            return parcels.pack(lambda: [dataset[index] for index in indices[slice(*span)]])
        finally:
            stream.swap()

    holdings, scripts = _Holdings([dataset]), State.read()
    spans = even_spans(len(indices), group.size)
    own = list(map(load, [spans[group.rank]] if group.rank else spans))
    has_state = holdings.have_changed() or DataReach([dataset]).has_iterator
    (whole, *others), verdicts = zip(*group.gather_objects((own, has_state)))
    return whole, any(verdicts) or whole[1:] != [parcel for (parcel,) in others]


def try_in_worker(seeds: Sequence[int], place: Sequence[int], *call: Any) -> bool:
    """A worker process loads the batch twice. That covers the batchify function, which runs there.
    The first time may open a file or fill a cache, so only the second must change nothing."""

    def load() -> bytes:
        return parcels.pack(lambda: pickle.loads(randomness.run_seeded(seeds, place, *call)))

    first, holdings = load(), _Holdings(loaders.used_by(*call))
    differs = load() != first or holdings.have_changed()
    return differs or holdings.reach.has_changed() or holdings.reach.has_iterator


class _Holdings:
    """What changes in place: a data set's NumPy arrays, and all generators but the global ones,
    since it may reach one through a library."""

    def __init__(self, roots: Sequence[object]) -> None:
        self.reach = DataReach(roots)
        values = (value for place in self.reach.places for value in place.before.values())
        arrays = (one for one in values if type(one) is np.ndarray and not one.dtype.hasobject)
        self._arrays = [array for array in arrays if array.nbytes <= _LARGEST_ARRAY]
        # Unlike `isinstance`, this runs no code of a proxy or a lazy module.
        found = [one for one in gc.get_objects() if issubclass(type(one), held.KINDS)]
        self._generators = list(filter(held.is_own_generator, found))
        self._before = self._digests()

    def have_changed(self) -> bool:
        return self._digests() != self._before

    def _digests(self) -> list[int]:
        states = (pickle.dumps(held.state_of(one)) for one in self._generators)
        return [*map(zlib.crc32, states), *(zlib.crc32(one.tobytes()) for one in self._arrays)]
