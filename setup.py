"""The one compiled file. The rest of the package is described in pyproject.toml."""

from setuptools import Extension, setup

# The two math flags allow vectorising and change no result. Fused multiply-adds would, and only
# on some hosts.
FLAGS = ["-O3", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off", "-fopenmp"]

setup(
    ext_modules=[
        Extension(
            "kvstore_hvd.sync._kernels",
            ["kvstore_hvd/sync/kernels.cc"],
            extra_compile_args=FLAGS,
            extra_link_args=["-fopenmp"],
        )
    ]
)
