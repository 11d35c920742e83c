"""Gives all ranks one rank's parameters, with no Trainer.

The ranks first compare what each has of every parameter, so that all raise the same error. One
whose shape some rank knows is allocated where it is missing, and copied. One whose shape is still
deferred everywhere has nothing to copy yet: its initializer is replaced by one that fetches root's
values when the first forward pass runs it.
"""

from __future__ import annotations

from typing import NamedTuple

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter
from mxnet.initializer import Initializer
from mxnet.ndarray import NDArray

from kvstore_hvd import mxcompat, randomness
from kvstore_hvd.arrays import dtype_name
from kvstore_hvd.comm import handshake
from kvstore_hvd.comm.coalesced import broadcast_arrays
from kvstore_hvd.comm.group import Group
from kvstore_hvd.model_parallel.block import Parameters, by_name, group_of
from kvstore_hvd.mxcompat.parameters import DeferredInit, Init
from kvstore_hvd.params.placement import placement_of, set_whole_shape
from kvstore_hvd.plans.boxes import Shape
from kvstore_hvd.store import Horovod

_CALL = "broadcast_parameters()"


class _Metadata(NamedTuple):
    """What a rank has of one parameter."""

    name: str
    initialized: bool  # perhaps with a deferred shape
    shape: Shape | None  # the whole tensor's, if it has values
    dtype: str
    slice_holders: tuple[int, ...]  # empty unless it is sliced
    slice_number: int
    pipeline_rank: int


@mxcompat.untracked()
def broadcast_parameters(net: Parameters, kvstore: Horovod | None, root: int = 0) -> None:
    """Gives every rank root's values of a Block, a Pipeline, or one or several Parameters.

    A parameter whose shape no rank knows yet gets them when it is first used.
    """
    group = group_of(kvstore)
    if root not in range(group.size):
        raise ValueError(f"root must be a rank from 0 to {group.size - 1}, not {root!r}.")
    root, named = int(root), by_name(net, _CALL)
    # Shards make up one tensor, which was their first rank's.
    named = {name: p for name, p in named.items() if not placement_of(p).sharded_over}
    handshake.meet(group, _CALL, root=root, **{"the number of parameters": len(named)})
    if group.size == 1:
        return
    # MXNet 1.9 numbers its names by process, so the same model may have other names on each rank.
    names = group.gather_objects(list(named))
    order = names[root] if all(set(own) == set(named) for own in names) else list(named)
    parameters = [named[name] for name in order]
    table = zip(*group.gather_objects([_describe(name, named[name]) for name in order]))
    found = {p: (held, _agreed_shape(group, held, root)) for p, held in zip(parameters, table)}

    for parameter, (_, shape) in found.items():
        if shape is None and (deferred := mxcompat.deferred_init(parameter)):
            roots = _RootsInitializer(group, root, parameter.name, deferred)
            mxcompat.defer_init(parameter, deferred._replace(default_init=roots, data=None))
        elif shape is not None and not mxcompat.data_of(parameter):
            _allocate(parameter, shape)
    handshake.meet(group, _CALL)  # a Trainer that holds a parameter has its say on the allocation
    _copy(group, root, {p: held for p, (held, shape) in found.items() if shape is not None})


def _describe(name: str, parameter: Parameter) -> _Metadata:
    data, deferred = mxcompat.data_of(parameter), mxcompat.deferred_init(parameter)
    has_values = data or (deferred and deferred.data is not None)
    placement = placement_of(parameter)
    return _Metadata(
        name,
        bool(data or deferred),
        placement.whole_shape if has_values else None,
        np.dtype((data[0] if data else parameter).dtype).name,
        placement.parts.ranks if placement.parts and placement.is_split else (),
        placement.part,
        placement.pipeline.rank if placement.pipeline else 0,
    )


def _agreed_shape(group: Group, held: tuple[_Metadata, ...], root: int) -> Shape | None:
    """Every rank sees the same table, and so raises the same error."""
    first = held[root]
    shape = next((one.shape for one in (first, *held) if one.shape is not None), None)

    def facts(one: _Metadata) -> handshake.Facts:
        return {
            f"the shape of '{first.name}'": one.shape or shape,
            f"the dtype of '{first.name}'": one.dtype,
            f"the number of slices of '{first.name}'": len(one.slice_holders),
        }

    for rank, one in enumerate(held):
        if one.pipeline_rank != first.pipeline_rank:
            raise ValueError(f"{_CALL}: these ranks hold different stages. Pass mesh.data.")
        if not one.initialized and (rank == root or shape is None):
            raise RuntimeError(
                f"{_CALL}: '{one.name}' has not been initialized on rank {group.ranks[rank]}. "
                "Call initialize() or load_parameters() first."
            )
        handshake.check_same(_CALL, group.ranks[root], facts(first), group.ranks[rank], facts(one))
    return shape


def _allocate(parameter: Parameter, shape: Shape) -> None:
    set_whole_shape(parameter, shape)
    if mxcompat.deferred_init(parameter):
        mxcompat.finish_deferred_init(parameter)
    else:
        zeros = mx.nd.zeros(shape, mx.cpu(), parameter.dtype)
        mxcompat.load_value(parameter, mxcompat.in_gluon_class(zeros))


def _copy(group: Group, root: int, table: dict[Parameter, tuple[_Metadata, ...]]) -> None:
    """A slice comes from the rank that holds it in root's copy of the model."""
    buffers, sources, own = [], [], {}
    for parameter, held in table.items():
        value = _dense_copy(parameter)
        for number in sorted({one.slice_number for one in held}):
            holders = [rank for rank, one in enumerate(held) if one.slice_number == number]
            if len(holders) == 1:
                continue
            beside_root = [r for r in holders if group.ranks[r] in held[root].slice_holders]
            sources.append(root if root in holders else (beside_root or holders)[0])
            if group.rank in holders:
                own[parameter] = value
                buffers.append(value)
            else:
                shape = placement_of(parameter).box_of(number).shape
                buffers.append(mx.nd.empty(shape, value.context, value.dtype))
    broadcast_arrays(group, "parameters", buffers, sources)
    for parameter, value in own.items():
        stype, old = mxcompat.stype_of(parameter), mxcompat.data_of(parameter)[0]
        parameter.set_data(
            mxcompat.like(value, old) if stype == "default" else value.tostype(stype)
        )


def _dense_copy(parameter: Parameter) -> NDArray:
    own = mxcompat.data_of(parameter)[0]
    if mxcompat.stype_of(parameter) == "default":
        return mxcompat.legacy(own).copyto(mx.cpu())
    # Once it has a Trainer, a sparse weight's own arrays hold only the rows that were last pulled.
    whole = mxcompat.saved_value(parameter) if mxcompat.was_in_trainer(parameter) else own
    return whole.tostype("default").as_in_context(mx.cpu())


class _RootsInitializer(Initializer):
    """Stands in for a deferred parameter's initializer, and gives what root's draws. The first
    rank to learn the shape asks for it, and the others answer in whichever call they meet next."""

    def __init__(self, group: Group, root: int, name: str, deferred: DeferredInit) -> None:
        super().__init__()
        self._group, self._root, self._name = group, root, name
        self._init, default = deferred.init, deferred.default_init
        self.default: Init = default.default if isinstance(default, _RootsInitializer) else default
        self._value: NDArray | None = None
        self._service = f"deferred parameter {group.next_number('deferred parameter')}"
        handshake.offer(group, self._service, self._serve)

    def __deepcopy__(self, memo: dict[int, object]) -> _RootsInitializer:
        return self

    def __reduce__(self) -> tuple[object, ...]:
        raise TypeError(
            f"'{self._name}' still waits for {_CALL}. Run the model once before pickling it."
        )

    def __call__(self, _description: str, array: NDArray) -> None:
        if self._value is None:
            wanted = {"the shape": array.shape, "the dtype": dtype_name(array)}
            handshake.request(
                self._group, f"the first use of '{self._name}'", self._service, wanted
            )
        if self._value is None or self._value.shape != array.shape:
            raise ValueError(f"The other ranks' '{self._name}' has not the shape {array.shape}.")
        self._value.copyto(mxcompat.legacy(array))

    @mxcompat.untracked()
    def _serve(self, requests: dict[int, handshake.Facts]) -> None:
        group, first = self._group, min(requests)
        wanted, what = requests[first], f"the first use of '{self._name}'"
        for rank, other in requests.items():
            handshake.check_same(what, group.ranks[first], wanted, group.ranks[rank], other)
        value = mx.nd.zeros(wanted["the shape"], mx.cpu(), wanted["the dtype"])
        description = mx.init.InitDesc(self._name, {"__init__": self._init})
        with randomness.initializing():  # on all ranks, so that they draw later weights alike
            mx.init.create(self.default)(description, mxcompat.in_gluon_class(value))
        broadcast_arrays(group, "parameters", [value], [self._root])
        self._value = value
        del group.services[self._service]
