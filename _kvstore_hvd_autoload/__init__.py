"""Makes `import mxnet` work on today's Python and NumPy, and load the plugin.

Without the plugin MXNet 1.9 takes "horovod" for a local store, and each rank trains alone. So
kvstore_hvd.pth has every Python of the environment import this file as it starts. It lies outside
the plugin and imports nothing new, so that programs without MXNet do not pay for it. Nothing in
this folder imports MXNet, or needs the plugin to be loaded.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

SWITCH = "KVSTORE_HVD_AUTOLOAD"


class MxnetFinder:
    """Finds MXNet's modules where the other finders would, repairs each as it is run, and loads
    the plugin right after the last. One of Horovod's modules needs a repair too."""

    def find_spec(self, name: str, *where: "Any") -> "ModuleSpec | None":
        if name.partition(".")[0] != "mxnet" and name != "horovod.runner.js_run":
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, (finder.find_spec(name, *where) for finder in others)), None)
        if spec is None or spec.loader is None:
            return spec
        run = spec.loader.exec_module

        def run_repaired(module: "ModuleType") -> None:
            from _kvstore_hvd_autoload import repairs

            repairs.before(module)
            run(module)
            repairs.after(module)
            if name == "mxnet":
                load_plugin()

        spec.loader.exec_module = run_repaired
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
