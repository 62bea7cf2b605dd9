"""Recognition checks a header, with the garbage collector paused."""

import gc
import json

import pytest

from impasto.models.single_file.recognition import contents_of
from impasto_system.errors import Refused

SHAPES = {
    "head.modulation": [1, 2, 1536],
    "patch_embedding.weight": [1536, 16],
    "blocks.0.ffn.0.scale_weight": [],
}


def write(path, changes):
    entry = {"dtype": "F16", "data_offsets": [0, 0]}
    header = {
        name: entry | {"shape": shape} | changes.get(name, {}) for name, shape in SHAPES.items()
    }
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    return path


@pytest.mark.parametrize(
    "changes",
    [
        {"patch_embedding.weight": {"shape": "ab"}},
        {"patch_embedding.weight": {"shape": [-1, 16]}},
        {"blocks.0.ffn.0.scale_weight": {"shape": [0.5]}},
        {"head.modulation": {"data_offsets": [0, 1e30]}},
    ],
)
def test_a_senseless_entry_is_refused(tmp_path, changes):
    was_enabled = gc.isenabled()
    with pytest.raises(Refused, match="damaged"):
        contents_of(write(tmp_path / "a.safetensors", changes))
    assert gc.isenabled() == was_enabled


@pytest.mark.parametrize("is_enabled", [True, False])
def test_the_collector_is_left_as_it_was(tmp_path, is_enabled):
    was_enabled = gc.isenabled()
    (gc.enable if is_enabled else gc.disable)()
    try:
        assert contents_of(write(tmp_path / "a.safetensors", {})).denoiser.layout.name == "wan"
        assert gc.isenabled() == is_enabled
    finally:
        (gc.enable if was_enabled else gc.disable)()
