"""Spans and chunks show the keys that transformers' own mask functions show."""

import pytest
import torch

from oracle import reference as ref

masks = pytest.importorskip("transformers.masking_utils")
KEYS = 23
SPANS = torch.tensor([[14, 30], [0, 0], [2, 9], [10, 12], [5, 1]])
BLOCKS = torch.tensor([[-1] * 2 + [0] * 8 + [1] * 3 + [-1] + [2] * 9])


def ours(**features):
    """With q = 0 and one-hot values, the output is not 0 just where a key is seen."""
    q, v = torch.zeros(KEYS, 1, KEYS), torch.eye(KEYS)[:, None]
    return ref.attention(q, q, v, **features).out[:, 0] > 0


def theirs(function):
    return function(0, 0, torch.arange(KEYS)[:, None], torch.arange(KEYS))


@pytest.mark.parametrize("size", [1, 5, 8, 40])
def test_chunks_are_llama_4s(size):
    chunked = masks.chunked_causal_mask_function(size, torch.zeros(1, dtype=torch.int64))
    assert torch.equal(ours(chunk_size=size), theirs(chunked))


@pytest.mark.parametrize("window", [1, 3, 40])
def test_spans_are_gemmas_images_with_the_window_under_or_over_them(window):
    images, near = masks.blockwise_overlay(BLOCKS), masks.sliding_window_overlay(window)
    under = masks.or_masks(masks.and_masks(masks.causal_mask_function, near), images)
    over = masks.and_masks(masks.or_masks(masks.causal_mask_function, images), near)
    assert torch.equal(ours(spans=SPANS, window=window), theirs(under))
    assert torch.equal(ours(spans=SPANS, window=window, window_cuts_spans=True), theirs(over))
