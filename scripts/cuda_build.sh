#!/bin/sh
# Builds Horovod with NCCL for mxnet-cu117, on a machine that needs no GPU: cuda_build.sh FOLDER
# It needs micromamba, and about 6 GB.
set -eu
cd "$(dirname "$0")/.."

folder=$(realpath -m "$1")
create() { test -d "$1" || micromamba create --quiet --yes --channel conda-forge --prefix "$@"; }
# conda-forge has the libraries of CUDA 11, and its compiler from CUDA 12 on.
create "$folder/libraries" cuda-version=11.7 cudatoolkit=11.7 cudnn=8 nccl
create "$folder/compiler" cuda-version=12.2 cuda-nvcc-tools cuda-nvcc-impl cuda-cudart-dev \
    cuda-driver-dev cuda-cccl libcublas-dev libcurand-dev libcusolver-dev libcusparse-dev \
    cuda-nvrtc-dev cuda-nvml-dev
# The stub stands in for the driver.
mkdir -p "$folder/stub"
ln -sf "$folder/compiler/targets/x86_64-linux/lib/stubs/libcuda.so" "$folder/stub/libcuda.so.1"

test -x "$folder/bin/pip" || "$(sh scripts/find_python.sh)" -m venv "$folder"
export PATH="$folder/bin:$folder/compiler/bin:$PATH"
export LD_LIBRARY_PATH="$folder/libraries/lib:$folder/stub"
export HOROVOD_NCCL_HOME="$folder/libraries"
python -m pip install --quiet . mxnet-cu117==1.9.1
kvstore-hvd install
kvstore-hvd doctor | tee "$folder/doctor.txt"
grep -q '^ok *Horovod: .*NCCL' "$folder/doctor.txt"
