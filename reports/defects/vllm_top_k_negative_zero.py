"""vLLM 0.36.0: in MiniMax M3's top-k, a score of -0 negates the score that it is swapped with.

`_compare_and_swap` gets both scores of a pair as sums, which turn -0 into 0, and swaps by an XOR of
their bits with the original's. The sign of the -0 is left over, and flips the other score. Here one
block has the score 1, and the others -0, so that block should be among the 16 that are picked.
"""

from _verdict import verdict

import torch

from _kernel_files import ints, load

top_k = load("vllm.models.minimax_m3.common.ops.index_topk", "minimax_m3_index_topk")
tuner = top_k.__wrapped__.__globals__["_topk_index_kernel"].fn
del tuner.configs[:-1]  # the interpreter cannot time them

BLOCKS, BEST = 17, 0
scores = torch.full((1, 1, BLOCKS), -0.0)
scores[0, 0, BEST] = 1
picked = top_k(scores, ints(0, 1), ints((BLOCKS - 1) * 128), 1, 16, 0, 0)

verdict("the number of times that the best block is picked", (picked == BEST).sum(), 1)
