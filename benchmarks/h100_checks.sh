#!/bin/sh
# The evidence for the Hopper rows of ci/matrix.toml: each of our kernels at standard effort, six at
# a time. The reports go under $1.
one='
case $1 in pallas:*) flags= ;; *) flags="--require-hardware --sanitize" ;; esac
oracle check --target "$1" --jobs 4 $flags --out "$0/${1%:*}/${1#*:}"'
XLA_PYTHON_CLIENT_PREALLOCATE=false python3 - <<END | xargs -n 1 -P 6 sh -c "$one" "${1:-reports/h100}"
from importlib import import_module
from oracle.engine.discovery import kernels_of

for target in ("triton", "cuda", "pallas"):
    _, names = kernels_of(import_module(f"oracle.targets.{target}"))
    print(*(f"{target}:{name}" for name in names))
END
