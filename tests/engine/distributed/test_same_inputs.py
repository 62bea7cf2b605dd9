"""What the ranks compare before they train."""

from types import SimpleNamespace

import pytest

from impasto.engine.distributed import job
from impasto.models.lookup import describe_model
from impasto_system.errors import Refused
from tests.support.model_files import go_offline, write_comfyui

pytestmark = pytest.mark.heavy


def test_machines_must_have_the_same_weights(tiny_model, tmp_path, monkeypatch):
    go_offline(monkeypatch, tmp_path / "hub")
    file, sent = write_comfyui(tiny_model("chroma"), tmp_path), []
    monkeypatch.setattr(job, "from_all", lambda own: sent.append(own) or sent)

    def join(local_count):
        rank = SimpleNamespace(count=2, local_count=local_count)
        job._require_same_inputs(describe_model(str(file)), SimpleNamespace(fingerprint=""), rank)

    join(local_count=2)
    assert "model weights" not in sent.pop()
    join(local_count=1)
    join(local_count=1)
    file.write_bytes(file.read_bytes()[:-4] + b"else")
    with pytest.raises(Refused, match="same model weights"):
        join(local_count=1)
