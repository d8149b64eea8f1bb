#!/bin/sh
# Our kernels beside the fastest in use, in one run. Further arguments go to `oracle bench`.
cd "$(dirname "$0")/.." && exec oracle bench --jobs 16 \
    -t triton:paged_attention -t cuda:paged_attention -t pallas:gpu_decode \
    -t triton:cache_write -t cuda:cache_write -t pallas:gpu_cache_write \
    -t triton:qk_norm -t cuda:qk_norm -t pallas:gpu_qk_norm \
    --against flashinfer@0.7.8:decode --against vllm@0.36.0:flash_attention \
    --against benchmarks/peers.py --against flashinfer@0.7.8:append \
    --against torch:compiled_qk_norm "$@"
