#!/bin/sh
# The evidence for the H100 rows of ci/matrix.toml: each of our kernels at standard effort, six at a
# time and the slowest first. The reports go under $1.
one='
case $1 in pallas:*) flags= ;; *) flags="--require-hardware --sanitize" ;; esac
oracle check --target "$1" --jobs 4 $flags --out "$0/${1%:*}/${1#*:}"'
xargs -n 1 -P 6 sh -c "$one" "${1:-reports/h100}" <<END
triton:paged_attention triton:mla_attention triton:quantised_attention triton:invariant_attention
pallas:tpu_attention cuda:paged_attention cuda:paged_attention_v1 cuda:paged_attention_v2
triton:rope_write pallas:gpu_decode pallas:gpu_cache_write pallas:gpu_qk_norm
triton:cache_write cuda:cache_write cuda:cache_write_x_packed triton:merge_states triton:qk_norm
triton:rope triton:copy_pages cuda:qk_norm cuda:copy_pages triton:cp_gather triton:cp_gather_zigzag
triton:cp_split triton:cp_split_zigzag triton:cp_query_lens pallas:tpu_cache_write pallas:tpu_qk_norm
END
