"""What models ask of the indexer and of its top-k. No torch."""

from __future__ import annotations

from typing import TYPE_CHECKING

from oracle.core.workloads import Part, Size, Values, Workload

if TYPE_CHECKING:
    from oracle.models.steps import Indexer

_PAGE_SIZE = 64


def _indexer(step: Indexer) -> Values:
    return {"q_heads": step.heads, "kv_heads": 1, "head_size": step.head_size}


def _top_k(k: int) -> Values:
    """An indexer's scores are float32, whatever the model's dtype."""
    return {"k": k, "dtype": "float32"}


def _scoring(seqs: int, keys: int) -> tuple[Size]:
    """A decode step of DeepSeek V3.2's indexer."""
    width = keys // _PAGE_SIZE
    heads = {"q_heads": 64, "kv_heads": 1, "head_size": 128, "page_size": _PAGE_SIZE}
    batch = {"seqs": seqs, "tokens": seqs, "width": width, "pages": seqs * width + 2}
    return (Size(axes=tuple((heads | batch).items())),)


def _picking(rows: int, columns: int) -> tuple[Size]:
    return (Size(axes=(("rows", rows), ("columns", columns), ("k", 2048))),)


PARTS = {"indexer_logits": Part("indexer", _indexer), "top_k": Part("top-k", _top_k)}
WORKLOADS = [
    Workload(op, (op,), None, sizes, cpu_sizes, latent_ops=(op,))
    for op, sizes, cpu_sizes in (
        ("indexer_logits", _scoring(8, 4096), _scoring(2, 1024)),
        ("top_k", _picking(256, 32768), _picking(8, 8192)),
    )
]
