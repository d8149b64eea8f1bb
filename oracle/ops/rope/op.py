"""The `rope` op, on one axis or on three."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from random import Random
from typing import TypeVar

from oracle.core.caller import Caller
from oracle.core.case import require
from oracle.core.expectations import Expectations
from oracle.core.explain import Diagnosis, Step, investigate, stray_write, unwritten
from oracle.core.memory import Memory
from oracle.core.op import Condition, Config, Explanation, Law, Outputs, Result
from oracle.core.paged.op import heads_in_words
from oracle.core.sizes import (
    HEAD_SIZES,
    HEADS,
    Size,
    chance,
    counted,
    draw_count,
    fewer,
    goals_past,
)
from oracle.core.views import ROW_VIEWS, TOKEN_VIEWS, Activation
from oracle.core.violation import Violation
from oracle.ops.rope.arguments import Arguments, pack, read_results, read_rotation, results
from oracle.ops.rope.bound import expect_rope
from oracle.ops.rope.case import RopeCase, Rotation, draw_table
from oracle.ops.rope.explain import overread, wrong_rotation
from oracle.ops.rope.images import draw_sections, in_proportion
from oracle.ops.rope.rotary import ARGUMENTS, RotaryOp, rotary_in_words
from oracle.reference.rotary import SECTION_STYLES
from oracle.spec.definition import op
from oracle.spec.magnitudes import draw_sizes, narrower, sizes_in_words
from oracle.spec.probes import PROBES

C = TypeVar("C", bound=RopeCase)

_THREE_AXES = ("sections", "section_style", "axis_map")
_BULK = 5 * 2**23  # the work of a case with many wide rows: some millions of elements


@op
class Rope(RotaryOp[C, Rotation]):
    name = "rope"
    case_type: type[C] = RopeCase  # type: ignore[assignment]
    features: tuple[str, ...] = ("interleaved", *_THREE_AXES)
    arguments: tuple[str, ...] = (*ARGUMENTS, *_THREE_AXES)
    weights: tuple[str, ...] = ()  # the arguments of a norm that comes first
    many_rows = ("tokens",)
    repeatable = True

    # What the kernel takes.

    @property
    def three_axes(self) -> bool:
        return self.kernel.names("sections", "axis_map")

    @property
    def any_map(self) -> bool:
        """Whether the kernel knows of the axes only their map."""
        return self.kernel.names("axis_map") and not self.kernel.names("sections")

    def validate(self) -> None:
        super().validate()
        alone = self.kernel.names("section_style") and not self.kernel.names("sections")
        require(not alone, "section_style says how to read `sections`; name that as well")

    def named_features(self) -> list[str]:
        """A map can say whatever sections can."""
        named = {*self.kernel.wants, *(_THREE_AXES if self.any_map else ())}
        return [name for name in self.features if name in named]

    def facts(self) -> tuple[str, ...]:
        return ("q_heads", "kv_heads", "head_size", "tokens", *super().facts())

    def fact(self, case: C, name: str) -> object:
        if name == "sections":
            return _on_three_axes(case).sections
        return case.shuffled if name == "axis_map" else super().fact(case, name)

    def mismatch(self, case: C) -> str | None:
        if case.shuffled and not self.any_map:
            return "the case's axes can be given only as `axis_map`, without `sections`"
        return super().mismatch(case) if case.sections_fit else "its sections do not sum"

    # Drawing.

    def axes(self) -> Mapping[str, Sequence[object]]:
        styled = "section_style" in self.named_features()
        return {
            "dtype": self.options.dtypes,
            "head_size": self.options.head_sizes or HEAD_SIZES,
            "heads": self.options.heads or HEADS,
            **self.rotary_axes(),
            **({"section_style": SECTION_STYLES} if styled else {}),
        }

    def cost(self, config: Config) -> float:
        return 1.5 * sum(config["heads"]) * config["head_size"]

    def generate(self, rng: Random, config: Config, size: Size) -> C:
        if size.extreme == "elements" and self.device == "cpu" and not size.interpreted:
            config, size = self._heavy(rng, config), size._replace(work=_BULK)
        rows = {"positions": ROW_VIEWS} if self.three_axes else {}
        views: dict[str, Sequence[str]] = {"q": TOKEN_VIEWS, "k": TOKEN_VIEWS, **rows}
        case = self.case_type(
            **config,
            seed=rng.randrange(2**31),
            views=self.draw_views(rng, views),
            tokens=draw_count(rng, size, 6 * self.cost(config)),
            probe=rng.choice(["normal", *PROBES]),
        )
        case = self.draw_rotary(rng, self.draw_magnitudes(rng, case), size)
        if not self.three_axes or chance(rng, 0.15):
            return case
        # An accelerator compiles a kernel for its sections, so there a configuration has one set.
        dice = rng if self.device == "cpu" else Random(repr(config))
        sections = draw_sections(dice, case.rotary_size // 2)
        return case.but(sections=sections, shuffled=self.any_map and chance(rng, 0.5))

    def draw_magnitudes(self, rng: Random, case: C) -> C:
        return case.but(exponents=draw_sizes(rng, self.drawn_precision(case.dtype), 1.0))

    def _heavy(self, rng: Random, config: Config) -> Config:
        """Large cases are given light configurations, but a model's rows are many and wide."""
        axes = self.axes()
        others = [{axis: rng.choice(values) for axis, values in axes.items()} for _ in range(5)]
        return max([config, *filter(self.allows, others)], key=self.cost)

    def activations(self, case: C) -> Mapping[str, Activation]:
        return heads_of(case)

    def row_axes(self, case: C) -> Mapping[str, int]:
        return {"q": 0, "k": 0, "positions": int(self.three_axes)}

    @property
    def goals(self) -> Sequence[str]:
        return [*goals_past("tokens"), *super().goals]

    def reached(self, case: C) -> set[str]:
        features = ["axis_map"] if case.sections else []
        return {*goals_past("tokens", case.tokens), *super().reached(case), *features}

    # Shrinking.

    def conditions(self, case: C) -> Iterator[Condition[C]]:
        if not case.tokens:
            yield Condition("no_tokens", "no tokens", case.but(tokens=1), "no_empty_sequences")
        yield from super().conditions(case)
        if case.sections:
            text = case.but(sections=None, shuffled=False)
            yield Condition("sections", "positions that differ between the axes", text)
        if case.shuffled:
            yield Condition("axis_map", "axes in no usual pattern", case.but(shuffled=False))
        if case.section_style != "blocks":
            phrase = f'sections in the style "{case.section_style}"'
            yield Condition("section_style", phrase, case.but(section_style="blocks"))

    def plainer(self, case: C) -> Iterator[C]:
        if case.probe != "normal":
            yield case.but(probe="normal")
        yield from (case.but(exponents=each) for each in narrower(case.exponents))

    def smaller(self, case: C) -> Iterator[tuple[str, C]]:
        yield from (("tokens", case.but(tokens=tokens)) for tokens in fewer(case.tokens))
        # Positions that wrap are not consecutive. Fewer tokens must lie apart to stay so.
        for tokens in fewer(case.tokens) if case.max_position < case.tokens else ():
            yield "tokens apart", case.but(tokens=tokens, max_position=tokens + 1, order="random")
        yield from self.smaller_rotary(case)
        if case.sections:
            yield "sections", _on_three_axes(case.but(sections=None))

    def nearby(self, case: C) -> Iterator[tuple[str, C]]:
        counts = (case.tokens - 1, case.tokens + 1)
        yield from ((counted(n, "token"), case.but(tokens=n)) for n in counts if n > 0)
        yield from super().nearby(case)

    def describe(self, case: C) -> str:
        heads = f"{heads_in_words(*case.heads)} of {case.head_size}"
        parts = [counted(case.tokens, "token"), heads, rotary_in_words(case)]
        if case.sections:
            style = "shuffled" if case.shuffled else case.section_style
            parts.append(f"sections {case.sections} ({style})")
        sizes = sizes_in_words(case.exponents)
        return ", ".join([*parts, case.dtype, *sizes, self.values_in_words(case)])

    # Running and judging.

    def build(self, case: C) -> Rotation:
        q, k = case.values("q", case.q_heads), case.values("k", case.kv_heads)
        positions = case.positions()
        return Rotation(case, q, k, positions, draw_table(case, positions), case.axis_map())

    def pack(self, inputs: Rotation, memory: Memory) -> Mapping[str, object]:
        if self.three_axes and inputs.axis_map is None:  # text has three equal positions
            case, positions = _on_three_axes(inputs.case), inputs.positions.expand(3, -1)
            inputs = replace(inputs, case=case, positions=positions, axis_map=case.axis_map())
        sections = {"sections": inputs.case.sections, "section_style": inputs.case.section_style}
        return pack(inputs, memory) | sections

    def results(self, inputs: Rotation) -> Sequence[Result]:
        return results(inputs)

    def expectations(self, inputs: Rotation) -> Expectations:
        return expect_rope(inputs, self.precision(inputs.case.dtype))

    def laws(self) -> Sequence[Law]:
        return [self.measuring("batch_invariant", "alone against batched", self._alone)]

    def _alone(self, caller: Caller, case: C) -> None:
        """The last token alone gives the rows that it gives in the batch."""
        inputs, one = self.build(case), case.but(tokens=1)
        together = caller.call(inputs)
        if case.tokens > 1 and not self.refusal(one):
            q, k, positions = inputs.q[-1:], inputs.k[-1:], inputs.positions[..., -1:]
            alone = caller.call(replace(inputs, case=one, q=q, k=k, positions=positions))
            caller.agree("batch_invariant", alone, {name: x[-1:] for name, x in together.items()})

    def explain(self, violation: Violation, caller: Caller | None) -> Explanation | None:
        return investigate(self, violation, caller, *self.studies())

    def studies(self) -> Sequence[Step]:
        return [stray_write, overread, _rotation, unwritten]

    def rotation_of(self, arguments: Arguments) -> Rotation:
        return read_rotation(self, arguments)

    def from_arguments(self, arguments: Arguments, returned: object) -> tuple[Rotation, Outputs]:
        rotation = self.rotation_of(arguments)
        return rotation, read_results(rotation, arguments, returned)


def heads_of(case: RopeCase) -> dict[str, Activation]:
    heads = {"q": case.q_heads, "k": case.kv_heads}
    return {name: Activation((case.tokens, n, case.head_size)) for name, n in heads.items()}


def _on_three_axes(case: C) -> C:
    """A kernel of three axes is given thirds for a case that has only text."""
    return case.but(sections=case.sections or in_proportion((1, 1, 1), case.rotary_size // 2))


def _rotation(diagnosis: Diagnosis) -> Explanation | None:
    return wrong_rotation(diagnosis, diagnosis.case.but(tokens=7))
