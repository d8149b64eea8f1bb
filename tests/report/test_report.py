"""`oracle report`: runs are merged, nothing unchecked reads as a pass, and words stay words."""

import json
import shlex
from dataclasses import asdict
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from oracle.core.figures import Errors, Keys, Lanes, Page, Picture, Stray
from oracle.core.results import MATCHES, ONE_LAW, SECOND_CALL
from oracle.report.timings import Benchmark, Ceilings, Mean, Shape, Timing
from tests.report.browser import ROOT, launched
from tests.report.sample import H100, HOSTILE, both, command, failing, finding, kernel, save

SHOWN = HOSTILE.replace("\x00\x1b", r"\x00\x1b")
LONG = "k" * 300
FOLDER = "out/it's $(here)"
PICTURE = Picture(
    Keys(HOSTILE, 70, 32, 1, [Page(7, 0, "." * 27 + "+==2-"), Page(9, None, "+" * 32)], 2),
    Errors(HOSTILE, ["token", HOSTILE], [2, 32], [1, 1], False, ["0.1 " * 32, "inf 3 " * 16]),
    Lanes(HOSTILE, 0, "1 nan 2.5 -inf", "1 1 2 -inf", "0.1 0.1 0.1 inf"),
    Stray(HOSTILE, 100, -3),
)


def report(*flags):
    return command("report", "out", "--out", "page", "--conformance", "page/table.md", *flags)


def outcomes():
    """Of each JUnit test, by kernel and law."""
    return {
        (test.get("classname"), test.get("name").partition(" [")[0]): "".join(x.tag for x in test)
        for test in ElementTree.parse("page/junit.xml").iter("testcase")
    }


def save_hostile():
    """Markup, control characters and overlong words, wherever a report has text."""
    texts = ("cause", "kind", "law", "headline", "smallest", "remedy", "traceback", "known")
    found = finding(**dict.fromkeys(texts, HOSTILE), details=[HOSTILE, LONG, "\ud800\uffff"])
    found.picture, found.case_file, found.script_file = asdict(PICTURE), "a b.json", HOSTILE
    lists = ("reached", "not_reached", "waived", "untested", "compiled_for", "no_longer_failing")
    fields = {
        **dict.fromkeys(("op", "device", "version", "reason"), HOSTILE),
        **{name: [HOSTILE, f"{HOSTILE}={LONG}"] for name in lists},
        **{name: {HOSTILE: True} for name in ("traits", "tolerates")},
        **{name: {HOSTILE: 1} for name in ("laws", "refused")},
    }
    kernels = [kernel(HOSTILE, "<b>", findings=[found], **fields), kernel(LONG), failing()]
    save(FOLDER, kernels, errors=[HOSTILE], environment={HOSTILE: HOSTILE})
    timed = Timing(HOSTILE, LONG, status="timed", microseconds=12.5, ceiling_share=0.4)
    wrong = Timing("peer", "decode", status="wrong", reason=HOSTILE)
    benchmark = Benchmark(
        ceilings=[Ceilings(HOSTILE, 3000.0, {HOSTILE: 700.0})],
        shapes=[Shape(HOSTILE, LONG, HOSTILE, HOSTILE, timings=[timed, wrong])],
        means=[Mean(HOSTILE, HOSTILE, HOSTILE, HOSTILE, 1.5, 2)],
    )
    Path("out/bench.json").write_text(json.dumps(benchmark.to_json()))


@pytest.fixture(scope="module")
def browser(program):
    with launched(program("chromium")) as running:
        yield running


@pytest.fixture
def page(browser, project):
    """The hostile report and the H100's, opened. It may ask for nothing else."""
    save_hostile()
    assert report(ROOT / "tests/released") == 0
    tab, events, address = browser.new_page(), [], (project / "page/report.html").as_uri()
    tab.on("request", lambda request: events.append(request.url))
    tab.on("console", lambda message: events.append(message.text))
    tab.goto(address)
    yield tab
    tab.close()
    assert events == [address]


def test_the_page_fits_any_screen_in_either_scheme(page):
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    papers = set()
    for width, scheme in [(1440, "light"), (768, "dark"), (320, "light")]:
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        papers.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(papers) == 2


def test_the_page_shows_a_finding_with_its_words_as_text(page):
    assert not page.locator("img, script, [onerror]").count()
    page.locator("#laws td a", has_text="known").first.click()
    card = page.locator("article:target")
    assert card.locator("h3").text_content() == card.locator("pre").text_content() == SHOWN
    replay = card.locator(".replay").text_content()
    assert shlex.split(replay) == ["oracle", "replay", f"{FOLDER}/a b.json"]
    drawn = {
        ".page .missed": 1,
        ".page .twice": 1,
        ".page .extra": 33,
        ".heat > svg .level0": 32,
        ".heat > svg .level4": 16,
        "circle.right": 2,
        "circle.extra": 1,
        "circle.missed": 1,
        ".stray .extra": 1,
    }
    assert {marks: card.locator(marks).count() for marks in drawn} == drawn
    track, bar = page.locator(".bars svg", has_text=LONG).locator("rect").all()
    assert bar.bounding_box()["width"] / track.bounding_box()["width"] == pytest.approx(0.4, 0.01)


def test_xml_and_markdown_keep_words_as_text(project):
    save_hostile()
    Path("matrix.toml").write_text(
        f"[[row]]\nname = {json.dumps(HOSTILE[:-3])}\ntarget = 'mine.py'\nmode = 'hardware'"
    )
    assert report() == 0
    assert command("gate", "--matrix", "matrix.toml", "out", "--summary", "page/gate.md") == 1
    assert f"<b>:{SHOWN}" in {name for name, _ in outcomes()}
    for name in ("table", "gate"):
        tokens = MarkdownIt().enable("table").parse(Path(f"page/{name}.md").read_text())
        cells = [[(x.type, x.content) for x in token.children or ()] for token in tokens]
        assert [("text", SHOWN if name == "table" else HOSTILE[:-3])] in cells
        assert {x for cell in cells for kind, x in cell if kind == "html_inline"} <= {"<br>"}


def test_junit_passes_only_what_passed(project):
    kernels = [
        kernel("right"),
        failing(name="wrong"),
        kernel("known", findings=[finding(known="Mended upstream.")]),
        kernel("cut", verdict="incomplete", reason="no case had sinks"),
        kernel("absent", verdict="not_run", mode=None, cases=0, laws={}),
        kernel("broken", verdict="load_error", mode=None, cases=0, laws={}),
    ]
    save("out/a", kernels)
    save("out/b", [kernel("stopped")], interrupted=True)
    assert report() == 0
    first = {name: tag for (name, law), tag in outcomes().items() if law != SECOND_CALL}
    assert first == {
        "mine.py:right": "",
        "mine.py:wrong": "failure",
        **{f"mine.py:{name}": "skipped" for name in ("known", "cut", "absent", "stopped")},
        **dict.fromkeys(("mine.py:broken", "oracle"), "error"),
    }
    totals = ElementTree.parse("page/junit.xml").getroot().attrib
    assert totals.items() >= {"tests": "13", "failures": "1", "errors": "2", "skipped": "6"}.items()


def test_shards_are_joined_and_a_missing_one_is_no_pass(project):
    save("out/1", both(), shard="1/2")
    save("out/1/copy", both(), shard="1/2")
    save("out/1/law", both(), scope=ONE_LAW)
    assert report() == 0
    assert set(outcomes().values()) == {"skipped"}
    assert "missing shard 2/2" in Path("page/report.html").read_text()
    save("out/2", [failing(), kernel("norm")], shard="2/2")
    assert report() == 0
    assert outcomes()["mine.py:attend", MATCHES] == "failure"
    page = Path("page/report.html").read_text()
    assert "oracle replay out/2/cases/attend.json" in page and page.count("✓ 180") == 1


def test_the_conformance_table_has_laws_traits_and_hazards(project):
    engine = {"target": "vllm@0.35.0", "version": "0.35.0"}
    measured = {"traits": {"deterministic": False}, "tolerates": {"dense_inputs": False}}
    save("out/check", [failing(**engine), kernel("norm", **engine, **measured)])
    save("out/replay", [kernel("replayed", **engine)], scope="a replay")
    assert report() == 0
    table = Path("page/table.md").read_text()
    assert "replayed" not in table
    assert {
        f"| vllm | 0.35.0 | hardware | {H100} | 2 | 1 | 1 | 0 |",
        "| attend | paged_attention | standard | **✗** | 10 |",
        "| norm | qk_norm | standard | ✓ 90 | ✓ 10 |",
        "| Kernel | deterministic | assumes dense_inputs |",
        "| norm | no | needed |",
        "- **attend**: The last key is not attended. (missed-key)",
    } <= set(table.splitlines())


def test_a_report_of_the_first_release_is_shown(project):
    fields = json.loads(save("out", [failing()]).read_text())
    (old,) = fields["kernels"]
    for record, later in [
        (fields, "checks shard scope"),
        (old, "tolerates compiled_for no_longer_failing sources python siblings"),
        (old["findings"][0], "known picture index"),
    ]:
        for key in later.split():
            del record[key]
    Path("out/report.json").write_text(json.dumps(fields))
    assert report() == 0
    assert "<h3>The last key is not attended.</h3>" in Path("page/report.html").read_text()


@pytest.mark.parametrize(
    "picture",
    [
        {"keys": 3},
        asdict(Picture(keys=Keys("", 1, 1, 1, [Page(0, 0, "?")], 0))),
        asdict(Picture(errors=Errors("", [], [], [], False, ["1"]))),
        asdict(Picture(lanes=Lanes("", 0, "", "1 x", ""))),
    ],
)
def test_a_damaged_picture_costs_nothing_else(project, picture):
    save("out", [kernel(findings=[finding(picture=picture)])])
    assert report() == 0
    assert "cannot be drawn" in Path("page/report.html").read_text()


def test_what_cannot_be_read_or_written_is_named(project, capsys):
    Path("out").mkdir()
    assert report() == 2 and "there is no report.json under out" in capsys.readouterr().err
    save("out/good", both())
    assert report("--html", "mine.py/page.html") == 2
    assert "cannot write mine.py/page.html" in capsys.readouterr().err
    save("out/cut", both()).write_text('{"format": 1, "kern')
    assert report() == 2
    for text in (capsys.readouterr().err, Path("page/report.html").read_text()):
        assert "out/cut/report.json is damaged" in text
    assert sorted(outcomes().values()) == ["", "", "", "", "error"]
