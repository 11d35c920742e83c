#!/bin/sh
# Installs the plugin beside conda-forge's packages, and trains: other_stack.sh FOLDER PACKAGE...
# It needs micromamba.
set -eu
cd "$(dirname "$0")/.."

folder=$(realpath -m "$1")
shift
test -d "$folder" || micromamba create --quiet --yes --prefix "$folder" --channel conda-forge pip "$@"
export PATH="$folder/bin:$PATH"
# conda-forge's MPI wrappers name its own compilers.
export MPICH_CC=cc MPICH_CXX=c++ OMPI_CC=cc OMPI_CXX=c++

python -m pip install --quiet ".[examples]"
kvstore-hvd install
kvstore-hvd doctor
run=$(mktemp -d)
trap 'rm -r "$run"' EXIT
horovodrun -np 2 "--binding-args=--bind-to none --map-by slot" \
    python examples/digits.py --epochs 2 --checkpoint "$run"
kvstore-hvd launch -np 3 examples/digits.py --epochs 4 --shard --checkpoint "$run"
