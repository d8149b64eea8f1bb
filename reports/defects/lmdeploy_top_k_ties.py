"""lmdeploy 0.18.0: `bitonic_topk` returns one index twice where two scores are equal.

In `_compare_and_swap`, `(x > y) != (flip ^ is_right)` swaps only one side of an equal pair, so both
sides end with one index. DeepSeek's sparse attention then counts a key twice, and misses a key that
it should have chosen. The indexer takes this path where tilelang is missing, or for an `index_topk`
other than 512 and 2,048. Here two of the best 16 of 40 scores are equal.
"""

from _verdict import verdict

import torch

from _lmdeploy_files import load

top_k = load("bitonic_topk", "bitonic_topk")

scores = torch.arange(40.0)[None]
scores[0, 38] = 39
chosen = top_k(scores, torch.tensor([1]), torch.tensor([40]), 16)

verdict("the number of different indices", len(chosen.unique()), 16)
