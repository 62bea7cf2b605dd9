"""What is written from FLUX.1 schnell says so, whatever the model's file is called."""

import pytest
from safetensors.numpy import load_file, save_file

from impasto.adapters.merge import merge_adapter
from impasto.models.tensors import read_header
from impasto.runs.outputs.choosing import find_checkpoint
from impasto.runs.publishing.card import model_card
from impasto.runs.publishing.details import Details
from tests.support.model_files import write_comfyui
from tests.support.rig import Rig

pytestmark = pytest.mark.heavy


def architecture(file):
    return read_header(file).metadata["modelspec.architecture"]


def test_an_export_a_merge_and_a_card_name_schnell(rig, tiny_model, pictures, tmp_path):
    dev = rig("flux1", "train.steps=1", "sample.every=0").train()
    adapter = dev.run.adapter("tiny")
    assert architecture(adapter) == "flux-1-dev/lora"
    file = write_comfyui(tiny_model("flux1"), tmp_path / "comfy")
    assert architecture(file) == "flux-1-dev"
    save_file({k: v for k, v in load_file(file).items() if "guidance" not in k}, file)

    settings = ["train.steps=1", "sample.every=0", f"model.training_adapter={adapter}"]
    schnell = Rig(tmp_path / "schnell", file, pictures, settings).train()
    assert architecture(schnell.run.adapter("tiny")) == "flux-1-schnell/lora"
    metadata = find_checkpoint(schnell.run).metadata
    assert "schnell LoRA" in model_card(Details("fox"), schnell.settings, metadata, [], [])
    merge_adapter(adapter, str(file), tmp_path / "mix.safetensors", 1, overwrite=False)
    assert architecture(tmp_path / "mix.safetensors") == "flux-1-schnell"
