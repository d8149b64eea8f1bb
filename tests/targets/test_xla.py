"""The `xla` target outside its environment. Inside it, `oracle check` is the test."""

import importlib.util
import os
import re
from pathlib import Path

import pytest

from oracle.declare import UsageError


@pytest.mark.skipif(importlib.util.find_spec("torch_xla") is not None, reason="torch_xla is here")
def test_without_torch_xla_the_error_names_a_command_that_exists():
    with pytest.raises(UsageError, match="--target xla --python") as caught:
        importlib.import_module("oracle.targets.xla")
    [script] = re.findall(r"ci/\S+\.sh", str(caught.value))
    assert os.access(Path(__file__).parents[2] / script, os.X_OK)
