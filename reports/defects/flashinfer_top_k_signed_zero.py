"""FlashInfer 0.7.8: a top-k that should prefer smaller indices takes 0 before an earlier -0.

`tie_break=1` is documented for equal values, but scores are compared by their bits. Here the two
best scores are -0 and 0, in that order, and k is 1.
"""

from _verdict import verdict

import torch
from flashinfer import top_k_ragged_transform

from _kernel_files import ints

picked = top_k_ragged_transform(torch.tensor([[-0.0, -1, -1, 0]]), ints(0), ints(4), 1, tie_break=1)

verdict("the index", picked[0, 0], 0)
