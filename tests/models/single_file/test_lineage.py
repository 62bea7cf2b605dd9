"""Distilled models, relatives and v-prediction models, which look like their family's base."""

import json
import shutil

import pytest
from safetensors.numpy import load_file, save_file

from impasto.models.inventory import take_inventory
from impasto.models.lookup import check_base_model, file_notices
from impasto.models.names import is_plain_klein, says_distilled
from impasto.models.single_file.writing import lazy_tensors, write_model_file
from impasto.planning.resolve import resolve_recipe
from impasto.settings.overrides import BadSetting
from impasto.settings.schema import ModelSettings
from tests.support.hollow_models import (
    FLUX1,
    FLUX2,
    QWEN,
    Z_IMAGE,
    describe,
    flux,
    offline,  # noqa: F401
    unet,
    wan,
)
from tests.support.model_files import write_comfyui

DISTILLED = """
z_image_turbo_bf16 zimageturbo Z-Image-Turbo zImageTurboFP8Kijai_fp8ScaledE4m3fn turbo
krea2_turbo_fp8_scaled flux1-schnell FLUX1SCHNELL qwen_image_distill_full_fp8_e4m3fn
qwen_image_2512_fp8_e4m3fn_scaled_comfyui_4steps_v1.0 Qwen-Rapid-AIO-v5 Qwen-Image-Lightning
sd3.5_large_turbo sd_xl_turbo_1.0_fp16 sdxl_lightning_4step Hyper-SDXL-1step-Unet-Comfyui
dreamshaperXL_v21TurboDPMSDE juggernautXL_v9Rdphoto2Lightning juggernautXL_juggXILightningByRD
realvisxlV40_v40LightningBakedvae realisticVisionV60B1_v51HyperVAE dreamshaper_8LCM
LCM_Dreamshaper_v7_4k dmd2_sdxl_4step_unet Chroma1-HD-Flash Wan14BT2VFusioniX_fp16
wan2.2_i2v_A14b_high_noise_lightx2v Wan2_1-T2V-14B_CausVid_fp8 wan2.2-t2v-rapid-aio-v10
Wan2.1-T2V-14B-StepDistill-CfgDistill FastWan2.1-T2V-1.3B-Diffusers nude_turbo_v1
flux-2-klein-4b flux-2-klein-9b-fp8 flux-2-klein-9b-kv-fp8 flux2Klein_9b foxMix_zitV3
"""
ORDINARY = """
z_image_bf16 z_image_de_turbo_v1_bf16 Z-Image-De-Turbo zImageDeturbo_v1 z_image_non_turbo
z_image_turbo_dedistilled flux-dev-de-distill flux1DevDedistilled_fp8 undistilled krea2_raw_bf16
turbocharged_cars turbo_car_v1 turbot_v2 hyperrealismXL_v3 sdxl_hyper_realism HyperDetail_v1
lightning_mcqueen_xl distillery_interiors schnellzug_v1 flash_photography_xl rapids_v1
fox_2000steps fox-epoch-4-step-2000 malcm_v1 animagine-xl-4.0 fusionxl_v2
flux-2-klein-base-4b flux-2-klein-base-9b-fp8 flux2Klein_9bBase yves_klein_blue klein-9b-fox
"""


def check(source, **settings):
    check_base_model(str(source), ModelSettings(**settings))


def test_names_that_say_distilled_and_names_that_do_not():
    names = DISTILLED.split() + ORDINARY.split()
    files = {name: f"{name}.safetensors" for name in names}
    said = [name for name, file in files.items() if says_distilled(file) or is_plain_klein(file)]
    assert said == DISTILLED.split()


@pytest.mark.parametrize(
    ("name", "shapes", "words"),
    [
        ("flux1-dev-hyper-8steps", flux(FLUX1), r"distilled.*\(flux1-dev\)"),
        ("flux-2-klein-9b-fp8", flux(FLUX2, 12288, 4096, 128), r"distilled.*\(flux2-klein-9b\)"),
        ("Wan2_1-T2V-14B_CausVid", wan(5120, 16), r"distilled.*\(wan2.1-t2v-14b\)"),
        ("wan2.2-i2v-rapid-aio-v10", wan(5120, 36), r"distilled.*\(wan2.2-i2v-a14b\)"),
        ("Phantom-Wan-14B_fp16", wan(5120, 16), "Phantom"),
        ("FireRed-Image-Edit-1.1-transformer", QWEN, r"FireRed.*\(qwen-image-edit\)"),
    ],
)
def test_a_file_is_refused_with_its_base_and_still_opens(hollow, tmp_path, name, shapes, words):
    file = hollow(name, shapes)
    with pytest.raises(BadSetting, match=rf"by its name.*{words}.*model\.is_base"):
        check(file)
    lone = {"expert": "low_noise"} if "wan2.2" in name else {}
    check(file, is_base=True, **lone)
    assert describe(file, **lone).checkpoint == file
    (entry,) = take_inventory([tmp_path])
    assert (entry.kind, "Its base is" in entry.title) == ("unusable", True)


@pytest.mark.parametrize(
    "name", ["z_image_turbo_bf16", "Z-Image-Turbo/transformer/diffusion_pytorch_model"]
)
def test_a_distilled_file_with_a_known_training_adapter_is_offered(hollow, tmp_path, name):
    check(file := hollow(name, Z_IMAGE))
    assert [(e.kind, e.title) for e in take_inventory([tmp_path])] == [("model", "Z-Image Turbo")]
    with pytest.raises(BadSetting, match=r"by its name, a distilled.*\(z-image\)"):
        check(file, training_adapter="none")


@pytest.mark.parametrize("name", ["turbo/z_image_bf16", "z_image_turbo/model"])
def test_the_folder_that_a_file_lies_in_says_nothing(hollow, tmp_path, name):
    check(hollow(name, Z_IMAGE))
    assert [entry.kind for entry in take_inventory([tmp_path])] == ["model"]


def test_flux_without_a_guidance_layer_is_schnell_unless_it_is_de_distilled(hollow):
    shapes = {name: shape for name, shape in flux(FLUX1).items() if "guidance" not in name}
    with pytest.raises(BadSetting, match=r"lack of a guidance layer.*\(flux1-dev\)"):
        check(hollow("mix", shapes), training_adapter="none")
    check(hollow("flux-dev-de-distill", shapes), training_adapter="none")


def test_a_relatives_own_tensor_outweighs_the_setting(hollow):
    file = hollow("mix", wan(1536, 16, **{"patch_embedding_global.weight": [1]}))
    with pytest.raises(BadSetting, match="is WanDancer"):
        check(file, is_base=True)


@pytest.mark.parametrize(
    ("hub_id", "base"),
    [
        ("https://huggingface.co/black-forest-labs/FLUX.2-klein-4B", "flux2-klein-4b"),
        ("black-forest-labs/FLUX.2-klein-9B", "flux2-klein-9b"),
        ("stabilityai/stable-diffusion-3.5-large-turbo", "sd35-large"),
        ("stabilityai/sdxl-turbo", "sdxl"),
    ],
)
def test_a_publishers_distilled_model_is_refused_with_no_network(hub_id, base):
    with pytest.raises(BadSetting, match=rf"distilled.*\({base}\)"):
        check(hub_id)
    check(base)


def test_a_hub_model_goes_by_its_repositorys_name_and_not_its_owners(tiny_model, tmp_path):
    for hub_id in ("turbo--fox", "owner--fox-xl-turbo"):
        cached = tmp_path / "hub" / f"models--{hub_id}"
        weights = shutil.ignore_patterns("*.safetensors")
        shutil.copytree(tiny_model("sdxl"), cached / "snapshots" / "0", ignore=weights)
        (cached / "refs").mkdir()
        (cached / "refs" / "main").write_text("0")
    check("turbo/fox")
    with pytest.raises(BadSetting, match=r"owner/fox-xl-turbo is, by its name, a distilled"):
        check("owner/fox-xl-turbo")


def test_a_folders_index_says_whether_it_is_distilled(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("flux2-klein"), tmp_path / "flux2-klein-4b")
    check(folder)
    index = folder / "model_index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"is_distilled": True}))
    with pytest.raises(BadSetting, match="is a distilled model"):
        check(folder, is_base=True)


def test_a_file_written_from_a_distilled_model_is_one_under_any_name(tiny_model, tmp_path):
    file = write_comfyui(tiny_model("z-image"), tmp_path)
    check(file)
    model, merged = describe(file.rename(file.with_stem("z_image_turbo"))), file.with_stem("fox")
    pieces = lazy_tensors(model.tensors("transformer"))
    write_model_file(merged, model, {"transformer": pieces})
    with pytest.raises(BadSetting, match="by its metadata, a distilled"):
        check(merged, training_adapter="none")
    save_file(load_file(merged), file, {"modelspec.architecture": "stable-diffusion-xl-turbo-v1"})
    with pytest.raises(BadSetting, match="by its metadata, a distilled"):
        check(file, training_adapter="none")


@pytest.mark.parametrize(
    ("name", "prediction", "zero_snr"),
    [
        ("noobaiXLNAIXL_vPred10Version", "v", False),
        ("mix-v-prediction-ztsnr", "v", True),
        ("noobaiXLNAIXL_epsilonPred11Version", "epsilon", False),
        ("vpred_to_eps", "epsilon", False),
        ("av_predator", "epsilon", False),
    ],
)
def test_a_name_can_say_v_prediction(hollow, name, prediction, zero_snr):
    file = hollow(name, unet(4, 768))
    settings = resolve_recipe({"model": {"source": str(file)}})[1].model
    assert (settings.prediction, settings.zero_terminal_snr) == (prediction, zero_snr)
    assert ("v-prediction" in "".join(file_notices(describe(file)))) == (prediction == "v")
    given = {"source": str(file), "prediction": "epsilon", "zero_terminal_snr": False}
    assert resolve_recipe({"model": given})[1].model.prediction == "epsilon"


@pytest.mark.parametrize(("size", "shift"), [("480p", 3), ("720P", 5)])
def test_wans_720p_model_samples_with_its_own_shift(hollow, size, shift):
    shapes = wan(5120, 36, **{"img_emb.proj.0.weight": [1280]})
    model = describe(hollow(f"wan2.1_i2v_{size}_14B_fp16", shapes))
    assert model.config("scheduler")["flow_shift"] == shift
