import json

from tests.support.hub import (
    FILES,
    fetch,
    is_whole,
)


def test_a_modular_pipeline_is_downloaded_and_then_opens_with_no_network(hub, monkeypatch):
    index = json.loads(FILES["model_index.json"])
    for name in ("unet", "scheduler"):
        index[name].append({"subfolder": name})
    monkeypatch.delitem(FILES, "model_index.json")
    monkeypatch.setitem(FILES, "modular_model_index.json", json.dumps(index).encode())
    assert is_whole(fetch())

    hub.shutdown()
    hub.server_close()
    assert is_whole(fetch())
