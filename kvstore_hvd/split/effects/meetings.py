"""Has rank 0 do something for all ranks, once all have come to the same line of the script."""

from __future__ import annotations

import pickle
from typing import Any, Callable

from kvstore_hvd.comm.group import Group
from kvstore_hvd.split import agreement, lockstep
from kvstore_hvd.split.effects import roles

group = Group.alone()


def install(world: Group) -> None:
    global group
    group = world


def is_first() -> bool:
    return group.rank == 0


def call(what: str, action: Callable[[], Any]) -> Any:
    meet(what)
    return act(action)


def meet(what: str, value: object = None) -> list[Any] | None:
    """Returns each rank's `value`, unless all have the same."""
    what = f"{what} at {roles.place()}"
    with lockstep.alone():
        if agreement.meet(group, what, hints={"value": value}):
            return group.gather_objects(value)
    return None


def act(action: Callable[[], Any]) -> Any:
    """For ranks that have just met. All get rank 0's result or error, however long it takes."""
    result, error = None, None
    with lockstep.alone(), group.collective_log.excused():
        if is_first():
            try:
                result = action()
            except BaseException as raised:
                group.broadcast_object((None, _portable(raised)), 0)
                raise
        shared, error = group.broadcast_object((result, None), 0)
    if error is not None:
        try:
            raise error
        finally:
            # A cycle would keep the script's frames, and its files, longer than rank 0's.
            del error
    return result if is_first() else shared


def _portable(error: BaseException) -> object:
    """Many errors cannot be unpickled, and their class and text must do."""
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return _BareError(error)
    return error


class _BareError:
    """Unpickles as an error of that class, without a call of its constructor."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        fields = vars(self._error).items()
        plain = {name: value for name, value in fields if isinstance(value, (str, int, float))}
        return _rebuild, (type(self._error), str(self._error), plain)


def _rebuild(kind: type[BaseException], text: str, fields: dict[str, object]) -> BaseException:
    error = kind.__new__(kind)
    error.args = (text,)
    vars(error).update(fields)
    return error
