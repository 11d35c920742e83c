"""Makes `import mxnet` load the plugin, so that a script need only name the store.

Without the plugin MXNet 1.9 takes "horovod" for a local store, and each rank trains alone. So
kvstore_hvd.pth has every Python of the environment import this module as it starts. It lies outside
the package and imports nothing new, so that programs without MXNet do not pay for it.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any

SWITCH = "KVSTORE_HVD_AUTOLOAD"


class MxnetFinder:
    """Finds MXNet where the other finders would, and loads the plugin right after it."""

    def find_spec(self, name: str, *where: "Any") -> "ModuleSpec | None":
        if name != "mxnet":
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, (finder.find_spec(name, *where) for finder in others)), None)
        if spec is None or spec.loader is None:
            return spec
        run_mxnet = spec.loader.exec_module

        def run_both(module: object) -> None:
            run_mxnet(module)
            load_plugin()

        spec.loader.exec_module = run_both
        return spec


def load_plugin() -> None:
    if os.environ.get(SWITCH, "").strip().lower() in ("0", "false", "no", "off"):
        return
    try:
        from kvstore_hvd.options import switch_variable

        switch_variable(SWITCH)  # refuses a value that is neither on nor off
    except Exception as error:
        raise ImportError(
            f"MXNet loads the plugin kvstore_hvd, which has failed: {error!r}. "
            f"`kvstore-hvd doctor` says more. To use MXNet without the plugin, set {SWITCH}=0."
        ) from error


sys.meta_path.insert(0, MxnetFinder())
