"""Adapts a toolkit that an unmodified script imports under `kvstore-hvd run --replace`.

Each has one file, and neither is a dependency. `--split` serves them less well: GluonTS's scaler
mixes the samples of a batch, and Sockeye's loss would take all ranks' scores for every word.
"""

from __future__ import annotations

import wrapt

from kvstore_hvd import hooks

# The file and the function that adapt each module, once it has been imported.
_ADAPTERS = {
    "gluonts.mx.context": "gluonts:adapt_context",
    "gluonts.mx.trainer._base": "gluonts:adapt_trainer",
    "gluonts.mx.model.estimator": "gluonts:adapt_estimator",
    "sockeye.train": "sockeye:adapt",
}


def watch_imports() -> None:
    for module, adapter in _ADAPTERS.items():
        wrapt.register_post_import_hook(f"{__name__}.{adapter}", module)
        hooks.note(f"import {module}", "Adapts a toolkit to several ranks.")
