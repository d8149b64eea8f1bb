import os
import shutil

import pytest


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The working folder is a user's repository, with one file of kernels."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text("# kernels\n")
    return tmp_path


@pytest.fixture(scope="session")
def program():
    """Finds a program on the PATH. CI sets ORACLE_NEEDS_TOOLS, so that it skips nothing."""

    def find(name):
        missing = pytest.fail if os.environ.get("ORACLE_NEEDS_TOOLS") else pytest.skip
        return shutil.which(name) or missing(f"{name} is not on the PATH")

    return find
