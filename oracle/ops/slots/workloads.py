"""The slot tables that are timed: every entry of the block table is in use. No torch."""

from oracle.core.workloads import Part, Size, Workload

_PAGE_SIZE, _WIDTH = 16, 64


def _full(slots: str, seqs: int) -> tuple[Size]:
    axes = {"seqs": seqs, "width": _WIDTH, "page_size": _PAGE_SIZE}
    return (Size(axes=(*axes.items(), (slots, seqs * _WIDTH * _PAGE_SIZE))),)


PARTS: dict[str, Part] = {}
WORKLOADS = [
    Workload(op, (op,), None, _full(slots, 256), _full(slots, 8), latent_ops=(op,))
    for op, slots in (("slot_mapping", "rows"), ("key_slots", "keys"))
]
