"""What can be taken out of an attention case, and how it can be made smaller."""

from __future__ import annotations

from collections.abc import Iterator

from oracle.core.op import Condition
from oracle.core.paged.case import smaller_batches
from oracle.core.sizes import counted
from oracle.ops.attention.case import A

_OPTIONAL = {
    "softcap": "a soft cap",
    "alibi_slopes": "ALiBi",
    "sinks": "sinks",
    "q_scale": "quantised queries",
    "output_scale": "a quantised output",
    "scale": "a scale other than head^-1/2",
}


def hazards(case: A) -> Iterator[Condition[A]]:
    stale = case.outside_window in ("nan", "inf") and case.formats[0].holds_nan
    if stale and any(case.forgotten):
        what = "NaN" if case.outside_window == "nan" else "infinity"
        phrase, finite = f"{what} in the slots left of the window", case.but(outside_window="large")
        yield Condition("stale_window", phrase, finite, "finite_outside_window")
    if case.outside_mask in ("nan", "inf") and case.formats[0].holds_nan and case.hides_any_slot:
        what = "NaN" if case.outside_mask == "nan" else "infinity"
        phrase, finite = f"{what} in the slots that no query sees", case.but(outside_mask="large")
        yield Condition("stale_hidden", phrase, finite, "finite_outside_window")
    if not all(map(all, case.lengths)):  # filled rather than dropped, so the batch keeps its size
        full = case.with_lengths(pair if all(pair) else (1, 1) for pair in case.lengths)
        yield Condition("empty_sequence", "an empty sequence", full, "no_empty_sequences")


def features(case: A) -> Iterator[Condition[A]]:
    for mask in case.masks:
        yield from mask.conditions(case)
    for name, phrase in _OPTIONAL.items():
        if getattr(case, name) is not None:
            yield Condition(name, phrase, case.but(**{name: None}))
    if case.padding_seqs or case.padding_rows:
        unpadded = case.but(padding_seqs=0, padding_rows=0, padding_tail="repeated")
        yield Condition("num_seqs", "padding past num_seqs", unpadded)


def plainer(case: A) -> Iterator[A]:
    """The probes whose output can be read as weights, and then ordinary magnitudes."""
    readable = [
        ("census", 1.0),
        ("ladder", 4.0),
        ("ladder", 8.0),
        ("weights", 1.0),
        ("needle", 12.0),
    ]
    for probe, peak in readable:
        if (probe, peak) == (case.probe, case.peak):
            break
        yield case.but(probe=probe, peak=peak)
    plain = 16.0 if case.cache_dtype == "int8" else 1.0
    for name in ("k_gain", "v_gain"):
        if getattr(case, name) != plain:
            yield case.but(**{name: plain})
    for peak in (1.0, 4.0, 16.0, 128.0, 1024.0):
        if peak < case.peak and (case.probe, case.peak) not in readable:
            yield case.but(peak=peak)
    if case.outside_window == "inf":
        yield case.but(outside_window="nan")
    if case.outside_window == "large" or (case.outside_window and not any(case.forgotten)):
        yield case.but(outside_window=None)
    if case.outside_mask == "inf":
        yield case.but(outside_mask="nan")
    if case.outside_mask == "large" or (case.outside_mask and not case.hides_any_slot):
        yield case.but(outside_mask=None)


def smaller(case: A) -> Iterator[tuple[str, A]]:
    for name, lengths in smaller_batches(case.lengths, case.steps):
        if any(map(all, lengths)):
            yield name, case.with_lengths(lengths)
    for mask in case.masks:
        yield from mask.smaller(case)
    if case.padding_seqs > 1:
        yield "padding", case.but(padding_seqs=1, padding_rows=min(case.padding_rows, 1))


def nearby(case: A) -> Iterator[tuple[str, A]]:
    if case.num_seqs == 1:
        ((new, total),) = case.lengths
        for keys in (total - 1, total + 1):
            if keys >= new:
                yield counted(keys, "key"), case.with_lengths([(new, keys)])
        if new > 1:
            yield counted(new - 1, "query", "queries"), case.with_lengths([(new - 1, total)])
    for mask in case.masks:
        yield from mask.nearby(case)
