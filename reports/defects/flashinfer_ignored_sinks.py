"""FlashInfer 0.7.8: the default decode wrapper takes `sinks`, and silently leaves them out.

`run` documents that they join the softmax's denominator. On tensor cores it raises an error; on
CUDA cores it never passes them on. Here a sink of 0 should take half from one key of value 1.
"""

from _verdict import verdict

import torch
from flashinfer import BatchDecodeWithPagedKVCacheWrapper

from _kernel_files import ints

q = torch.zeros(1, 1, 128, dtype=torch.bfloat16)
k, v = torch.ones(2, 1, 16, 1, 128, dtype=torch.bfloat16)
decode = BatchDecodeWithPagedKVCacheWrapper(torch.zeros(2**27, dtype=torch.uint8))
decode.plan(ints(0, 1), ints(0), ints(1), 1, 1, 128, 16, q_data_type=torch.bfloat16)
out = decode.run(q, (k, v), sinks=torch.zeros(1))

verdict("the output", out[0, 0, 0], 0.5)
