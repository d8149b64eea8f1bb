#!/bin/sh
# Makes an environment for the target `ipex` in the folder $1, and prints its Python:
#     oracle check --target ipex --python "$(ci/ipex-env.sh ~/ipex-env)"
# IPEX 2.8 needs torch 2.8. PyPI's is a CUDA build of gigabytes, so this takes conda-forge's.
set -eu
folder=${1:?usage: ci/ipex-env.sh FOLDER}
if [ ! -x "$folder/bin/python" ]; then
    conda=$(command -v micromamba || command -v mamba || command -v conda) || {
        echo "ci/ipex-env.sh needs micromamba, mamba or conda on the PATH" >&2
        exit 2
    }
    "$conda" create --yes --quiet --prefix "$folder" --override-channels --channel conda-forge \
        python=3.11 'pytorch=2.8.0=cpu*' numpy pip >&2
fi
"$folder/bin/python" -m pip install --quiet intel-extension-for-pytorch==2.8.0 >&2
echo "$folder/bin/python"
