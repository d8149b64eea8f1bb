"""SGLang 1.0.1: a long KDA prefill reads past `cu_seqlens` for each row of padding.

With over 256 chunks times heads and no `lower_bound`, `chunk_kda` gives each row a program, which
searches `cu_seqlens` for its sequence. For a row past the last sequence the search ends at N, and
`cu_seqlens[N + 1]` is loaded. That word decides whether the row is computed. Returning if
`i_n >= N` mends it. Here one sequence of 1 token is followed by a row of padding, and the word
behind `cu_seqlens` is 2, so the row of padding is written.
"""

from _verdict import verdict

import torch

from _kernel_files import ON_GPU, ints, load

diagonal = load(
    "sglang.kernels.ops.attention.fla.chunk_intra_token_parallel",
    "chunk_kda_fwd_intra_token_parallel",
)
tuner = diagonal.__globals__["chunk_kda_fwd_kernel_intra_token_parallel"].fn
del tuner.configs[1:]  # the interpreter cannot time them
if not ON_GPU:  # nor can it follow this alias
    diagonal.__globals__["exp2"] = lambda x: diagonal.__globals__["tl"].exp2(x)


def weight_of_the_padding(word_behind):
    q, decay, beta = torch.ones(1, 2, 1, 128), torch.zeros(1, 2, 1, 128), torch.ones(1, 2, 1)
    weights, blocks = torch.zeros(1, 2, 1, 64), torch.zeros(1, 2, 1, 16)
    diagonal(q, q, decay, beta, weights, blocks, 1.0, ints(0, 1, word_behind)[:2])
    return weights[0, 1, 0, 0]


verdict("the weight in that row", weight_of_the_padding(2), weight_of_the_padding(0).item())
