"""A GitHub Actions workflow that gathers the evidence for a matrix, and then gates on it."""

from __future__ import annotations

import json
import re
import shlex
from dataclasses import dataclass

import jinja2

from oracle.declare import COLLECTIVES
from oracle.report.gate.installation import VARIABLE, requirement
from oracle.report.gate.matrix import Matrix, Row

REPORTS = "oracle-reports"
_SCENARIOS = {"serving": "serving", **dict.fromkeys(COLLECTIVES, "ranks")}  # the command, by op
_GITHUBS = re.compile(r"(ubuntu|windows|macos)-(latest|slim|\d[\d.]*)(-(arm|intel|x?large))?")


@dataclass
class Job:
    """`environment` has the arguments that are not plain words: a shell never parses those."""

    id: str
    row: Row
    runner: str
    commands: list[str]
    environment: dict[str, str]

    @property
    def guarded(self) -> bool:
        """Whether its runner may be a machine that GitHub does not throw away after the job."""
        labels = self.row.runner
        hosted = len(labels) == 1 and _GITHUBS.fullmatch(labels[0])
        return not hosted if labels else self.row.accelerated


def workflow(matrix: Matrix, path: str) -> str:
    """`path` is that of the matrix in the repository."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        undefined=jinja2.StrictUndefined,
        variable_start_string="<<",
        variable_end_string=">>",
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"quoted": _quoted, "literal": lambda text: _quoted(_inert(text))}
    jobs: dict[str, Job] = {}
    for row in matrix.row:
        name = re.sub(r"[^a-z0-9]+", "-", f"row {row.name.lower()}")[:60].strip("-")
        while name in jobs:
            name += f"-{len(jobs) + 1}"
        jobs[name] = _job(name, row)
    environment: dict[str, str] = {}
    return templates.get_template("workflow.yml.jinja").render(
        settings=matrix.workflow,
        oracle=requirement(matrix.workflow, path),
        variable=VARIABLE,
        jobs=list(jobs.values()),
        reports=REPORTS,
        matrix=_word(path, environment),
        environment=environment,
    )


def _job(name: str, row: Row) -> Job:
    targets = [f"{row.target}:{kernel}" for kernel in row.kernels] or [row.target]
    options = {"--effort": row.effort, "--known": row.known, "--python": row.python}
    words = [word for target in targets for word in ("--target", target)]
    words += [word for flag, value in options.items() if value for word in (flag, value)]
    words += ["--require-hardware"] * row.accelerated
    shard = f' --shard "$SHARD/{row.shards}"' if row.shards > 1 else ""
    environment: dict[str, str] = {}
    commands = []
    for number, op in enumerate(row.ops or [""], 1):
        command = ["oracle", _SCENARIOS.get(op, "check"), *words]
        command += ["--compile-only"] * (row.mode == "compiled only" and op not in _SCENARIOS)
        command += ["--op", op] if op and op not in _SCENARIOS else []
        command += ["--out", f"{REPORTS}/{number}" if len(row.ops) > 1 else REPORTS]
        commands.append(" ".join(_word(each, environment) for each in command) + shard)
    return Job(name, row, _runner(row), commands, environment)


def _runner(row: Row) -> str:
    """Labels go through `fromJSON`, since actionlint rejects those that it does not know."""
    chip = "tpu" if "tpu" in (row.device or "").lower() else "gpu"
    if not row.runner and not row.accelerated:
        return "ubuntu-latest"
    labels = json.dumps(row.runner or ["self-hosted", chip]).replace("'", "''")
    labels = labels.replace("{", r"\u007b").replace("}", r"\u007d")
    expression = f"${{{{ fromJSON('{labels}') }}}}"
    return expression if re.fullmatch(r"""[\w"', .\[\]-]+""", labels) else _quoted(expression)


def _word(text: str, environment: dict[str, str]) -> str:
    if shlex.quote(text) == text:
        return text
    name = next((key for key, value in environment.items() if value == text), None)
    name = name or f"ARGUMENT_{len(environment) + 1}"
    environment[name] = text
    return f'"${name}"'


def _inert(text: str) -> str:
    """GitHub evaluates `${{` wherever it stands, so it is written as a string's value."""
    return text.replace("${{", "${{ '$' }}{{")


def _quoted(text: str) -> str:
    """JSON's strings are YAML's too."""
    return json.dumps(text, ensure_ascii=False)
