"""Finding ComfyUI's folder of LoRAs."""

import pytest

from impasto.models.library import comfyui_loras
from impasto_system.errors import Refused


def test_comfyui_is_found_from_any_of_its_folders(tmp_path):
    loras = tmp_path / "portable" / "ComfyUI" / "models" / "loras"
    loras.mkdir(parents=True)
    assert {comfyui_loras(folder) for folder in (loras, *loras.parents[:3])} == {loras}
    with pytest.raises(Refused):
        comfyui_loras(tmp_path)
