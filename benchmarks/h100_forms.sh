#!/bin/sh
# Our prefill, MLA, fp8 decode, recurrences and top-k beside the fastest in use. Each is one run of
# `oracle bench`, which writes to a folder of its own under $1.
cd "$(dirname "$0")/.." || exit
out=${1:-reports/latest} vllm=vllm@0.36.0 sglang=sglang@1.0.1 fla=fla@0.6.2 flashinfer=flashinfer@0.7.8
bench() {
    name=$1 && shift
    oracle bench --jobs 16 --out "$out/$name" "$@"
}
attention="-t triton:paged_attention -t cuda:paged_attention"

bench prefill $attention --against $vllm:flash_attention --shape prefill:4x4096 \
    --shape prefill:1x16384 --shape prefill:8x512+8192 --shape prefill:64x256 --shape prefill:64x4+4096
bench gemma $attention --against $vllm:flash_attention --model gemma --shape prefill:4x4096
bench fp8 $attention --cache-dtype fp8 --shape decode:64x4096 --shape decode:8x8192
bench mla -t triton:mla_attention -t cuda:mla_attention --against $flashinfer:mla_hopper \
    --model deepseek --page-size 64 --shape decode:64x4096 --shape decode:8x8192
bench delta_prefill -t triton:chunked_delta_rule -t triton:delta_rule --shape delta_rule:4x4096 \
    --against $fla:chunk_gated_delta_rule --against $vllm:chunk_gated_delta_rule \
    --against $sglang:delta_prefill
bench delta_decode -t cuda:delta_rule -t triton:delta_rule -t pallas:gpu_delta_rule \
    --against $fla:fused_recurrent_gated_delta_rule --against $vllm:delta_decode \
    --against $sglang:delta_decode --shape delta_rule:1x1 --shape delta_rule:64x1 --shape delta_rule:256x1
bench mamba -t triton:chunked_ssm -t triton:causal_conv --model nemotron-h \
    --against $vllm:ssm_prefill --against $vllm:ssm_decode \
    --against $vllm:conv_prefill --against $vllm:conv_decode \
    --shape ssm:4x4096 --shape ssm:64x1 --shape causal_conv:4x4096 --shape causal_conv:64x1
bench top_k -t cuda:top_k -t triton:top_k --dtype float32 \
    --against $flashinfer:top_k --against benchmarks/torch_top_k.py \
    --shape top_k:rows=1,columns=131072,k=2048 --shape top_k:rows=64,columns=131072,k=2048 \
    --shape top_k:rows=256,columns=131072,k=2048
