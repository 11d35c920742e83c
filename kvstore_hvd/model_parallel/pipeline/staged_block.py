"""The methods of a Block, for blocks that are spread over the stages of a pipeline."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any, Callable, NoReturn, Union

import mxnet as mx
import numpy as np
from mxnet.context import Context
from mxnet.gluon import Block, Parameter
from mxnet.ndarray import NDArray
from numpy.typing import DTypeLike

from kvstore_hvd import files, mxcompat
from kvstore_hvd.comm import handshake
from kvstore_hvd.comm.group import Group
from kvstore_hvd.model_parallel.pipeline import params_file
from kvstore_hvd.model_parallel.pipeline.stages import Stages
from kvstore_hvd.mxcompat import params_reader
from kvstore_hvd.mxcompat.blocks import BlockLike
from kvstore_hvd.mxcompat.parameters import Init

Contexts = Union[Context, list[Context], None]


class StageParameters(dict[str, Parameter]):
    """Some of one rank's parameters, with the methods that scripts call on a ParameterDict."""

    pipeline: Group  # known even where a pattern has selected nothing

    def zero_grad(self) -> None:
        for parameter in self.values():
            for gradient in map(mxcompat.legacy, mxcompat.grads_of(parameter)):
                mx.nd.zeros_like(gradient, out=gradient)  # 2.0's own zero_grad refuses its arrays

    def setattr(self, name: str, value: object) -> None:
        for parameter in self.values():
            setattr(parameter, name, value)

    def reset_ctx(self, ctx: Contexts) -> None:
        for parameter in self.values():
            mxcompat.reset_contexts(parameter, ctx)


class StagedBlock(BlockLike):
    """All ranks make the same calls. `device` is MXNet 2.0's name for `ctx`."""

    _stages: Stages

    def initialize(
        self,
        init: Init = None,
        ctx: Contexts = None,
        verbose: bool = False,
        force_reinit: bool = False,
        *,
        device: Contexts = None,
    ) -> None:
        """Gives the stages what the first rank would draw for the whole model."""
        handshake.meet(self._stages.group, "Pipeline.initialize()", force_reinit=bool(force_reinit))
        initializer = mx.init.create(init or mx.init.Uniform())
        if verbose:
            initializer.set_verbosity(verbose=verbose)
        self._stages.initialize(initializer, ctx or device, force_reinit)

    def collect_params(self, select: str | None = None) -> StageParameters:
        """This rank's parameters, for its Trainer, by their names in the whole sequence. `select`
        may match any name of a tied one, and in MXNet 1.9 also a Parameter's own `name`."""
        named, matches = self._named_parameters(), re.compile(select or "").match
        chosen = {p for name, p in named.items() if matches(name)}
        chosen |= {p for p in named.values() if not mxcompat.MXNET_2 and matches(p.name)}
        first_names = {p: name for name, p in reversed(named.items())}
        found = StageParameters({first_names[p]: p for p in self._stages.own if p in chosen})
        found.pipeline = self._stages.group
        return found

    def hybridize(self, active: bool = True, **options: Any) -> None:
        for stage in self._stages.local.values():
            for block in stage.blocks:
                block.hybridize(active, **options)

    def apply(self, fn: Callable[[Block], object]) -> StagedBlock:
        """Calls `fn` on this rank's blocks and their children."""
        for stage in self._stages.local.values():
            for block in stage.blocks:
                block.apply(fn)
        return self

    def cast(self, dtype: DTypeLike) -> None:
        for block in self._stages.blocks:  # of all stages, since `initialize` draws them all
            block.cast(dtype)

    def zero_grad(self) -> None:
        self.collect_params().zero_grad()

    def setattr(self, name: str, value: object) -> None:
        self.collect_params().setattr(name, value)

    def reset_ctx(self, ctx: Contexts) -> None:
        self.collect_params().reset_ctx(ctx)

    def reset_device(self, device: Contexts) -> None:
        self.reset_ctx(device)

    def load_parameters(
        self,
        filename: files.StrPath,
        ctx: Contexts = None,
        allow_missing: bool = False,
        ignore_extra: bool = False,
        cast_dtype: bool = False,
        dtype_source: str = "current",
        *,
        device: Contexts = None,
    ) -> None:
        """Reads a file that the same blocks saved as one Sequential."""
        path = str(files.local_path(filename))
        how = {"contexts": ctx or device, "cast_dtype": cast_dtype, "dtype_source": dtype_source}
        saved = params_reader.index(path) or mxcompat.load_arrays(path)
        params_file.load(self._stages, saved, path, allow_missing, ignore_extra, **how)

    def load_dict(
        self,
        param_dict: Mapping[str, NDArray | np.ndarray],
        ctx: Contexts = None,
        allow_missing: bool = False,
        ignore_extra: bool = False,
        cast_dtype: bool = False,
        dtype_source: str = "current",
        *,
        device: Contexts = None,
    ) -> None:
        """The same for whole tensors by their names. A rank reads only the values of its own."""
        how = {"contexts": ctx or device, "cast_dtype": cast_dtype, "dtype_source": dtype_source}
        params_file.load(self._stages, param_dict, "the dict", allow_missing, ignore_extra, **how)

    def save_parameters(self, filename: files.StrPath, deduplicate: bool = False) -> None:
        """Writes the file of the same blocks as one Sequential."""
        params_file.save(self._stages, os.fspath(filename), bool(deduplicate))

    def export(self, *_args: object, **_options: object) -> NoReturn:
        raise TypeError(
            "No rank has a Pipeline's whole graph. Call save_parameters, load the file into a "
            "HybridSequential of the same blocks, and export that."
        )

    def _named_parameters(self) -> dict[str, Parameter]:
        own = set(self._stages.own)
        return {name: p for name, p in self._stages.names.items() if p in own}
