#!/bin/sh
# Prints the path of a Python that can run MXNet (3.9 to 3.11), fetching one if there is none.
set -eu

suitable='import ensurepip, sys; sys.exit(not (3, 9) <= sys.version_info[:2] <= (3, 11))'
tools="${XDG_CACHE_HOME:-$HOME/.cache}/kvstore_hvd/python"

for python in python3 python3.11 python3.10 python3.9 \
    "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.*/bin/python3 "$tools/conda/bin/python3"; do
    if "$python" -c "$suitable" 2>/dev/null; then
        command -v "$python"
        exit
    fi
done

echo "MXNet needs Python 3.9 to 3.11 with the venv module; fetching 3.11 into $tools" >&2
for conda in micromamba mamba conda; do
    if command -v "$conda" >/dev/null; then
        "$conda" create --yes --quiet --prefix "$tools/conda" \
            --override-channels --channel conda-forge python=3.11 >&2
        echo "$tools/conda/bin/python3"
        exit
    fi
done
python3 -m pip install --quiet --upgrade --target "$tools/uv" uv >&2
export UV_PYTHON_INSTALL_DIR="$tools/managed"
"$tools/uv/bin/uv" python install --no-bin 3.11 >&2
"$tools/uv/bin/uv" python find --managed-python 3.11
