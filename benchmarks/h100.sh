#!/bin/sh
# Our kernels beside the fastest in use, in one run. Further arguments go to `oracle bench`.
cd "$(dirname "$0")/.." && exec oracle bench --jobs 16 \
    --shape decode --shape prefill --shape cache_write --shape qk_norm \
    --target triton --target cuda --target pallas \
    --against flashinfer@0.7.8 --against vllm@0.35.0:flash_attention \
    --against benchmarks/peers.py --against torch:compiled_qk_norm "$@"
