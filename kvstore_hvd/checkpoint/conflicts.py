"""Warns where a script states other settings than the checkpoint that it loads.

A user who edits the learning rate and resumes would otherwise not learn that the saved one wins.
But a setting may also have changed in the course of training, and then the unedited script differs
from the checkpoint too. So a checkpoint also holds the settings that its run began with, and a
value counts as a conflict only if it is neither of the two.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kvstore_hvd import messages
from kvstore_hvd.checkpoint import trees
from kvstore_hvd.checkpoint.learners import Learner
from kvstore_hvd.checkpoint.training import TrainingState
from kvstore_hvd.mxcompat import amp, optimizers
from kvstore_hvd.optim import settings
from kvstore_hvd.training.sampler import Saved, settings_of

Difference = tuple[str, object, object]  # a setting, its value in the script, and the saved one


def warn(
    training: TrainingState, content: dict[str, Any], samplers: dict[str, Saved], path: Path
) -> None:
    restored: list[Difference] = []
    kept: list[Difference] = []
    for learner in training.learners:
        restored += _attributes(learner, content[f"{learner.prefix}trainer"])
        kept += _set_up(learner, content)
    for prefix, sampler in training.samplers.items():
        own, saved = settings_of(sampler), samplers[prefix]
        for name in ("seed", "shuffle"):
            restored.append(
                (f"the {prefix}sampler's {name}", own[name], saved.get(name, own[name]))
            )
    outcomes = (
        (restored, "The checkpoint's values apply. To change one, set it after the load."),
        (kept, "The script's values apply. To go on with the saved run, state those of that run."),
    )
    for differences, outcome in outcomes:
        found = [f"{what} is {a!r} here and {b!r} there" for what, a, b in differences if a != b]
        if found:
            more = f", and {len(found) - 5} more" if len(found) > 5 else ""
            messages.warn(
                f"This script states other settings than the checkpoint in {path} holds: "
                f"{'; '.join(found[:5])}{more}. {outcome}"
            )


def stated_in(described: dict[str, Any]) -> settings.Settings | None:
    """How the saved run began. Version 1 does not say."""
    return trees.decode(described.get("stated"), _no_array)


def _attributes(learner: Learner, described: dict[str, Any]) -> Iterator[Difference]:
    holders, began = learner.holders(), stated_in(described)
    own = settings.plain_settings(holders)
    if optimizers.counts(learner.optimizer):  # it has trained, so its values are not the script's
        own |= settings.stated(learner.optimizer) or {}
    for role in sorted(own.keys() & described.keys()):
        saved = described[role]["attributes"]
        for name in sorted(own[role].keys() & saved.keys() - amp.RUNNING_FIELDS):
            now = trees.decode(saved[name], _no_array)
            now = list(now) if isinstance(now, tuple) else now
            first = (began or {}).get(role, {}).get(name, now)
            is_setting = began is not None or name in _arguments(holders[role])
            if is_setting and own[role][name] not in (now, first):
                label = "learning_rate" if name == "lr" else name
                yield f"the {learner.prefix}{role}'s {label}", own[role][name], now


def _set_up(learner: Learner, content: dict[str, Any]) -> Iterator[Difference]:
    prefix = learner.prefix
    described = content[f"{prefix}trainer"]
    saved = {"loss scaling": "loss scaler" in described, **described.get("set_up", {})}
    for name, own in learner.set_up().items():
        yield prefix + name, own, saved.get(name, own)
    for role, holder in learner.holders().items():
        # From version 4 on, an inner scheduler is restored whatever its class.
        if role.startswith("scheduler.") and "set_up" in described and "ranks" not in content:
            yield f"the {prefix}{role}", type(holder).__name__, described.get(role, {}).get("class")
    for name in learner.keys:
        own = learner.multipliers(name)
        facts = content["parameters"][name]
        theirs = facts.get(f"{prefix}multipliers", own)
        first = facts.get(f"{prefix}first_multipliers") or theirs
        for kind, here, there, began in zip(("lr_mult", "wd_mult"), own, theirs, first):
            if here != began:
                yield f"the {kind} of '{name}'", here, there


def _arguments(holder: object) -> set[str]:
    """The attributes that its constructors set, as far as their names tell."""
    constructors = [
        vars(kind)["__init__"] for kind in type(holder).mro() if "__init__" in vars(kind)
    ]
    return {"lr", *(name for one in constructors for name in inspect.signature(one).parameters)}


def _no_array(kind: str, name: str) -> Any:
    return f"an array of {kind}"
