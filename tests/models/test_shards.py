"""A network that is cut into numbered files is read as a whole, whichever of them is named."""

import pytest
from safetensors.numpy import load_file, save_file

from impasto.models.inventory import take_inventory
from impasto.models.lookup import chosen_files
from impasto.settings.schema import ModelSettings
from impasto_system.errors import Refused
from tests.support.hollow_models import (
    describe,
    offline,  # noqa: F401
    wan,
)
from tests.support.model_files import write_comfyui


def cut(file, first):
    """Moves block 1 to a second shard, so that the first looks like a shallower network."""
    tensors = load_file(file)
    shards = [file.with_stem(f"{file.stem}-{first + n:05}-of-00002") for n in (0, 1)]
    for number, shard in enumerate(shards):
        save_file({k: v for k, v in tensors.items() if ("layers.1." in k) == number}, shard)
    file.unlink()
    return shards


def values(model, component):
    return {k: piece.bits().tobytes() for k, piece in model.tensors(component).items()}


@pytest.mark.parametrize("first", [0, 1])
def test_any_shard_stands_for_the_set(tiny_model, tmp_path, first):
    file = write_comfyui(tiny_model("z-image"), tmp_path)
    whole = describe(file)
    expected = {name: values(whole, name) for name in ("transformer", "text_encoder")}
    shards, encoders = cut(file, first), cut(whole.parts["text_encoder"].place, first)
    for shard in shards:
        model = describe(shard)
        assert model.config("transformer")["n_layers"] == 2
        assert {name: values(model, name) for name in expected} == expected
        assert chosen_files(model, ModelSettings())["text_encoders"] == [str(encoders[0])]
    listed = [(entry.path, entry.kind) for entry in take_inventory([tmp_path / "models"])]
    assert listed[:-1] == [(shards[0], "model"), (encoders[0], "part")]

    encoders[1].unlink()
    assert "text_encoder" in describe(shards[0]).missing
    shards[1].unlink()
    with pytest.raises(Refused, match=f"one of 2 shards, and its folder lacks {shards[1].name}"):
        describe(shards[0])


def test_wans_own_folders_of_experts_are_a_pair(hollow):
    firsts = []
    for word in ("high", "low"):
        stem = f"{word}_noise_model/diffusion_pytorch_model"
        for number, (name, shape) in enumerate(wan(5120, 16).items(), 1):
            firsts.append(hollow(f"{stem}-0000{number}-of-00002", {name: shape}))
    model = describe(firsts[-1])
    assert model.spec.full_name == "wan/t2v-a14b"
    assert [file for part in model.parts.values() for file in part.files] == firsts
