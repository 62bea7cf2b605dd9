import hashlib

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

from impasto.runs.checkpoints import Description, find_checkpoint, write_checkpoint
from impasto.runs.export import export_checkpoint
from impasto.runs.folder import RunFolder
from impasto.settings.model import Settings
from impasto_common.errors import Refused


def export(folder, family, value=0.5):
    about = Description(
        step=3,
        family=family,
        rank=2,
        alpha=1,
        prediction="v",
        export_names={"a.b": "unet.x.y"},
        triggers=("ohwx",),
        pictures=4,
        data_fingerprint="",
    )
    weights = {"a.b.down": np.ones((2, 3), "f4"), "a.b.up": np.full((4, 2), value, "f4")}
    write_checkpoint(RunFolder(folder), about, weights, {"step": np.ones(1)})
    export_checkpoint(find_checkpoint(RunFolder(folder)), Settings(), folder / "out.safetensors")
    return folder / "out.safetensors"


@pytest.mark.parametrize(("family", "alpha"), [("sd15", "1.0"), ("flux1", "2")])
def test_metadata_describes_the_file(tmp_path, family, alpha):
    path = export(tmp_path, family)
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
    content = path.read_bytes()
    digest = hashlib.sha256(content[8 + int.from_bytes(content[:8], "little") :]).hexdigest()
    assert metadata["modelspec.hash_sha256"] == f"0x{digest}"
    assert (metadata["ss_network_dim"], metadata["ss_network_alpha"]) == ("2", alpha)
    assert metadata["ss_tag_frequency"] == '{"1_ohwx": {"ohwx": 1}}'
    assert metadata["modelspec.prediction_type"] == "v"


@pytest.mark.parametrize(("value", "dtype"), [(0.5, np.float16), (1e6, np.float32)])
def test_a_value_past_fp16_is_not_made_infinite(tmp_path, value, dtype):
    up = load_file(export(tmp_path, "sd15", value))["lora_unet_x_y.lora_up.weight"]
    assert (up.dtype, up.max()) == (dtype, value)


def test_a_checkpoint_of_a_later_release_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("impasto.runs.checkpoints.FORMAT", 2)
        export(tmp_path, "sd15")
    with pytest.raises(Refused, match="Update Impasto"):
        find_checkpoint(RunFolder(tmp_path))
