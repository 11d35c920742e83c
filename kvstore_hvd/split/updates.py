"""Updates by the compiled rules. Every rank runs the whole update, so its time is never divided."""

from __future__ import annotations

from typing import Any

from mxnet.ndarray import NDArray
from mxnet.optimizer import Updater

from kvstore_hvd import mxcompat
from kvstore_hvd.hooks import Method, wrap
from kvstore_hvd.mxcompat.optimizers import select_device
from kvstore_hvd.native.passes import Pass, Piece, accepts
from kvstore_hvd.optim.rules.fused import FusedRule
from kvstore_hvd.optim.rules.rates import advance


def install() -> None:
    wrap(Updater, "__call__")(_update)


def _update(original: Method, updater: Updater, index: Any, grad: Any, weight: Any) -> None:
    """Runs a compiled optimizer in place of MXNet's, where one gives the same result."""
    rule = FusedRule.of(updater) if isinstance(index, (list, tuple)) else None
    pieces = rule and _pieces(rule, updater, index, grad, weight)
    if not (rule and pieces):
        return original(updater, index, grad, weight)
    select_device(updater.optimizer, pieces[0].gradient.context.device_id)
    rates = advance(updater.optimizer, list(index), set(index), lambda _keys: None)
    Pass(pieces).update(rule.kernel, rates)


def _pieces(
    rule: FusedRule, updater: Updater, keys: Any, gradients: Any, weights: Any
) -> list[Piece] | None:
    """None unless the rule can update every one of them."""
    if len(set(map(id, weights))) < len(keys) or not all(isinstance(key, int) for key in keys):
        return None
    pieces = []
    for row, (key, *arrays) in enumerate(zip(keys, gradients, weights)):
        gradient, weight = map(mxcompat.legacy, arrays)
        is_dense = rule.takes(weight) and accepts(gradient, weight.dtype)
        if not (is_dense and weight.shape and weight.size and gradient.shape == weight.shape):
            return None
        if not (operands := rule.operands(_state(updater, key, weight), weight)):
            return None
        pieces.append(Piece(gradient, weight.size, weight, row, *operands))
    return pieces


def _state(updater: Updater, key: int, weight: NDArray) -> Any:
    if key not in updater.states:
        updater.states[key] = updater.optimizer.create_state_multi_precision(key, weight)
    elif not updater.states_synced[key]:
        updater.states[key] = updater.sync_state_context(updater.states[key], weight.context)
    updater.states_synced[key] = True
    return updater.states[key]
