"""The slot mapping of vLLM's model runner."""

import functools
from collections.abc import Callable
from types import SimpleNamespace

import torch
from torch import Tensor

from oracle.targets.vllm.common import kernel, release

HOME = "vllm.v1.worker.gpu.block_table"

if not release.predates("dcp_sharded", HOME):

    @kernel("slot_mapping", assumes=["small_pool"])
    def slot_mapping(
        block_table: Tensor, query_start: Tensor, positions: Tensor, page_size: int, out: Tensor
    ) -> Callable[[], None]:
        """`BlockTables.compute_slot_mappings`, for one group of layers on one rank."""
        listed = functools.partial(torch.tensor, device=out.device)
        tables = SimpleNamespace(
            num_kv_cache_groups=1,
            block_table_ptrs=listed([block_table.data_ptr()], dtype=torch.uint64),
            block_table_strides=listed([block_table.stride(0)]),
            block_sizes_tensor=listed([page_size], dtype=torch.int32),
            slot_mapping_enabled=listed([True]),
            dcp_sharded=listed([True]),
            cp_rank=0,
            cp_size=1,
            cp_interleave=1,
        )
        requests = torch.arange(len(block_table), dtype=torch.int32, device=out.device)
        compute = release.function("BlockTables", HOME).compute_slot_mappings

        def call() -> None:
            compute(tables, requests, query_start, positions, len(out), out[None])

        return call
