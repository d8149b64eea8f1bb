"""`oracle replay` on captures: any target, a shrunk failure, and files that are damaged."""

import json
import math
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

import oracle
from oracle.traffic import worker
from oracle.traffic.files import read_captures
from tests.traffic import kernels
from tests.traffic.helping import attention_call, bench_of, normal, reopened

FORMAT_1 = Path(__file__).with_name("format_1")  # never write these files again


def test_a_failure_shrinks_to_a_case_that_outlives_its_capture(tmp_path):
    call = attention_call()
    with oracle.capture(tmp_path / "calls"):
        kernels.loses_a_key(**call)
        rows, slots = call["q"][:3, :2], torch.tensor([5, -1, 99])
        for value in (rows, rows * math.nan):
            kernels.write(rows, value, call["k_cache"].clone(), call["v_cache"].clone(), slots)
    report = oracle.replay(tmp_path / "calls", out=tmp_path / "out")
    assert [(x.name, x.verdict) for x in report.kernels] == [
        ("loses_a_key", "fail"),
        ("write", "incomplete"),
    ]
    assert "call-000003.json: refused: the recorded value holds NaN" in report.kernels[1].reason
    (finding,) = report.kernels[0].findings
    assert report.scope and finding.explained and finding.script
    assert finding.smallest.startswith("1 sequence, 1 query, 2 keys, page 1, 1 head of 32")

    shutil.rmtree(tmp_path / "calls")
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    (file,) = moved.glob("cases/*.safetensors")
    kept = safetensors.torch.load_file(file)
    for name, recorded in (("q", "q"), ("k", "k_cache"), ("v", "v_cache")):
        assert all((call[recorded] == row).all(-1).any() for row in kept[name].flatten(0, 1))
    again = oracle.replay(moved / finding.case_file, [kernels.loses_a_key, kernels.elsewhere])
    assert [each.verdict for each in again.kernels] == ["fail", "pass"]
    assert again.kernels[0].findings[0].cause == finding.cause


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"window": 4096}, None),
        ({"window": 8}, "the case uses window, which the kernel does not name"),
        ({"q": normal(9, 4, 32) / 0}, "the recorded q holds NaN or infinity"),
    ],
)
def test_a_call_is_refused_only_for_what_bears_on_its_answer(change, words, tmp_path):
    with oracle.capture(tmp_path) as capture:
        kernels.attend(**attention_call(**change))
    op, case = reopened(capture.paths[0], kernels.elsewhere)
    assert words in op.refusal(case) if words else op.refusal(case) is None


def test_captures_of_format_1_keep_opening():
    calls = read_captures(FORMAT_1)
    worker.verify(None, [each.source for each in calls])
    for call, kernel in zip(calls, (kernels.attend, kernels.write, kernels.norm), strict=True):
        op, case = reopened(Path(call.source), kernel)
        bench = bench_of(op)
        bench.call(op.build(case))
        assert bench.score.informative


def edit(**changes):
    def apply(case, tensors):
        fields = json.loads(case.read_text()) | changes
        case.write_text(json.dumps({key: x for key, x in fields.items() if x != "gone"}))

    return apply


def link_out(case, tensors):
    tensors.unlink()
    tensors.symlink_to(FORMAT_1 / tensors.name)


def rewrite(which, change):
    return lambda *files: files[which].write_bytes(change(files[which].read_bytes()))


def opened(folder, damage):
    shutil.copytree(FORMAT_1, folder, dirs_exist_ok=True)
    damage(folder / "call-000001.json", folder / "call-000001.safetensors")
    worker.verify(None, [each.source for each in read_captures(folder)])


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (rewrite(0, lambda text: text[:200]), "not valid JSON"),
        (rewrite(1, lambda data: data[:-2]), "safetensors is damaged: it is cut short or altered"),
        (rewrite(1, lambda data: data[:-1] + b"\x07"), "cut short or altered"),
        (lambda case, tensors: tensors.unlink(), "which is missing"),
        (edit(window=3), "it has been altered"),
        (edit(windw=3), "unknown field 'windw'. Did you mean 'window'"),
        (edit(format=2), "has format 2"),
        (edit(op="copy_pages"), "cannot be captured"),
        (edit(head_size=2**40), "outside the limits"),
        (edit(tensors="gone"), '"tensors" should name'),
        (edit(tensors="../call-000001.safetensors"), "outside its own folder"),
        (edit(tensors=str(FORMAT_1 / "call-000001.safetensors")), "outside its own folder"),
        (link_out, "outside its own folder"),
    ],
)
def test_damage_is_named_with_its_file(damage, words, tmp_path):
    with pytest.raises(oracle.UsageError, match=r"call-000001\.json") as raised:
        opened(tmp_path, damage)
    assert words in str(raised.value)


@pytest.mark.parametrize(
    "change",
    [
        rewrite(0, lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n")),
        rewrite(0, lambda text: text.replace(b"1.0,", b"1,").decode().encode("utf-16")),
        edit(seq_lens=[500, 3], head_size=48, checksum="gone", target="other.py"),
    ],
)
def test_a_capture_may_be_saved_anew_or_edited_on_purpose(change, tmp_path):
    opened(tmp_path, change)
    op, case = reopened(tmp_path / "call-000001.json", kernels.attend)
    assert bench_of(op).call(op.build(case))["out"].isfinite().all()


def test_a_folder_without_captures_is_an_error(tmp_path):
    with pytest.raises(oracle.UsageError, match="holds no capture"):
        oracle.check(kernels.attend, inputs=tmp_path)
