"""What a reducer is."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Generic, TypeVar

from kvstore_hvd.comm.group import Group

# What travels together: a Bucket of dense gradients, or one Param whose gradient is some rows.
Unit = TypeVar("Unit")


class Reducer(abc.ABC, Generic[Unit]):
    """Sums one model's gradients of some kind over a group. A sum of buckets is only queued, and a
    later read waits for it. A sum of rows blocks, since its size depends on the backward pass."""

    # Whether it may start before the ranks have agreed on the step. Horovod's sums of buckets can,
    # since they find each other by name.
    starts_early = False

    def __init__(self, group: Group, average: bool, name: str) -> None:
        self._group, self._average, self._name = group, average, name

    def takes(self, unit: Unit, /) -> bool:
        """Must be the same on all ranks."""
        return True

    @abc.abstractmethod
    def start(self, units: Sequence[Unit], /) -> None:
        """Buckets come in the order in which the backward pass fills them."""

    def finish(self) -> None:
        """Queues what `start` has held back."""
