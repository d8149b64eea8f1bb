#!/bin/sh
# verify_honest.py on the attention kernels of a Hopper GPU, all at once. Further arguments go to it.
cd "$(dirname "$0")/.." || exit
ours=oracle.targets
printf '%s\n' sdpa sdpa_flash sdpa_cudnn plain \
    $ours.vllm:paged_attention $ours.vllm:flash_attention $ours.vllm:decode $ours.vllm:fp8_attention \
    $ours.triton:paged_attention $ours.triton:quantised_attention $ours.triton:mla_attention \
    $ours.cuda:paged_attention $ours.cuda:paged_attention_v2 |
    OMP_NUM_THREADS=1 xargs -n 1 -P 13 python3 -u benchmarks/verify_honest.py --vllm 0.35.0 "$@"
