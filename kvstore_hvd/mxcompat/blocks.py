"""The private side of a gluon.Block."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import mxnet as mx
from mxnet.gluon import Block, HybridBlock, Parameter

from kvstore_hvd.mxcompat.version import MXNET_2

PARAMETER_DICT = dict if MXNET_2 else mx.gluon.ParameterDict
GRAPH_CHECK = "_horovod_graph_check"  # our own field beside a block's graph
_FIELDS = {
    *vars(HybridBlock() if MXNET_2 else HybridBlock(prefix="")),
    *("_cached_op_args", "_called_infer_shape_already", "_first_forward", "_partition_if_dynamic"),
    GRAPH_CHECK,
}


class BlockLike:
    """Not a Block, but answers the private call by which scripts and `named_parameters` ask one."""

    def _named_parameters(self) -> dict[str, Parameter]:
        raise NotImplementedError

    def _collect_params_with_prefix(self, prefix: str = "") -> dict[str, Parameter]:
        prefix += "." if prefix else ""
        return {prefix + name: one for name, one in self._named_parameters().items()}


def named_parameters(block: Block | BlockLike, prefix: str = "") -> dict[str, Parameter]:
    """All parameters of the block and its children, by the names in `save_parameters`' files."""
    return block._collect_params_with_prefix(prefix)


def own_parameters(block: Block) -> list[Parameter]:
    """Without its children's."""
    return list(block._reg_params.values())


def children(block: Block) -> list[Block]:
    found = block._children.values()
    return [child() for child in found] if MXNET_2 else list(found)


def forward_hooks(block: Block) -> list[Any]:
    return [*block._forward_pre_hooks.values(), *block._forward_hooks.values()]


def held_parameters(block: Block) -> Iterator[Any]:
    """Its own, with those that in 1.9 are only in its dictionary, and are no attribute."""
    yield from block._reg_params.values()
    if not MXNET_2:
        yield from block._params.values()


def graph_of(block: Block) -> Any:
    """The CachedOp of a hybridized block that has been called, or None."""
    return vars(block).get("_cached_op")


def descendants(block: Block, name: str = "") -> dict[str, Block]:
    """The block and all below it, by their places in it."""
    found = {name: block}
    for key, child in block._children.items():
        found.update(descendants(child() if MXNET_2 else child, f"{name}.{key}".lstrip(".")))
    return found


def attributes(block: Block) -> dict[str, Any]:
    """All but those that every HybridBlock has."""
    return {name: value for name, value in vars(block).items() if name not in _FIELDS}


def operator_settings(layer: Block) -> dict[str, Any]:
    """The keywords that a layer such as BatchNorm passes to its operator."""
    return vars(layer)["_kwargs"]


def run_imperatively(block: HybridBlock) -> None:
    """Undoes `hybridize` for this block, but not for its children."""
    block._active = False


def is_hybridized(block: HybridBlock) -> bool:
    return block._active


def is_compiled(block: HybridBlock) -> bool:
    return block._cached_op is not None


def compile_graph(block: HybridBlock, inputs: Sequence[Any]) -> None:
    block._build_cache(*inputs)


def drop_graph(block: HybridBlock) -> None:
    block._clear_cached_op()


def resume_imperatively(block: HybridBlock, inputs: Sequence[Any]) -> Any:
    """Goes on with a call that had come as far as the graph, without the graph."""
    was_active, block._active = block._active, False
    try:
        return block(*inputs) if MXNET_2 else HybridBlock.forward(block, *inputs)
    finally:
        block._active = was_active


def add_parameter(block: Block, name: str, parameter_class: type, **options: Any) -> None:
    """Makes a parameter that belongs to `block`. In 1.9 the block may share one by `params=`."""
    if MXNET_2:
        parameter = parameter_class(name, **options)
    else:
        full_name = block.params.prefix + name
        parameter = block.params._get_impl(full_name) or parameter_class(full_name, **options)
        block.params._params[full_name] = parameter
    setattr(block, name, parameter)
