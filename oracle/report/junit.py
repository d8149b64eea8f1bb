"""JUnit XML: a suite for each kernel's run, and a test for each law."""

from __future__ import annotations

from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from oracle.report import grid
from oracle.report.runs import Found, Run
from oracle.report.text import finding_text, printable

_COUNTS = {"failures": "failure", "errors": "error", "skipped": "skipped"}
_NOT_IN_XML = str.maketrans({"\ufffe": r"\ufffe", "\uffff": r"\uffff"})


def junit(found: Found) -> str:
    root = Element("testsuites", name="kernel-oracle")
    root.extend(map(_suite, found.whole_runs()))
    if problems := found.problems:
        suite = SubElement(root, "testsuite", name="oracle")
        for number, problem in enumerate(problems, 1):
            test = SubElement(suite, "testcase", classname="oracle", name=f"problem {number}")
            SubElement(test, "error", message=problem.partition("\n")[0]).text = problem
    for element in (root, *root):
        element.set("tests", str(len(element.findall(".//testcase"))))
        for count, tag in _COUNTS.items():
            element.set(count, str(len(element.findall(f".//testcase/{tag}"))))
    for element in root.iter():
        element.attrib = {key: _legal(value) for key, value in element.attrib.items()}
        element.text = element.text and _legal(element.text)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def _suite(run: Run) -> Element:
    """The mode and the device are in each name: a pass in an interpreter must read as one."""
    kernel, status = run.kernel, grid.status(run)
    how = "; ".join(filter(None, (grid.where(kernel), run.report.scope)))
    suite = Element("testsuite", name=f"{run.label} [{how}]", time=str(kernel.seconds))
    for law in grid.laws([run]) or ["runs"]:
        test = SubElement(suite, "testcase", classname=run.label, name=f"{law} [{how}]")
        state, cases, findings = grid.cell(run, law)
        if findings:
            first = next((each for each in findings if not each.known), findings[0])
            tag, kind = ("failure", first.kind) if state == "fail" else ("skipped", "pytest.xfail")
            message = f"{first.headline} Known: {first.known}" if first.known else first.headline
            texts = (finding_text(kernel, each, Path()) for each in findings)
            SubElement(test, tag, type=kind, message=message).text = "\n\n".join(texts)
        elif status not in ("pass", "known", "fail") or not cases:
            tag = {"load_error": "error", "fail": "failure"}.get(status, "skipped")
            message = f"{status.replace('_', ' ')}: {grid.reason(run) or 'no case was judged'}"
            SubElement(test, tag, message=message)
    return suite


def _legal(text: str) -> str:
    return printable(text).translate(_NOT_IN_XML)
