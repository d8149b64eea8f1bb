"""lmdeploy 0.18.0: with `quant_policy=42`, a decode shrinks the keys' centroids by sqrt(2).

The write and the prefill's `flatten_kv_cache` scale the Lloyd-Max centroids by 1 / sqrt(head size).
The decode's `_k4v2_k_centroid` takes 1 / sqrt(2 x head size), as if it were given the packed size,
so a decode's logits are about three quarters of a prefill's on the same cache. Here the logit of
one key is recovered from its weight in the decode, and compared with the flattened key's.
Upstream: a review comment on https://github.com/InternLM/lmdeploy/pull/4510
"""

from _verdict import verdict

import torch

from _lmdeploy_files import load

fill = load("fill_kv_cache", "fill_kv_cache")
flatten = load("flatten_kv_cache", "flatten_kv_cache")
attend = load("pagedattention", "flash_attn_with_kvcache")
rotate = load("turbo_quant", "hadamard_rotate")

torch.manual_seed(0)
k, v = torch.zeros(2, 2, 1, 128, device="cuda").half()  # the interpreter cannot run the write
k[0], v[0] = torch.randn(2, 128).half()  # the second key has the logit 0, and no value
q = k[:1] / 8
caches = [torch.zeros(1, 64, 1, width, dtype=torch.uint8) for width in (64, 32)]
scales = {"k_scales_zeros": torch.zeros(1, 64, 1, 2), "v_scales_zeros": torch.zeros(1, 64, 1, 1)}
two, table = torch.tensor([2]), torch.tensor([[0]])
fill(k, v, *caches, 0 * two, two, two, 2, table, **scales, quant_policy=42)

keys, values = flatten(*caches, two, table, **scales, quant_policy=42)
out = attend(q, *caches, two, table, **scales, quant_policy=42)
value = values[0, 0].float()
weight = rotate(out)[0, 0].float() @ value / (value @ value)
expected = rotate(q)[0, 0].float() @ keys[0, 0].float() / 128**0.5

verdict("the decode's logit", weight.logit(), expected.item())
