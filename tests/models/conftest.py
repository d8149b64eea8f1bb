import dataclasses
import json

import pytest

from oracle.core.typed import structure
from oracle.models.model import Model


@pytest.fixture
def transformers(monkeypatch):
    """Offline, and in this process, which saves each test the seconds of importing it."""
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    library = pytest.importorskip("transformers")
    # The hub reads this variable on import. Set any earlier, it would keep later tests offline.
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    from oracle.models import classes, read

    def through_json(config, name):
        """As it would come back from a process of its own."""
        model = classes.describe(config, name)
        assert structure(Model, json.loads(json.dumps(dataclasses.asdict(model))), name) == model
        return model

    monkeypatch.setattr(read, "_from_transformers", through_json)
    return library


@pytest.fixture
def saved(tmp_path):
    def save(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return tmp_path

    return save
