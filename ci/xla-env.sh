#!/bin/sh
# Makes an environment for the target `xla` in the folder $1, and prints its Python:
#     oracle check --target xla --python "$(ci/xla-env.sh ~/xla-env)"
# torch_xla 2.9 needs torch 2.9. PyPI's is a CUDA build of gigabytes, so this takes conda-forge's.
set -eu
folder=${1:?usage: ci/xla-env.sh FOLDER}
if [ ! -x "$folder/bin/python" ]; then
    conda=$(command -v micromamba || command -v mamba || command -v conda) || {
        echo "ci/xla-env.sh needs micromamba, mamba or conda on the PATH" >&2
        exit 2
    }
    "$conda" create --yes --quiet --prefix "$folder" --override-channels --channel conda-forge \
        python=3.11 'pytorch=2.9.1=cpu*' numpy pip >&2
fi
# call_jax needs flax too.
"$folder/bin/python" -m pip install --quiet torch_xla==2.9.0 jax==0.7.1 jaxlib==0.7.1 flax==0.12.0 >&2
echo "$folder/bin/python"
