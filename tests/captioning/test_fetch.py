"""Which of a repository's files are downloaded."""

import huggingface_hub
import pytest

from impasto.captioning.fetch import find_model
from impasto.captioning.models import PROSE_GRAPHS
from impasto.models.hub import resumable
from impasto_system.progress import SILENT, Cancelled

PROSE = [*PROSE_GRAPHS, "config.json", "tokenizer.json"]


@pytest.mark.parametrize(
    ("kind", "needed"),
    [("prose", [*PROSE, f"{PROSE_GRAPHS[2]}_data"]), ("mask", ["model.onnx", "model.onnx.data"])],
)
def test_a_large_graph_gets_its_weights_however_often_the_download_stops(
    tmp_path, monkeypatch, kind, needed
):
    def download_one_and_stop(_, name, *__):
        if not (cache / name).exists():
            (cache / name).touch()
            raise Cancelled

    (cache := tmp_path / "snapshot").mkdir()
    names = [*needed, "model_fp16.onnx", "model_fp16.onnx_data"]
    listing = [huggingface_hub.RepoFile(path=name, size=1, oid="0") for name in names]
    monkeypatch.setattr(huggingface_hub, "list_repo_tree", lambda *_, **__: listing)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: cache)
    monkeypatch.setattr(resumable, "download", download_one_and_stop)
    for _ in needed:
        with pytest.raises(Cancelled):
            find_model(kind, "someone/large", SILENT)
    assert find_model(kind, "someone/large", SILENT).main == cache / needed[0]
    assert {file.name for file in cache.iterdir()} == set(needed)
