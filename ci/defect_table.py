"""Write reports/defects/README.md from the scripts and the data files beside it.

    python ci/defect_table.py

ENGINE.toml has a table for each script ENGINE_NAME.py, with the fields of `Defect`. A script's
docstring is its paragraph for a bug report, and the first line of that is its title.
"""

import ast
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

FOLDER = Path(__file__).parents[1] / "reports/defects"
PAGE = FOLDER / "README.md"


@dataclass(frozen=True)
class Defect:
    script: Path
    reachable: bool  # whether an engine's own back end can produce the input
    reach: str  # the model and setting that do, or why none does
    found_by: Literal["search", "reading"]
    ran_on: str
    interpreted: bool = False  # it has not been seen on a GPU, nor natively on a CPU
    upstream: str = ""  # the address of an earlier report
    fixed_in: str = ""

    @property
    def counts(self) -> bool:
        return self.reachable and not self.interpreted

    @property
    def text(self) -> list[str]:
        """The title, and then the paragraphs."""
        docstring = ast.get_docstring(ast.parse(self.script.read_text("utf-8"))) or ""
        return [" ".join(part.split()) for part in docstring.split("\n\n")]


def defects() -> list[Defect]:
    return [
        Defect(FOLDER / f"{file.stem}_{name}.py", **fields)
        for file in sorted(FOLDER.glob("*.toml"))
        if file.name != "ruff.toml"
        for name, fields in tomllib.loads(file.read_text("utf-8")).items()
    ]


def headline(found: list[Defect]) -> str:
    counted = [each for each in found if each.counts]
    searched = sum(each.found_by == "search" for each in counted)
    known = sum(bool(each.upstream) for each in counted)
    return (
        f"**{len(counted)} defects that a served model can meet**, each confirmed on a GPU or"
        f" natively on a CPU. The search found {searched} of them, and reading the source"
        f" {len(counted) - searched}. {known} had been reported upstream."
    )


def row(defect: Defect) -> str:
    name, earlier = defect.script.stem, f"[yes]({defect.upstream})" if defect.upstream else "no"
    fixed = f" Fixed in {defect.fixed_in}." if defect.fixed_in else ""
    links = f"[script]({defect.script.name}), [paragraph](#{name})"
    cells = defect.text[0] + fixed, defect.reach, defect.found_by, earlier, defect.ran_on, links
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def table(title: str, reach: str, found: list[Defect]) -> str:
    head = f"| Defect | {reach} | Found by | Known upstream | Ran on | Report |"
    return "\n".join([f"## {title}: {len(found)}\n", head, "|---" * 6 + "|", *map(row, found)])


def paragraph(defect: Defect) -> str:
    return f"### {defect.script.stem}\n\n{' '.join(defect.text)} {defect.reach}"


INTRODUCTION = """\
A defect is *reachable* if an engine's own back end can produce its input. For a library, that is a
back end which calls it. This was judged from the engines' sources, and no model was served: the
grades are model-labelled. "Known upstream" is what a search of the trackers found.
Nothing was filed.

A script uses none of the oracle's checks. It exits with 1 while the defect is there, 0 once it is
gone, and 2 if it could not run. It takes the installed engine, or the folder of an unzipped wheel:

    python reports/defects/vllm_alibi_sink.py ~/.cache/kernel-oracle/releases/vllm-0.36.0

`python ci/defect_table.py` writes this page from the scripts and the TOML files beside it."""


def page(found: list[Defect]) -> str:
    unconfirmed = [each for each in found if each.reachable and each.interpreted]
    parts = [
        "# Defects in the engines",
        headline(found),
        INTRODUCTION,
        table("Reachable", "Reached by", [each for each in found if each.counts]),
        table("Reachable, but seen only in an interpreter", "Reached by", unconfirmed),
        table("Not reachable", "Why not", [each for each in found if not each.reachable]),
        "## Paragraphs for bug reports",
        *map(paragraph, found),
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(defects()), "utf-8")
