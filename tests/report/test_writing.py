import os
import resource
from pathlib import Path

import pytest

from oracle.declare import UsageError
from oracle.report.writing import Output, create, reserved

MARK = r"\A# ours"


@pytest.mark.parametrize("before", [None, "", "# ours, and older"])
def test_a_new_an_empty_or_our_own_file_is_written(tmp_path, before):
    path = tmp_path / "out.txt"
    if before is not None:
        path.write_text(before)
    Output(path, MARK).write("# ours")
    assert path.read_text() == "# ours" and list(tmp_path.iterdir()) == [path]


def test_a_foreign_file_is_refused_before_the_work_and_after_it(tmp_path):
    path = tmp_path / "out.txt"
    early = Output(path, MARK)
    path.write_text("mine")
    for act in (lambda: Output(path, MARK), lambda: early.write("# ours")):
        with pytest.raises(UsageError, match=r"out\.txt was not written by"):
            act()
    assert not create(path, "# ours") and path.read_text() == "mine"


def test_an_input_is_refused_under_any_name(tmp_path):
    (source := tmp_path / "in.txt").write_text("# ours")
    (link := tmp_path / "link").symlink_to(source)
    with pytest.raises(UsageError, match="link is an input"):
        Output(link, MARK, [source])


def test_a_link_and_a_mode_are_kept(tmp_path):
    (real := tmp_path / "real").write_text("# ours")
    real.chmod(0o640)
    (link := tmp_path / "link").symlink_to(real)
    Output(link, MARK).write("# ours, new")
    assert link.is_symlink() and real.read_text() == "# ours, new"
    assert real.stat().st_mode & 0o777 == 0o640


def test_a_device_is_written_in_place(capfd):
    Output(Path(os.devnull), MARK).write("nothing")
    Output(Path("/dev/stdout"), MARK).write("shown")
    assert Path(os.devnull).is_char_device() and capfd.readouterr().out == "shown"


@pytest.mark.parametrize("name", ["folder", "file/below"])
def test_an_impossible_place_is_refused_early(tmp_path, name):
    (tmp_path / "folder").mkdir()
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match=f"cannot write .*{name}"):
        Output(tmp_path / name, MARK)


def test_a_failed_write_leaves_the_old_file_and_no_draft(tmp_path):
    (path := tmp_path / "out.txt").write_text("# ours")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(UsageError, match="File too large"):
            Output(path, MARK).write(bytes(2**21))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_text() == "# ours" and list(tmp_path.iterdir()) == [path]


def test_a_folder_has_one_run_at_a_time(tmp_path):
    with reserved(tmp_path), pytest.raises(UsageError, match="another run"), reserved(tmp_path):
        pass
    with reserved(tmp_path):
        assert not list(tmp_path.iterdir())
