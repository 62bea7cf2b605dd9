"""What is special to MiniMax H3 Image: its six levels and heads, its files and its folders."""

import json
import shutil
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save_file

from impasto.adapters.matching import families_of, require_fit
from impasto.adapters.reading import read_adapter
from impasto.engine.loading.loader import load
from impasto.engine.loading.unused_weights import unused_weight_notices
from impasto.models.folder import INDEX, ModelFolder
from impasto.models.hub import download
from impasto.models.lookup import check_base_model
from impasto.models.specs import family_spec
from impasto.models.tensors import read_header
from impasto.settings.schema import ModelSettings
from impasto_system.errors import Refused
from tests.engine.families.test_minimax_h3 import pruned_files
from tests.support import transformer_checks as checks
from tests.support.hollow_models import describe, offline  # noqa: F401
from tests.support.model_files import write_comfyui
from tests.support.rig import assert_near, assert_same
from tests.support.stock.minimax_h3_image import LEVELS

pytestmark = pytest.mark.heavy

FAMILY = "minimax-h3-image"


def test_the_forward_can_be_captured(rig):
    checks.check_capturable(rig(FAMILY))


def test_the_lean_paths_agree_with_the_plain_one(rig, monkeypatch):
    checks.check_lean_paths(rig, FAMILY, monkeypatch)


def test_it_trains_and_validates_on_the_six_levels_alone(rig):
    def drawn(process):
        return Counter(process.timestep((n + 0.5) / 600, (24, 1, 4, 8)) for n in range(600))

    process, timesteps = rig(FAMILY).family.process, [1000 * level for level in LEVELS]
    assert drawn(process) == dict.fromkeys(timesteps, 100)
    assert {process.at_level(n / 100) for n in range(101)} == set(timesteps)
    # A shift of 5 moves the middle of the range to 5 / 6, where the noisiest level's share begins.
    assert drawn(rig(FAMILY, "noise.shift=5").family.process)[1000] == 300


def test_a_file_has_the_later_heads_as_differences_from_the_first(tiny_model, tmp_path):
    folder = tiny_model(FAMILY)
    file = write_comfyui(folder, tmp_path)
    own, stored = load_file(next(folder.glob("transformer/*.safetensors"))), load_file(file)
    for kind in ("weight", "bias"):
        first, *others = (own[f"pdd_proj_out.{n}.{kind}"] for n in range(6))
        wanted = torch.cat([first, *(each - first for each in others)])
        assert_same(stored[f"final_layer.video_out.{kind}"], wanted)
    told = json.loads(read_header(file).metadata["config"])["transformer"]
    assert told == {"pdd_steps": 6, "pdd_sigmas": [*LEVELS, 0]}
    for name in ("transformer", "vae"):
        weights = (
            load(describe(source), name, torch.device("cpu"), torch.float32).state_dict()
            for source in (file, folder)
        )
        torch.testing.assert_close(*weights, rtol=0, atol=1e-7)


def test_a_pruned_file_predicts_as_the_whole_one_at_every_level(rig, tiny_model, tmp_path):
    files = pruned_files(tiny_model(FAMILY), tmp_path)
    note = {"blocks.0.attn.comfy_attention.config": torch.ones(4, dtype=torch.uint8)}
    save_file({name: each.clone() for name, each in load_file(files[1]).items()} | note, files[1])
    whole, pruned = (rig(FAMILY, f"model.source={file}", name=file.stem) for file in files)
    assert pruned.model.spec.full_name == f"{FAMILY}/pruned"
    assert unused_weight_notices(pruned.model) == []
    batch = checks.batch_of(pruned, *[checks.SHORT] * 6) | {"timestep": 1000 * torch.tensor(LEVELS)}
    assert_near(pruned.denoiser.predict(batch), whole.denoiser.predict(batch), 1e-5)


def test_the_publishers_repository_is_read_from_its_folders_for_diffusers(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(FAMILY), tmp_path / "MiniMax-H3-Image")
    index = {"_class_name": "MiniMaxH3ImagePipeline", "sample_sigmas": [*LEVELS, 0]}
    (folder / INDEX).write_text(json.dumps(index))
    (folder / "transformer" / "config.json").write_text('{"latents_dim": 24}')
    for name in ("transformer", "vae"):
        shutil.copytree(tiny_model(FAMILY) / name, folder / f"{name}_diffusers")
    check_base_model(str(folder), ModelSettings())
    names = [file.relative_to(folder).as_posix() for file in folder.glob("*/*")]
    wanted = download.wanted_files(ModelFolder.open(folder), names)
    assert {name.partition("/")[0] for name in wanted if name.endswith(".safetensors")} == {
        "transformer_diffusers",
        "vae_diffusers",
        "text_encoder",
    }


@pytest.mark.usefixtures("short_validation")
def test_its_adapter_is_told_from_h3s(rig):
    file = read_adapter(rig(FAMILY, "train.steps=1").train().run.adapter("tiny"))
    assert [spec.name for spec in families_of(file)] == [FAMILY]
    with pytest.raises(Refused, match="for MiniMax H3 Image, and not for MiniMax H3"):
        require_fit(file, family_spec("minimax-h3"))
    save_file(load_file(file.path), bare := file.path.with_stem("bare"))
    assert {spec.name for spec in families_of(read_adapter(bare))} == {"minimax-h3", FAMILY}
