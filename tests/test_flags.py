"""A command's own flag is its own, also where a check has one of the same name."""

from typer.testing import CliRunner

from oracle.cli import app, bench


def test_bench_gets_its_model_and_its_op(monkeypatch, tmp_path):
    def stop(targets, peers, request, *rest):
        raise LookupError(request)

    monkeypatch.setattr(bench.run, "bench", stop)
    flags = ["--model", "gemma", "--op", "rope", "--out", str(tmp_path)]
    (request,) = CliRunner().invoke(app, ["bench", *flags]).exception.args
    assert (list(request.models), request.op) == (["gemma"], "rope")
