"""Every family's files, held against diffusers' converters and against its folder."""

import re
import shutil

import diffusers
import pytest
import torch
from diffusers.loaders import single_file_utils as stock
from safetensors.torch import load_file, save_file

from impasto.engine.families.flux1 import Flux1
from impasto.engine.loading.loader import load
from impasto.engine.loading.unused_weights import unused_weight_notices
from impasto.models.folder import ModelFolder
from impasto.models.key_map import KeyMap
from impasto.models.layouts import layouts
from impasto.models.single_file.writing import lazy_tensors, write_model_file
from impasto.models.specs import blueprint_config, family_spec
from impasto.settings.schema import Settings
from tests.support.hollow_models import describe
from tests.support.model_files import go_offline, write_comfyui
from tests.support.published_names import original_vae, published, renamed
from tests.support.rig import assert_near, assert_same

pytestmark = pytest.mark.heavy

CPU = torch.device("cpu")
# diffusers' converter, and the only names that the publisher's code shares with diffusers.
# Some converters pass on what they do not know, so a name that we forgot would slip through.
CONVERTERS = {
    "sd35": (stock.convert_sd3_transformer_checkpoint_to_diffusers, "context_embedder"),
    "flux1": (stock.convert_flux_transformer_checkpoint_to_diffusers, None),
    "chroma": (stock.convert_chroma_transformer_checkpoint_to_diffusers, r"\w+\.(in|out)_proj"),
    "flux2-klein": (stock.convert_flux2_transformer_checkpoint_to_diffusers, None),
    "flux3-klein": (stock.convert_flux3_transformer_checkpoint_to_diffusers, None),
    "z-image": (
        stock.convert_z_image_transformer_checkpoint_to_diffusers,
        r"\w+_pad_token|(t|cap)_embedder|\w+\.\d\.(feed_forward|(attention|ffn)_norm|adaLN)",
    ),
    "qwen-image": (dict, ""),
    "qwen-image21": (
        getattr(stock, "convert_qwen_image21_transformer_checkpoint_to_diffusers", None),
        r"(?!.*img_mlp\.(gate_layer|proj))",
    ),
    "krea2": (getattr(stock, "convert_krea2_transformer_checkpoint_to_diffusers", None), None),
    "anima": (stock.convert_cosmos_transformer_checkpoint_to_diffusers, None),
    "wan/i2v-14b": (stock.convert_wan_transformer_to_diffusers, "patch_embedding"),
}
SPLIT = [*CONVERTERS, "ideogram4", "ltx2", "wan/t2v-a14b", "wan/ti2v-5b", "qwen-image/edit"]
SPLIT += ["minimax-h3", "ltx2/2.5"]


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    go_offline(monkeypatch, tmp_path / "hub")


def weights_of(model, component):
    return load(model, component, CPU, torch.float32).state_dict()


@pytest.mark.parametrize("family", CONVERTERS)
def test_diffusers_converts_our_file_back(family, tiny_model, tmp_path, monkeypatch):
    (convert, shared), model = CONVERTERS[family], ModelFolder.open(tiny_model(family))
    if convert is None:
        pytest.skip("this diffusers has no converter")
    pieces = lazy_tensors(model.tensors("transformer"))
    write_model_file(tmp_path / "file", model, {"transformer": pieces})
    ours = load_file(model.folder_of("transformer") / "diffusion_pytorch_model.safetensors")
    prefix = layouts()[model.spec.name].prefix
    theirs = {name.removeprefix(prefix): t for name, t in load_file(tmp_path / "file").items()}
    same = ours.keys() & theirs.keys()
    assert not [name for name in same if shared is None or not re.match(shared, name)]

    # FLUX.1's converter has the published width written into it.
    def split(tensor, sizes, dim):
        return tensor.split([size * len(tensor) // sum(sizes) for size in sizes], dim)

    monkeypatch.setattr(torch, "split", split)
    assert_same(convert(theirs), ours)
    assert convert is dict or not theirs


def test_the_causal_vaes_names_are_those_that_diffusers_converts():
    with torch.device("meta"):
        vae = diffusers.AutoencoderKLWan()
    keys = KeyMap(layouts()["causal-vae"], dict(vae.config))
    theirs = {keys.theirs(name)[0]: name for name in vae.state_dict()}
    assert stock.convert_wan_vae_to_diffusers(theirs) == {name: name for name in vae.state_dict()}
    assert not theirs.keys() & vae.state_dict().keys()


@pytest.mark.parametrize("family", ["wan", "wan/ti2v-5b"])
def test_a_full_size_causal_vaes_names_are_the_published_ones(family):
    """diffusers has no converter for Wan 2.2's, and a tiny one has no shortcuts."""
    config = blueprint_config(family_spec(family), "full", "vae")
    with torch.device("meta"):
        names = {name: name for name in diffusers.AutoencoderKLWan.from_config(config).state_dict()}
    keys, theirs = (
        KeyMap(layouts()["causal-vae"], config),
        published("AutoencoderKLWan", config, names),
    )
    assert [keys.ours(name) for name in theirs] == [[name] for name in names]
    assert not theirs.keys() & names.keys()


def test_animas_conditioner_is_in_its_file_under_the_published_prefix(tiny_model, tmp_path):
    folder = tiny_model("anima")
    own = load_file(folder / "text_conditioner" / "diffusion_pytorch_model.safetensors")
    written = load_file(write_comfyui(folder, tmp_path))
    assert all(name.startswith("net.") for name in written)
    assert_same({name: written[f"net.llm_adapter.{name}"] for name in own}, own)


@pytest.mark.parametrize("family", SPLIT)
def test_split_files_give_the_folders_prediction(family, rig, tiny_model, tmp_path):
    file = write_comfyui(tiny_model(family), tmp_path / "ComfyUI")
    folder = tiny_model(family)
    if family == "sd35":
        # A projection in CLIP-L's file is ignored, so the folder's must pass its input on.
        folder = shutil.copytree(folder, tmp_path / "unprojected")
        (clip,) = (folder / "text_encoder").glob("*.safetensors")
        weights = {name: tensor.clone() for name, tensor in load_file(clip).items()}
        save_file(weights | {"text_projection.weight": torch.eye(16)}, clip, {"format": "pt"})
    from_files = rig(family, f"model.source={file}")
    from_folder = rig(family, f"model.source={folder}", name="folder")
    assert unused_weight_notices(from_files.model) == unused_weight_notices(from_folder.model) == []
    assert from_files.model.checkpoint == file
    assert from_files.model.spec.full_name == family

    def predictions(rig):
        (batch,), parts = rig.batches().training(1), rig.model.spec.components
        names = parts.experts.values() or [parts.denoiser]
        denoisers = [load(rig.model, name, CPU, torch.float32) for name in names]
        return [rig.family.predict(denoiser, batch.inputs) for denoiser in denoisers]

    assert_same(predictions(from_files), predictions(from_folder))
    # The decoder has no part in a prediction.
    assert_same(weights_of(from_files.model, "vae"), weights_of(from_folder.model, "vae"))


@pytest.mark.parametrize(
    ("scale", "dtype"),
    [("scale_weight", torch.float8_e4m3fn), ("weight_scale", torch.float8_e5m2)],
)
def test_scaled_fp8_is_multiplied_out(scale, dtype, tiny_model, tmp_path):
    file = write_comfyui(tiny_model("flux1"), tmp_path)
    exact, stored, real = weights_of(describe(file), "transformer"), {}, {}
    for name, tensor in load_file(file).items():
        stored[name] = real[name] = tensor
        if "blocks" in name and tensor.ndim == 2:
            factor = tensor.abs().max() / 400
            stored[name] = (tensor / factor).to(dtype)
            stored[name.removesuffix("weight") + scale] = factor
            real[name] = stored[name].float() * factor
    stored["scaled_fp8"] = torch.zeros(2, dtype=dtype)
    models = []
    for tensors, name in ((stored, "scaled"), (real, "real")):
        prefixed = {f"model.diffusion_model.{key}": value for key, value in tensors.items()}
        save_file(prefixed, file.with_stem(name))
        models.append(describe(file.with_stem(name)))
    scaled, expected = (weights_of(model, "transformer") for model in models)
    assert_same(scaled, expected)
    # Without torch, as in a merge or an export.
    pieces = models[0].tensors("transformer")
    assert_same({name: torch.tensor(piece.values()) for name, piece in pieces.items()}, expected)
    name = "single_transformer_blocks.0.proj_mlp.weight"
    assert_near(scaled[name], exact[name], 0.1)


def test_a_run_takes_the_named_vae_and_records_the_encoders_found(rig, tiny_model, tmp_path):
    file = write_comfyui(tiny_model("chroma"), tmp_path)
    vae = (tmp_path / "models/vae/ae.safetensors").rename(tmp_path / "mine.safetensors")
    run = rig("chroma", f"model.source={file}", f"model.vae={vae}")
    assert run.model.parts["vae"].place == vae
    assert run.settings.model.text_encoders == (str(run.model.parts["text_encoder"].place),)


def test_depth_and_guidance_are_read_from_the_header(tiny_model, tmp_path):
    file = write_comfyui(tiny_model("flux1"), tmp_path)
    gone = ("guidance_in.", "double_blocks.1.")
    schnell = {name: t for name, t in load_file(file).items() if not name.startswith(gone)}
    save_file(schnell, file.with_stem("schnell"))
    model = describe(file.with_stem("schnell"))
    denoiser = load(model, "transformer", CPU, torch.float32)
    assert (denoiser.config.guidance_embeds, len(denoiser.transformer_blocks)) == (False, 1)
    assert denoiser.num_parameters() == sum(tensor.numel() for tensor in schnell.values())


def test_a_clip_without_a_projection_passes_its_output_on(tiny_model, tmp_path):
    file = write_comfyui(tiny_model("sd35"), tmp_path)
    clip = tmp_path / "models" / "text_encoders" / "clip_l.safetensors"
    tensors = {name: t.clone() for name, t in load_file(clip).items() if "text_proj" not in name}
    save_file(tensors, clip)
    weights = weights_of(describe(file), "text_encoder")
    assert_same(weights["text_projection.weight"], torch.eye(16))


def test_umt5_is_read_under_wans_own_names(tiny_model, tmp_path):
    model = str(write_comfyui(tiny_model("wan"), tmp_path))
    usual = describe(model)
    expected, file = weights_of(usual, "text_encoder"), usual.parts["text_encoder"].place
    names = {
        "^shared": "token_embedding",
        "encoder.final_layer_norm": "norm",
        "encoder.block": "blocks",
        r"layer\.(\d)\.layer_norm": lambda match: f"norm{int(match[1]) + 1}",
        "layer.0.SelfAttention.relative_attention_bias": "pos_embedding.embedding",
        "layer.0.SelfAttention": "attn",
        "layer.1.DenseReluDense": "ffn",
        "wi_0": "gate.0",
        "wi_1": "fc1",
        "wo": "fc2",
    }
    wans = file.with_stem("umt5-xxl-enc-bf16")
    save_file(renamed(load_file(file), names), wans)
    found = describe(model)
    assert found.parts["text_encoder"].place == wans
    assert_same(weights_of(found, "text_encoder"), expected)


def test_flux2s_vae_is_read_with_its_small_decoder(tiny_model, tmp_path):
    model = str(write_comfyui(tiny_model("flux2-klein"), tmp_path))
    usual = describe(model)
    config = usual.config("vae") | {"decoder_block_out_channels": [4, 4, 4, 4]}
    small = diffusers.AutoencoderKLFlux2.from_config(config).state_dict()
    file = usual.parts["vae"].place
    save_file(original_vae(small), file.with_stem("full_encoder_small_decoder"))
    assert describe(model).parts["vae"].place == file
    file.unlink()
    assert_same(weights_of(describe(model), "vae"), small)


def test_weights_that_the_family_has_no_layer_for_are_named(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("wan"), tmp_path / "folder")
    file = write_comfyui(folder, tmp_path)
    extra = {"depth_embedding.weight": torch.ones(2), "depth_embedding.bias": torch.ones(2)}
    for source, path in ((file, file), (folder, next(folder.glob("transformer/*.safetensors")))):
        save_file({name: t.clone() for name, t in load_file(path).items()} | extra, path)
        (notice,) = unused_weight_notices(describe(source))
        assert "are not used: depth_embedding. " in notice


@pytest.mark.parametrize(("name", "needs_cfg"), [("flux1-schnell", False), ("de-distill", True)])
def test_only_a_de_distilled_flux_is_sampled_with_cfg(tiny_model, tmp_path, name, needs_cfg):
    file = write_comfyui(tiny_model("flux1"), tmp_path)
    weights = {key: t for key, t in load_file(file).items() if not key.startswith("guidance_in.")}
    save_file(weights, file.with_stem(name))
    family = Flux1(describe(file.with_stem(name)), Settings())
    assert family.has_distilled_guidance != needs_cfg
