"""The few occasions on which a lower layer calls a higher one, which it must not import."""

from __future__ import annotations

from typing import Any, Callable


class Event:
    """Calls its listeners in the order in which they came."""

    def __init__(self) -> None:
        self.listeners: list[Callable[..., Any]] = []

    def listen(self, listener: Callable[..., Any]) -> None:
        self.listeners.append(listener)

    def emit(self, *arguments: object) -> list[Any]:
        return [listener(*arguments) for listener in self.listeners]


# (): a store is about to be made.
store_opening = Event()
# (group, arrays): the script has had a store make a sum, which these of its arrays, if any, get.
store_summed = Event()
# (ranks, handles): the script's own hvd.allreduce will leave the ranks' sum in these arrays.
horovod_summed = Event()
# (heads, writes_gradients): a listener returns the context in which this backward pass is to run.
backward_starting = Event()
# (world): every rank's script has ended well, and collective calls are still possible.
job_ending = Event()
