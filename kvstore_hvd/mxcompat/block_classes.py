"""The classes on which a method of Block must be replaced."""

from __future__ import annotations

from mxnet import gluon

from kvstore_hvd.mxcompat.version import MXNET_2


def classes_with(method: str) -> list[type]:
    """MXNet's use_np gives a class of blocks its own copy of every method that it inherits."""
    classes: list[type] = [gluon.Block]
    for kind in classes:
        classes += kind.__subclasses__()
    return [kind for kind in dict.fromkeys(classes) if method in vars(kind)]


def zero_grad_owners() -> list[type]:
    """The classes whose `zero_grad` goes through `list_grad`."""
    return classes_with("zero_grad") if MXNET_2 else [gluon.ParameterDict]
