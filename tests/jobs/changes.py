"""Loads the plugin into a plain MXNet, and finds what changes without asking the register."""

import importlib
import inspect
import sys

import mxnet as mx


def snapshot():
    """Every attribute of MXNet's modules and classes, and every entry of their dicts."""
    found = {}

    def look(owner, label):
        for name, value in list(vars(owner).items()):
            if inspect.ismodule(value) or name == "__warningregistry__":
                continue
            found[id(owner), name] = f"{label}.{name}", value
            if isinstance(value, dict) and not name.startswith("__"):
                for key, entry in list(value.items()):
                    found[id(value), key] = f"{name}[{key!r}]", entry

    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "mxnet":
            look(module, name)
            for kind in list(vars(module).values()):
                if inspect.isclass(kind) and kind.__module__.startswith("mxnet"):
                    look(kind, kind.__name__)
    for name, value in vars(mx.base._LIB).items():
        if inspect.isfunction(value):  # the library's own are ctypes objects
            found["C", name] = f"{name} (C)", value
    return found


def changes(before):
    after, absent = snapshot(), (None, object())
    keys = [key for key in {**before, **after} if key[0] in OWNERS or key[0] == "C"]
    changed = [key for key in keys if before.get(key, absent)[1] is not after.get(key, absent)[1]]
    return {(after.get(key) or before[key])[0] for key in changed}


def code_changes(before):
    """From here on MXNet changes its own counters and caches too."""
    return changes(before) & {label for label, value in snapshot().values() if callable(value)}


assert "kvstore_hvd" not in sys.modules
for name in ("contrib.svrg_optimization.svrg_module", "contrib.amp") * (mx.__version__ < "2"):
    importlib.import_module(f"mxnet.{name}")
importlib.import_module("mxnet.gluon.contrib.estimator")
plain = snapshot()
OWNERS = {owner for owner, _ in plain}
hooks = importlib.import_module("kvstore_hvd.hooks")

at_import = changes(plain)
print(sorted(at_import))
assert {"Trainer.__init__", "kv_registry['horovod']", "MXRandomSeed (C)"} <= at_import
assert len(at_import) <= 15
assert at_import <= {hook.target for hook in hooks.listing()}

hooks.install_all()
unlisted = code_changes(plain) - {hook.target for hook in hooks.listing()}
# The copies that use_np has made in subclasses are listed under their base class.
methods = {hook.target.partition(".")[2] for hook in hooks.listing()}
assert {label.partition(".")[2] for label in unlisted} <= methods, unlisted
assert not [hook for hook in hooks.listing() if not hook.reason.endswith(".")]
