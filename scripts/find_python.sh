#!/bin/sh
# Prints the path of a Python that the plugin supports, and fetches one if there is none:
# find_python.sh [VERSION]. Without a version, the machine's own python3 comes first.
set -eu

supported="3.13 3.12 3.11 3.10 3.9"
wanted=${1:-$supported}
case " $supported " in
*" $wanted "*) ;;
*) echo "Python $wanted is not supported. Name one of these versions: $supported" >&2 && exit 1 ;;
esac
version=${wanted%% *}
suitable='import ensurepip, sys; sys.exit("%d.%d" % sys.version_info[:2] not in sys.argv)'
tools="${XDG_CACHE_HOME:-$HOME/.cache}/kvstore_hvd/python"

for python in python3 $(printf 'python%s ' $wanted) \
    "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.*/bin/python3 "$tools"/conda*/bin/python3; do
    if "$python" -c "$suitable" $wanted 2>/dev/null; then
        command -v "$python"
        exit
    fi
done

echo "Found no suitable Python with the venv module; fetching $version into $tools" >&2
for conda in micromamba mamba conda; do
    if command -v "$conda" >/dev/null; then
        "$conda" create --yes --quiet --prefix "$tools/conda-$version" \
            --override-channels --channel conda-forge "python=$version" >&2
        echo "$tools/conda-$version/bin/python3"
        exit
    fi
done
python3 -m pip install --quiet --upgrade --target "$tools/uv" uv >&2
export UV_PYTHON_INSTALL_DIR="$tools/managed"
"$tools/uv/bin/uv" python install --no-bin "$version" >&2
"$tools/uv/bin/uv" python find --managed-python "$version"
