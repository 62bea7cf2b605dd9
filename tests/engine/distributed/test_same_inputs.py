"""What the ranks compare before they train."""

from types import SimpleNamespace

import pytest

from impasto.engine.distributed.job import describe_inputs, require_same_inputs
from impasto.models.lookup import describe_model
from impasto.settings.schema import ModelSettings
from impasto_system.errors import Refused
from tests.support.model_files import go_offline, write_comfyui

pytestmark = pytest.mark.heavy


def test_machines_must_have_the_same_weights(tiny_model, tmp_path, monkeypatch):
    go_offline(monkeypatch, tmp_path / "hub")
    file = write_comfyui(tiny_model("chroma"), tmp_path)

    def seen(local_count):
        rank = SimpleNamespace(count=2, local_count=local_count)
        return describe_inputs(describe_model(str(file), ModelSettings()), "", rank)

    assert "model weights" not in seen(local_count=2)
    first = seen(local_count=1)
    require_same_inputs([first, seen(local_count=1)])
    file.write_bytes(file.read_bytes()[:-4] + b"else")
    with pytest.raises(Refused, match="Rank 1 does not see the same model weights"):
        require_same_inputs([first, seen(local_count=1)])
