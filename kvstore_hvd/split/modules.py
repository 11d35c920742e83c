"""Splits the passes of a Module, in MXNet 1.9.

A Module keeps its executors, which have the whole batch's shapes and hold all the arrays that it
and the script know. Only their passes are replaced: by the symbol's graph, cut before its loss
(bodies.py), on autograd's tape. That serves BucketingModule and the rest of the family too.
"""

from __future__ import annotations

import importlib
import weakref
from typing import Any, Callable

import mxnet as mx
from mxnet.ndarray import NDArray

from kvstore_hvd import nested
from kvstore_hvd.hooks import Method, wrap
from kvstore_hvd.split import internals, lockstep
from kvstore_hvd.split.bodies import CutGraph
from kvstore_hvd.split.calls import Splitter, Whole
from kvstore_hvd.split.graphs import Graph
from kvstore_hvd.split.tally import tally


class _Passes:
    """What stands in for one executor."""

    def __init__(self, executor: Any, graph: CutGraph, requests: dict[str, str]) -> None:
        self._graph = graph
        # Other handles on the same memory, so that the executor's own stay off the tape.
        arrays = {**executor.arg_dict, **executor.aux_dict}
        self._arrays = {name: array.detach() for name, array in arrays.items()}
        for name, gradient in executor.grad_dict.items():
            if gradient is not None and requests[name] != "null":
                mx.autograd.mark_variables([self._arrays[name]], [gradient], requests[name])
        self._is_trained = any(array.grad is not None for array in self._arrays.values())
        self.tape: list[NDArray] = []  # the outputs of the last pass, if it was recorded
        self.was_split = False

    def forward(self, executor: Any, is_train: bool) -> None:
        is_recorded = is_train and self._is_trained
        with (mx.autograd.record if is_recorded else mx.autograd.pause)(train_mode=is_train):
            outputs = self._graph(self._arrays, self)
        if not isinstance(outputs, Whole):
            self.tape, self.was_split = outputs if is_recorded else [], True
            with mx.autograd.pause():
                for output, target in zip(outputs, executor.outputs):
                    output.copyto(target)


class Modules:
    """The hooks, and what stands in for each executor of a Module."""

    def __init__(self, new_splitter: Callable[[], Splitter]) -> None:
        self._new_splitter = new_splitter
        self._passes = weakref.WeakKeyDictionary[object, _Passes]()
        self._graphs = weakref.WeakKeyDictionary[object, CutGraph]()

    def install(self) -> None:
        groups = importlib.import_module("mxnet.module.executor_group")
        wrap(groups.DataParallelExecutorGroup, "bind_exec")(self._bind)
        wrap(mx.executor.Executor, "forward")(self._forward)
        wrap(mx.executor.Executor, "backward")(self._backward)

    def _bind(self, original: Method, group: Any, *args: Any, **kwargs: Any) -> None:
        """Learns which of an executor's inputs are weights."""
        original(group, *args, **kwargs)
        name = f"the Module with the output {group.output_names[0]}"
        if group not in self._graphs:
            data = set(group.arg_names) - set(group.param_names)
            self._graphs[group] = CutGraph(name, Graph(group.symbol), data, self._new_splitter())
        for executor in group.execs:
            arrays = *executor.arg_arrays, *executor.aux_arrays
            if all(array.stype == "default" for array in arrays):
                self._passes[executor] = _Passes(executor, self._graphs[group], group.grad_req)
            else:
                tally.explain(name, "one of its inputs or weights is a sparse array")

    def _forward(
        self, original: Method, executor: Any, is_train: bool = False, **given: Any
    ) -> Any:
        """Runs this rank's samples alone, and joins the ranks' outputs."""
        if passes := self._passes.get(executor):
            passes.tape, passes.was_split = [], False
            if lockstep.in_step() and internals.is_plain(executor) and not given:
                passes.forward(executor, is_train)
            if passes.was_split:
                return executor.outputs
        return original(executor, is_train, **given)

    def _backward(
        self, original: Method, executor: Any, out_grads: Any = None, is_train: bool = True
    ) -> None:
        """Goes back through a forward pass that was split."""
        passes = self._passes.get(executor)
        if passes and passes.tape:
            given = list(nested.leaves([] if out_grads is None else out_grads))
            # An executor takes no gradient for the losses that follow its other outputs.
            given += [output.ones_like() for output in passes.tape[len(given) :]]
            mx.autograd.backward(passes.tape, given, retain_graph=True, train_mode=is_train)
            return
        if passes and passes.was_split:  # for inference, so there is no tape
            with lockstep.alone():
                executor.forward(is_train=False)
        original(executor, out_grads, is_train)
