"""The compiled files and the start-up file. The rest is described in pyproject.toml."""

from glob import glob
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_py import build_py

# The two math flags allow vectorising and change no result. Fused multiply-adds would, and only
# on some hosts.
FLAGS = ["-O3", "-g0", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off", "-fopenmp"]


class BuildWithAutoload(build_py):
    """Python runs the import lines of each .pth file in site-packages as it starts."""

    def run(self):
        super().run()
        # An editable wheel leaves out what is built, and keeps what is installed.
        installed = self.get_finalized_command("install").install_lib
        folder = Path(installed if self.editable_mode else self.build_lib)
        (folder / "kvstore_hvd.pth").write_text("import _kvstore_hvd_autoload\n")


setup(
    cmdclass={"build_py": BuildWithAutoload},
    ext_modules=[
        Extension(
            "kvstore_hvd.native._native",
            sorted(glob("kvstore_hvd/native/**/*.cc", recursive=True)),
            depends=glob("kvstore_hvd/native/*.h"),
            extra_compile_args=["-std=c++17", *FLAGS],
            extra_link_args=["-fopenmp"],
        ),
        Extension(
            "kvstore_hvd.native._ignore_sigterm",
            ["kvstore_hvd/native/preload/ignore_sigterm.c"],
            libraries=["dl"],
        ),
    ],
)
