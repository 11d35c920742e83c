"""Gives every rank the same weights before a gradient is taken at them."""

from __future__ import annotations

import warnings
import zlib
from collections.abc import Iterable, Sequence

from kvstore_hvd import compat
from kvstore_hvd.comm import meeting
from kvstore_hvd.comm.group import Group
from kvstore_hvd.plans.stalls import name_ranks
from kvstore_hvd.sync.param import Param
from kvstore_hvd.sync.parcels import broadcast_arrays


class WeightSync:
    """Edits are only noted when they are made, and sent before the next training pass:
    a rank may load other weights to evaluate them alone, and must not wait for the rest then."""

    def __init__(
        self, group: Group, name: str, params: Sequence[Param], twins: Group | None
    ) -> None:
        self._group, self._name = group, name
        self._params = {param.key: param for param in params}
        self._twins = twins  # ranks that hold other slices of the sliced parameters
        self._edited: set[int] = set()
        self._outdated: list[str] = []
        self._stepping = False
        # Even with no edit of its own, a rank looks once for another's: rank 0 may have resumed.
        self._unchecked = True
        meeting.offer(group, f"{name}.weights", self._serve)

    def take_first_ranks(self) -> None:
        self._request("the initial broadcast", [p for p in self._params.values() if p.ready], False)

    def initialized(self, param: Param) -> None:
        """A deferred shape has become known, in the middle of a forward pass."""
        self._request(f"the first use of '{param.label}'", [param], False)

    def edited(self, param: Param) -> None:
        self._edited.add(param.key)

    @property
    def has_news(self) -> bool:
        return bool(self._edited or self._unchecked or self._outdated)

    def before_forward(self) -> None:
        self._outdated.clear()
        if self._edited or self._unchecked:
            self._unchecked = False
            self._send_edits()

    def before_step(self) -> None:
        self._unchecked = False
        if self._edited:
            self._send_edits()
        self._stepping = True

    def followed(self) -> None:
        """This rank takes part in a step with no data, and so with no forward pass."""
        self._unchecked = False

    def after_header(self) -> None:
        self._stepping = False
        if self._outdated:
            warnings.warn(
                f"Rank {self._group.ranks[self._group.rank]} took this step's gradient before it "
                f"had the other ranks' value of '{self._outdated[0]}'. The replicas are identical "
                "again, but this step differs from one process's. Make the Trainer before the "
                "first backward pass, and load or set weights on all ranks.",
                stacklevel=2,
            )
            self._outdated.clear()

    def check_identical(self, step: int) -> None:
        params = [param for param in self._params.values() if param.trainable]
        checksums = self._group.gather_objects([_checksum(param) for param in params])
        for param, found in zip(params, zip(*checksums)):
            odd = [rank for rank, checksum in zip(self._group.ranks, found) if checksum != found[0]]
            if odd:
                raise RuntimeError(
                    f"After step {step}, '{param.label}' on {name_ranks(odd)} differs from rank "
                    f"{self._group.ranks[0]}'s. Look for code that writes to it in place on some "
                    "ranks only, or for an optimizer that draws random numbers."
                )

    def _send_edits(self) -> None:
        params = [self._params[key] for key in sorted(self._edited) if self._params[key].ready]
        self._edited.clear()
        self._request("the broadcast of loaded weights", params, True)

    def _request(self, what: str, params: Iterable[Param], edited: bool) -> None:
        content = {str(param.key): (param.arrays()[0].shape, edited) for param in params}
        meeting.request(self._group, f"{what} in {self._name}", f"{self._name}.weights", content)

    @compat.untracked()
    def _serve(self, requests: dict[int, meeting.Facts]) -> None:
        roots: dict[int, int] = {}
        shapes: dict[int, tuple[int, ...]] = {}
        for rank in sorted(requests, reverse=True):
            for text, (shape, edited) in requests[rank].items():
                key = int(text)
                if shapes.setdefault(key, shape) != shape:
                    raise ValueError(
                        f"The ranks disagree on the shape of '{self._params[key].label}': {shape} "
                        f"and {shapes[key]}. Their inputs must have the same number of features."
                    )
                roots[key] = rank if edited else roots.get(key, 0)
        params = [self._params[key] for key in sorted(roots)]
        used = [p for p in params if p.has_gradient() or (self._stepping and p.trainable)]
        before = {param: _checksum(param) for param in used}
        for param in params:
            if not param.ready:
                param.initialize(shapes[param.key])
        self._edited -= roots.keys()
        self.copy_from(params, [roots[param.key] for param in params])
        self._outdated += [p.label for p, checksum in before.items() if _checksum(p) != checksum]

    def copy_from(self, params: Sequence[Param], roots: Sequence[int]) -> None:
        values = [param.dense_weight() for param in params]
        broadcast_arrays(self._group, f"{self._name}.weights", values, roots)
        if self._twins:
            whole = [value for param, value in zip(params, values) if not param.is_sliced()]
            broadcast_arrays(self._twins, "unsliced_weights", whole, [0] * len(whole))
        for param, value in zip(params, values):
            if param.sparse_weight:
                param.assign(value)
            param.spread()


def _checksum(param: Param) -> int:
    weight = param.dense_weight()
    return zlib.crc32(weight.asnumpy().tobytes()) if weight.size else 0
