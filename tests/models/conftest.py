import json

import pytest


@pytest.fixture
def transformers(monkeypatch):
    """Offline, and in this process, which saves each test the seconds of importing it."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    library = pytest.importorskip("transformers")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    from oracle.models import classes, read

    monkeypatch.setattr(read, "_from_transformers", classes.describe)
    return library


@pytest.fixture
def saved(tmp_path):
    def save(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return tmp_path

    return save
