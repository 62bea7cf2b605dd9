import contextlib
import json
import shutil

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from impasto.adapters.matching import families_of
from impasto.adapters.reading import read_adapter
from impasto.dataset.synthetic import paint_pairs
from impasto.engine.link import RunLink
from impasto.engine.loading.loader import load, meta_model
from impasto.models.folder import INDEX, ModelFolder
from impasto.models.lookup import check_base_model
from impasto.models.single_file.reading import blueprint_folder
from impasto.models.specs import family_spec
from impasto.settings.overrides import BadSetting
from impasto.settings.schema import ModelSettings
from tests.engine.families.test_published import shapes_of
from tests.support import transformer_checks as checks
from tests.support.model_files import go_offline, write_comfyui
from tests.support.pictures import encoded, put, quarters
from tests.support.rig import assert_near, assert_same
from tests.support.stock import stock_for

pytestmark = pytest.mark.heavy

FAMILY = "qwen-image21"


@pytest.mark.parametrize("is_edit", [False, True])
def test_predicting_can_be_captured(rig, is_edit):
    shapes = {"before": (64, 1, 4, 8), "reference_0": (64, 1, 6, 4)}
    shapes |= {"lead_0": (7, 32), "lead_1": (9, 32)}
    sources = {name: torch.zeros(shape) for name, shape in shapes.items() if is_edit}
    checks.check_capturable(rig(FAMILY), **sources)


def test_a_guided_edit_from_two_pictures_equals_the_stock_pipelines(rig, tmp_path):
    """The stock pipeline takes no picture with fewer pixels than these."""
    sizes = (256, 256), (128, 512)
    files = [put(tmp_path / f"{size[0]}.png", encoded(quarters(size=size))) for size in sizes]
    sample = [f"picture='{files[0]}'", f"references=['{files[1]}']", "width=256", "height=256"]
    rig = rig(FAMILY, *(f"sample.{each}" for each in [*sample, "guidance=3", "steps=2"]))
    stock, calls, stock_calls = stock_for(rig), [], []
    with contextlib.closing(RunLink(rig.run)) as link:
        sampler, _ = rig.sampler(checks.LONG, link)
        stock.record_calls(rig.denoiser.module, calls)
        pixels = sampler.pixels(checks.LONG, 5)

    pipeline = stock.pipeline()
    stock.record_calls(pipeline.transformer, stock_calls)
    expected = stock.draw(pipeline, checks.LONG, [*map(Image.open, files)], 5)

    assert calls[0]["hidden_states"].shape[:2] == (2, 3 * 16 * 16)
    stock.compare_calls(calls, stock_calls)
    torch.testing.assert_close(pixels[0].permute(1, 2, 3, 0) / 2 + 0.5, expected, rtol=0, atol=2e-3)


def test_edits_and_plain_pictures_train_together_alike_on_a_small_card(rig, pictures, tmp_path):
    before = paint_pairs(tmp_path / "pairs", 1, ((128, 128),))
    put(tmp_path / "hats/edit-00000.png", encoded(quarters(size=(64, 256))))
    pairs = f"{{path='{tmp_path / 'pairs'}', before='{before}', references=['../hats']}}"
    options = f"data.folders=['{pictures}', {pairs}]", "validation.pictures=0"
    small = {"stream": 1, "keep_attention": True, "stream_text": True}
    rigs = [rig(FAMILY, *options, **plan).disturb_adapter() for plan in (small, {})]
    batches = [*rigs[0].batches().one_of_each_shape()]
    leads = {sum(name.startswith("lead") for name in batch.inputs) for batch in batches}
    assert leads == {0, 2}
    assert_near(*(each.loss_and_gradient(*batches)[1] for each in rigs))


def test_padding_changes_nothing(rig, monkeypatch):
    checks.check_padding_changes_nothing(rig(FAMILY), monkeypatch)


def test_the_lean_paths_learn_the_same(rig, monkeypatch):
    checks.check_lean_paths(rig, FAMILY, monkeypatch)


@pytest.mark.parametrize("caption", ["", "x" * 600], ids=["empty", "long"])
def test_a_caption_is_encoded_as_in_the_stock_pipeline(rig, caption):
    rig = rig(FAMILY)
    pipeline = stock_for(rig).pipeline()
    assert_near(
        rig.texts(caption).get(caption, None)["text"], pipeline.encode_prompt(caption)[0][0]
    )


def test_the_configs_give_the_published_files_sizes():
    """The figures are those of Qwen's indexes and of the headers of Comfy-Org's files."""
    model = blueprint_folder(family_spec(FAMILY))
    published = {"transformer": (297, 7_115_124_736), "text_encoder": (750, 8_767_123_696)}
    for component, sizes in published.items():
        weights = meta_model(model, component).state_dict().values()
        assert (len(weights), sum(each.numel() for each in weights)) == sizes
    denoiser = shapes_of(model, "transformer", FAMILY)
    assert len(denoiser) == 265
    assert denoiser["transformer_blocks.31.img_mlp.gate_up.weight"] == (24576, 4096)
    vae = shapes_of(model, "vae", "qwen-image21-vae")
    assert (len(vae), sum(len(shape) == 5 for shape in vae.values())) == (238, 76)
    assert vae["decoder.conv1.weight"] == (1152, 64, 1, 3, 3)
    assert vae["conv1.weight"] == (128, 128, 1, 1, 1)


@pytest.mark.usefixtures("shared_encodings")
def test_an_export_has_the_only_keys_by_which_comfyui_finds_the_fused_mlp(rig):
    path = rig(FAMILY, "train.steps=1").train().run.adapter("tiny")
    for layer in ("gate_layer", "proj"):
        assert f"transformer.transformer_blocks.0.img_mlp.{layer}.lora_A.weight" in load_file(path)
    assert [spec.name for spec in families_of(read_adapter(path))] == [FAMILY]


def test_a_fine_tune_of_comfyuis_files_is_a_whole_diffusers_folder(
    rig, tiny_model, tmp_path, monkeypatch
):
    go_offline(monkeypatch, tmp_path / "hub")
    file = write_comfyui(tiny_model(FAMILY), tmp_path)
    rig = rig(FAMILY, f"model.source={file}", "train.method=full", "train.steps=1").train()
    vae = load(rig.model, "vae", rig.device, rig.dtype)
    rig.model = ModelFolder.open(rig.run.path / "tiny-diffusers")
    assert_same(stock_for(rig).pipeline().vae.state_dict(), vae.state_dict())
    # The stock processor opens only with both.
    assert len([*rig.model.path.glob("processor/*preprocessor_config.json")]) == 2


def test_the_vae_works_in_tiles(rig):
    rig, pixels = rig(FAMILY), torch.zeros(1, 3, 1, 320, 256)
    vae = load(rig.model, "vae", rig.device, rig.dtype)
    rig.family.use_small_tiles(vae)
    assert rig.family.decode_media(vae, rig.family.encode_media(vae, pixels)).shape == pixels.shape


def test_turbo_is_refused_by_its_name_or_by_its_index(tiny_model, tmp_path, monkeypatch):
    go_offline(monkeypatch, tmp_path / "hub")
    folder = shutil.copytree(tiny_model(FAMILY), tmp_path / "renamed")
    file = write_comfyui(folder, tmp_path)
    file = file.rename(file.with_name("qwen_image_2.1_turbo_bf16.safetensors"))
    index = json.loads((folder / INDEX).read_bytes()) | {"sample_sigmas": [1.0, 0.5]}
    (folder / INDEX).write_text(json.dumps(index))
    for source in (folder, file, "Qwen/Qwen-Image-2.1-Turbo"):
        with pytest.raises(BadSetting, match=r"distilled model.*qwen-image-2\.1"):
            check_base_model(str(source), ModelSettings())
