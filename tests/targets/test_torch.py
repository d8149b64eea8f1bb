"""The adapters of PyTorch's kernels. Compiling `flex_attention` is left to `oracle check`."""

import torch

from oracle.targets import torch as target
from tests.support import first_violation


def plain_flex(q, k, v, lists, positions, page_size, page_starts, window, cap, slopes):
    """What a block mask means: only listed pages are read, and a full one is not masked."""
    out, group = torch.zeros_like(q), q.shape[2] // k.shape[1]
    for tile in range(len(q)):
        partial, full = (pages[tile, 0, 0, : counts[tile].item()] for counts, pages in lists)
        pages = torch.cat([partial, full]).long()
        slots = (pages[:, None] * page_size + torch.arange(page_size)).flatten()
        age = positions[tile, :, None] - page_starts[slots // page_size] - slots % page_size
        hidden = ((age < 0) | (age >= window)) & (
            torch.arange(len(slots)) < len(partial) * page_size
        )
        keys, values = (each[slots].float().repeat_interleave(group, 1) for each in (k, v))
        z = torch.einsum("qhd,khd->hqk", q[tile].float(), keys) * q.shape[3] ** -0.5
        z = (cap * torch.tanh(z / cap) if cap else z) - slopes[:, None, None] * age
        weights = z.masked_fill(hidden, -torch.inf).softmax(-1).nan_to_num()
        out[tile] = torch.einsum("hqk,khd->qhd", weights, values)
    return out


def test_the_block_masks_name_the_pages_that_each_tile_sees(monkeypatch):
    monkeypatch.setattr(target, "compiled", lambda *_: plain_flex)
    monkeypatch.setattr(target, "dynamic", lambda *_: None)
    assert first_violation(target.flex_attention, 40) is None


def test_the_eager_norms_match_the_reference():
    assert first_violation(target.rms_norm, 20) is None
    assert first_violation(target.qk_norm, 20) is None
