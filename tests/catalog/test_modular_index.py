import json

from tests.catalog import test_hub
from tests.catalog.test_hub import fetch, is_whole

hub = test_hub.hub


def test_a_modular_pipeline_is_downloaded_and_then_opens_with_no_network(hub, monkeypatch):
    index = json.loads(test_hub.FILES["model_index.json"])
    for name in ("unet", "scheduler"):
        index[name].append({"subfolder": name})
    monkeypatch.delitem(test_hub.FILES, "model_index.json")
    monkeypatch.setitem(test_hub.FILES, "modular_model_index.json", json.dumps(index).encode())
    assert is_whole(fetch())

    hub.shutdown()
    hub.server_close()
    assert is_whole(fetch())
