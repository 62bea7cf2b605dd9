"""Recognising files, finding their parts and refusing bad ones. Only headers are read."""

import hashlib
import io
import json
import pickle
import re
import shutil
import sys
import zipfile

import numpy as np
import pytest
import safetensors.numpy
import sentencepiece
import torch

from impasto.engine.loading.loader import load
from impasto.models import library
from impasto.models.inventory import take_inventory
from impasto.models.lookup import chosen_files, file_notices, normalise_source
from impasto.models.tensors import read_header
from impasto.planning.resolve import resolve_recipe, resolve_sketch
from impasto.runs.folder import RunFolder
from impasto.settings.overrides import BadSetting
from impasto.settings.schema import ModelSettings
from impasto_resources import VOCABULARIES
from impasto_system.errors import Refused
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
from tests.support.hub import (
    FILES,
    hub,  # noqa: F401
)
from tests.support.model_files import write_comfyui, write_hollow

pytestmark = pytest.mark.heavy


def qwen3(width):
    return {
        "model.layers.0.self_attn.q_norm.weight": [1],
        "model.embed_tokens.weight": [151936, width],
    }


ANIMA = {
    "llm_adapter.blocks.0.cross_attn.q_proj.weight": [1],
    "x_embedder.proj.1.weight": [2048, 68],
    "blocks.0.cross_attn.k_proj.weight": [1, 1024],
}


@pytest.mark.parametrize(
    ("name", "shapes", "family"),
    [
        ("a", wan(1536, 16), "wan"),
        ("a", wan(3072, 48), "wan/ti2v-5b"),
        ("wan2.1_flow_lowvram", wan(5120, 16), "wan/t2v-14b"),
        ("a", wan(5120, 36, **{"img_emb.proj.0.weight": [1280]}), "wan/i2v-14b"),
        ("a", flux(FLUX2, 7680, channels=128), "flux2-klein"),
        ("a", flux(FLUX2, 12288, 4096, 128), "flux2-klein/9b"),
        ("a", flux("distilled_guidance_layer.in_proj.weight"), "chroma"),
        ("credit", QWEN, "qwen-image"),
        ("qwen_image_edit_fp8", QWEN, "qwen-image/edit"),
        ("Qwen-Image-Edit", QWEN, "qwen-image/edit"),
        ("Flow_LowVRAM_HIGHRES", wan(5120, 16), "wan/t2v-14b"),
    ],
)
def test_the_published_sizes_tell_the_variant(hollow, name, shapes, family):
    assert describe(hollow(name, shapes)).spec.full_name == family


@pytest.mark.parametrize(
    "form", ["wan2.2_{}_noise", "Flow14B{}Noise", "mine-{}", "Fox_t2v{}V20", "mix_{}v2"]
)
def test_an_expert_finds_the_other_whichever_is_named(hollow, form):
    words = {"w": ("high", "low"), "F": ("High", "Low"), "m": ("HIGH", "LOW")}[form[0]]
    high = hollow(form.format(words[0]), wan(5120, 16))
    with pytest.raises(BadSetting, match="the other was not found"):
        describe(high)
    assert describe(high, variant="wan/t2v-14b").spec.full_name == "wan/t2v-14b"
    other = hollow("other", wan(5120, 16))
    assert describe(high, low_noise=other).parts["transformer_2"].place == other
    low = hollow(form.format(words[1]), wan(5120, 16))
    for named in (high, low):
        parts = describe(named).parts
        assert (parts["transformer"].place, parts["transformer_2"].place) == (high, low)
    for model, second in ((low, high), (low, other), (other, high)):
        with pytest.raises(BadSetting, match="but its name says"):
            describe(model, low_noise=second)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "LFS pointer"),
        (b"\n<!DOCTYPE html><html><title>Log in</title></html>", "web page"),
        (b'{"error": "Unauthorized"}', "server's message"),
        (b"GGUF\x01\0\0\0" + bytes(99), "version of GGUF"),
        (b"\xff\0\0\0\0\0\0\0{", "cut off"),
        (b'\x07\0\0\0\0\0\0\0{"a":1}', "damaged"),
    ],
)
def test_a_file_that_is_no_model_is_named_as_what_it_is(tmp_path, content, words):
    (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(Refused, match=words):
        describe(tmp_path / "model.safetensors")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ([{"blocks.0.q.lora_A.weight": [4, 4]}], "is a LoRA"),
        ([qwen3(2560)], "Qwen3 text encoder, which is only a part"),
        ([unet(9, 768)], "inpainting"),
        ([unet(4, 1024)], "Stable Diffusion 2"),
        ([flux(FLUX1, channels=384)], "in_channels is 384, not 64"),
        ([wan(1536, 16, **{"vace_patch_embedding.weight": [1]})], "VACE"),
        ([flux(FLUX1) | {"img_in.weight_scale": [3072, 4]}], "without ComfyUI's description"),
        (
            [flux(FLUX1) | {"img_in.weight_scale": []}, {"img_in.weight": "I8"}],
            "without ComfyUI's description",
        ),
    ],
)
def test_a_network_that_cannot_be_trained_is_named(hollow, content, words):
    with pytest.raises(Refused, match=words):
        describe(hollow("model", *content))


def test_a_pickle_is_never_run(tiny_model, tmp_path):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    (tmp_path / "old.ckpt").write_bytes(pickle.dumps(Touch()))
    torch.save({"state_dict": Touch()}, tmp_path / "new.safetensors")
    assert zipfile.is_zipfile(tmp_path / "new.safetensors")
    for name in ("old.ckpt", "new.safetensors"):
        with pytest.raises(Refused, match="pickle can run code"):
            describe(tmp_path / name)
    folder = shutil.copytree(tiny_model("sd15"), tmp_path / "folder")
    for component, stem in (("vae", "diffusion_pytorch_model"), ("text_encoder", "pytorch_model")):
        next((folder / component).glob("*.safetensors")).unlink()
        shutil.copy(tmp_path / "new.safetensors", folder / component / f"{stem}.bin")
        with pytest.raises(Refused, match="more than weights"):
            load(describe(folder), component, torch.device("cpu"), torch.float32)
    assert not (tmp_path / "ran").exists()


def test_a_wrong_encoder_or_variant_is_refused_and_never_found(hollow):
    model, small = hollow("z", Z_IMAGE), hollow("text_encoders/small", qwen3(1024))
    assert "text_encoder" in describe(model).missing
    for settings, words in (
        ({"text_encoders": [small]}, "hidden_size is 1024, not 2560"),
        ({"vae": small}, "Qwen3 text encoder, which is not the part"),
        ({"vae": small.with_stem("gone")}, "Could not read"),
        ({"variant": "sdxl"}, "Z-Image, and not sdxl"),
        ({"low_noise": model}, "whole model"),
    ):
        with pytest.raises(BadSetting, match=words):
            describe(model, **settings)
    right = hollow("text_encoders/deep/right", qwen3(2560))
    assert describe(model).parts["text_encoder"].place == right


def test_a_vae_is_found_only_under_its_familys_name(tiny_model, tmp_path):
    file = write_comfyui(tiny_model("flux1"), tmp_path)
    own = tmp_path / "models" / "vae" / "ae.safetensors"
    assert chosen_files(describe(file), ModelSettings())["vae"] == str(own)
    other = own.rename(own.with_stem("sd3_vae"))
    assert list(describe(file).missing) == ["vae"]
    assert describe(file, vae=other).parts["vae"].place == other


def test_the_fingerprint_follows_the_files_that_are_used(tiny_model, tmp_path):
    file = write_comfyui(tiny_model("flux1"), tmp_path)
    vae = shutil.copy(tmp_path / "models/vae/ae.safetensors", tmp_path / "mine.safetensors")

    def prints(source, **settings):
        model = describe(source, **settings)
        return [model.fingerprint((name,)) for name in ("vae", "text_encoder")]

    assert prints(file, vae=vae) == prints(file)
    vae.write_bytes(vae.read_bytes()[:-4] + bytes(4))
    for source in (file, tiny_model("flux1")):
        before, after = prints(source), prints(source, vae=vae)
        assert (before[0] == after[0], before[1] == after[1]) == (False, True)


def test_weight_digests_follow_the_bytes_and_not_the_names(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("flux1"), tmp_path / "folder")
    before = describe(folder).weight_digests()
    assert list(before) == ["transformer", "vae", "text_encoder", "text_encoder_2"]
    (own,) = (folder / "vae").glob("*.safetensors")
    vae = shutil.copy(own, tmp_path / "mine.safetensors")
    assert describe(folder, vae=vae).weight_digests() == before
    vae.write_bytes(vae.read_bytes()[:-4] + bytes(4))
    after = describe(folder, vae=vae).weight_digests()
    assert [name for name in before if before[name] != after[name]] == ["vae"]
    model = describe(folder)
    own.unlink()
    assert before.keys() - model.weight_digests().keys() == {"vae"}


@pytest.mark.parametrize("shapes", [Z_IMAGE, ANIMA, QWEN, flux(FLUX2, 12288, 4096, 128)])
def test_qwens_published_vocabulary_needs_no_download(hollow, shapes):
    """The digest and the ids are from Qwen3's own tokenizer.json."""
    model = describe(hollow("model", shapes))
    tokenizer = load(model, "tokenizer", torch.device("cpu"), torch.float32)
    tokens = "\n".join(tokenizer.convert_ids_to_tokens(range(len(tokenizer))))
    assert hashlib.sha256(tokens.encode()).hexdigest() == (
        "38c4c4a8ba02d84a14fce484a2a7a115a55f258f029c012346ebe4d232f6d99e"
    )
    turn = [{"role": "user", "content": "A fox's 12 café 狐 🦊"}]
    chat = tokenizer.apply_chat_template(
        turn, tokenize=False, add_generation_prompt=True, enable_thinking=False
    )
    assert " ".join(map(str, tokenizer(chat).input_ids)) == (
        "151644 872 198 32 38835 594 220 16 17 51950 10236 233 238 11162 99 232 151645 198 "
        "151644 77091 198 151667 271 151668 271"
    )


def test_wans_vocabulary_is_taken_from_its_encoders_file(tiny_model, tmp_path):
    file, proto = write_comfyui(tiny_model("wan"), tmp_path, vocabulary=False), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["a red fox", "the fox runs far"]),
        model_writer=proto,
        vocab_size=280,
        byte_fallback=True,
        pad_id=0,
        eos_id=1,
        bos_id=2,
        unk_id=3,
        minloglevel=2,
        hard_vocab_limit=False,
    )
    (encoder,) = (tmp_path / "models" / "text_encoders").iterdir()
    vocabulary = {"spiece_model": np.frombuffer(proto.getvalue(), np.uint8)}
    safetensors.numpy.save_file(safetensors.numpy.load(encoder.read_bytes()) | vocabulary, encoder)
    tokenizer = load(describe(file), "tokenizer", torch.device("cpu"), torch.float32)
    stock = sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue())
    for caption in ("the red fox", "a 狐 runs far 🦊"):
        assert tokenizer(caption).input_ids == stock.encode(caption, add_eos=True)


def test_only_what_is_missing_is_downloaded(hub, impasto, tiny_model, tmp_path, monkeypatch):
    folder = tiny_model("z-image")
    for path in (path for path in folder.rglob("*") if path.is_file()):
        monkeypatch.setitem(FILES, path.relative_to(folder).as_posix(), path.read_bytes())
    file = write_comfyui(folder, tmp_path, vocabulary=False)
    shutil.rmtree(tmp_path / "models" / "vae")
    shown = json.loads(impasto("models", "fetch", file, "--json").stdout)
    assert not shown["missing"]
    (snapshot,) = (tmp_path / "hf").glob("hub/*/snapshots/*")
    assert {path.name for path in snapshot.iterdir()} == {"model_index.json", "vae"}


def test_the_library_lists_a_folder_and_lends_its_parts(impasto, tiny_model, tmp_path, hollow):
    comfyui = tmp_path / "apps" / "ComfyUI"
    file = write_comfyui(tiny_model("chroma"), comfyui)
    (comfyui / "main.py").touch()
    (comfyui / "models" / "page.safetensors").write_text("<html>")
    hollow("apps/ComfyUI/models/diffusion_models/z", Z_IMAGE)
    hollow("apps/ComfyUI/models/a lora", {"q.lora_A.weight": [1]})
    hollow("apps/ComfyUI/output/z", Z_IMAGE)
    if sys.platform != "win32":
        (comfyui / "models" / "loop").symlink_to(comfyui / "models")
    far = shutil.copy(file, tmp_path / "far.safetensors")
    assert len(describe(far).missing) == 2

    listed = json.loads(impasto("models", "add", comfyui, "--json").stdout)["files"]
    assert [(each["kind"], each["family"], len(each["missing"])) for each in listed] == [
        ("model", "chroma", 0),
        ("model", "z-image", 2),
        ("unusable", None, 0),
        ("part", None, 0),
        ("part", None, 0),
    ]
    assert not describe(far).missing
    library.remove_folder(comfyui)
    assert take_inventory() == []
    with pytest.raises(Refused, match="no folder"):
        library.add_folder(tmp_path / "nowhere")


def test_a_plan_counts_an_fp8_files_weights_as_they_are_stored(impasto, hollow):
    def ram_gib(dtype):
        shapes = flux(FLUX1)
        file = hollow(dtype, shapes, dict.fromkeys(shapes, dtype))
        lean = ("--set", "memory.weights=full", "--set", "memory.stream=1")
        said = impasto("plan", "--model", file, "--vram", 24, "--ram", 64, *lean, "--json").stdout
        return json.loads(said)["ram_gib"]

    # FLUX.1's blocks have 11.8 billion weights, and each saves nearly a byte.
    assert ram_gib("BF16") - ram_gib("F8_E4M3") == pytest.approx(10.7, abs=0.2)


def test_a_lack_names_only_the_settings_that_would_fill_it(hollow):
    def keys():
        return re.findall(r"model\.\w+", describe(model).lack().remedy)

    model = hollow("z-image", Z_IMAGE)
    assert keys() == ["model.vae", "model.text_encoders"]
    hollow("qwen_3_4b", qwen3(2560))
    assert keys() == ["model.vae"]
    model = hollow("wan", wan(1536, 16))
    assert keys() == ["model.vae", "model.text_encoders", "model.tokenizer"]


def test_a_part_in_the_library_is_named_by_its_name_alone(impasto, hollow, tmp_path):
    model, _, tuned = (
        hollow("z-image", Z_IMAGE),
        hollow("qwen_3_4b", qwen3(2560)),
        hollow("one/tuned", qwen3(2560)),
    )
    library.add_folder(tmp_path)
    assert describe(model, text_encoders=["tuned"]).parts["text_encoder"].place == tuned
    assert "Qwen3 text encoder" in impasto("inspect", "tuned.safetensors").stdout
    hollow("two/tuned", qwen3(2560))
    with pytest.raises(Refused, match="Several files in the library are called tuned"):
        describe(model, text_encoders=["tuned"])


def test_a_plan_reads_the_parts_that_are_named_for_a_catalog_model(hollow):
    def work(width):
        shapes = qwen3(width)
        encoder = hollow("encoder", shapes, dict.fromkeys(shapes, "F8_E4M3"))
        layer = {"model": {"source": "z-image", "text_encoders": [str(encoder)]}}
        return resolve_sketch(layer)[0].model

    assert work(2560).spec.name == "z-image"
    with pytest.raises(Refused, match="for another model"):
        work(4096)


def test_an_encoder_that_cannot_be_used_is_listed_and_lacked_with_the_reason(hollow, tmp_path):
    packed = "model.layers.0.mlp.up_proj.weight"
    shapes = qwen3(2560) | {packed: [8, 8], f"{packed}_scale": [8, 1]}
    encoder = hollow("qwen_3_4b_fp4mixed", shapes, {packed: "U8"})
    cause = describe(hollow("z", Z_IMAGE)).lack().cause
    assert f"{encoder} is a Qwen3 text encoder, but quantized to uint8 without" in cause
    entry, _ = take_inventory([tmp_path])
    assert (entry.kind, "uint8" in entry.title) == ("unusable", True)


def test_an_upscaling_vae_is_never_taken(tiny_model, tmp_path):
    file = write_comfyui(tiny_model("wan"), tmp_path)
    vae = describe(file).parts["vae"].place
    shapes = {name: t.shape for name, t in safetensors.numpy.load_file(vae).items()}
    shapes["decoder.head.2.weight"] = (12, *shapes["decoder.head.2.weight"][1:])
    write_hollow(vae.with_stem("Wan2.1_VAE_upscale2x_imageonly_real_v1"), shapes)
    assert describe(file).parts["vae"].place == vae
    vae.unlink()
    assert "out_channels is 12, not 3" in describe(file).lack().cause


def test_block_scaled_fp8_is_refused_and_never_found(hollow):
    scales = {"model.layers.0.mlp.up_proj.weight_scale_inv": [76, 20]}
    model, encoder = hollow("z", Z_IMAGE), hollow("text_encoders/fp8", qwen3(2560) | scales)
    assert "text_encoder" in describe(model).missing
    with pytest.raises(BadSetting, match="block-scaled fp8"):
        describe(model, text_encoders=[encoder])


@pytest.mark.parametrize(
    ("shapes", "width", "name"),
    [
        (Z_IMAGE, 2560, "qwen_3_4b"),
        (flux(FLUX2, 12288, 4096, 128), 4096, "qwen_3_8b_fp8mixed"),
        (ANIMA, 1024, "qwen_3_06b_base"),
    ],
)
def test_the_usual_encoder_goes_before_a_look_alike_and_is_named(hollow, shapes, width, name):
    model = hollow("model", shapes)
    alike = hollow("text_encoders/qwen_3_4b_thinking", qwen3(width) | {"lm_head.weight": [9]})
    assert describe(model).parts["text_encoder"].place == alike
    usual = hollow(f"text_encoders/{name}", qwen3(width))
    (notice,) = file_notices(describe(model))
    assert f"text_encoder from {usual}" in notice


def test_a_variant_that_was_guessed_is_named(hollow):
    (notice,) = file_notices(describe(hollow("mix", wan(5120, 16))))
    assert "(wan/t2v-14b)" in notice
    assert "model.variant" in notice


@pytest.mark.parametrize(
    ("name", "shapes", "variant"),
    [
        ("qwen_image_edit_2509_fp8", QWEN, "qwen-image/edit-2509"),
        ("Qwen-Image-Edit-Plus", QWEN, "qwen-image/edit-2509"),
        ("QwenImageEdit-2511", QWEN, "qwen-image/edit-2511"),
        ("my_edit_2509", QWEN | {"__index_timestep_zero__": (0,)}, "qwen-image/edit-2511"),
        ("flux1-dev-kontext_fp8_scaled", flux(FLUX1), "flux1/kontext"),
    ],
)
def test_an_editing_model_is_told_from_its_relatives(hollow, name, shapes, variant):
    assert describe(file := hollow(name, shapes)).spec.full_name == variant
    family = variant.partition("/")[0]
    assert describe(file, variant=family).spec.full_name == family


def test_our_file_of_2511_has_the_mark_that_comfyui_reads(tiny_model, tmp_path):
    file = write_comfyui(tiny_model("qwen-image/edit-2511"), tmp_path)
    assert "__index_timestep_zero__" in read_header(file).tensors
    assert describe(file).config("transformer")["zero_cond_t"]


@pytest.mark.parametrize(("revision", "variant"), [("", "flux1"), ("revision = 3", None)])
def test_a_run_of_0_1_0_on_kontext_stays_what_it_was_trained_as(tmp_path, revision, variant):
    run = RunFolder.at(tmp_path)
    run.config.write_text(f"[model]\nsource = '/m/flux1-kontext-dev.sft'\n[train]\n{revision}")
    assert run.stored()["model"].get("variant") == variant


@pytest.mark.parametrize(("family", "name"), [("qwen-image/edit", "fox"), ("qwen-image", "edit")])
def test_our_own_file_keeps_its_variant_under_any_name(tiny_model, tmp_path, family, name):
    file = write_comfyui(tiny_model(family), tmp_path)
    assert describe(file.rename(file.with_stem(name))).spec.full_name == family


@pytest.mark.parametrize("vocabulary", ["clip", "qwen2", "t5"])
@pytest.mark.parametrize("shapes", [Z_IMAGE, QWEN, wan(1536, 16)])
def test_a_named_vocabulary_of_another_size_is_refused(hollow, shapes, vocabulary):
    with pytest.raises(BadSetting, match="tokens, and the"):
        describe(hollow("model", shapes), tokenizer=VOCABULARIES / vocabulary)


def test_a_named_vocabulary_gets_qwen3s_chat_template(tiny_model, tmp_path):
    file = write_comfyui(tiny_model("z-image"), tmp_path, vocabulary=False)
    named = shutil.copytree(VOCABULARIES / "qwen2", tmp_path / "named")
    (named / "chat_template.jinja").write_text("system")
    with pytest.raises(BadSetting, match="without Qwen3's tokens"):
        describe(file, tokenizer=named)
    (named / "added_tokens.json").write_text('{"</think>": 300}')
    model = describe(file, tokenizer=named)
    tokenizer = load(model, "tokenizer", torch.device("cpu"), torch.float32)
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "fox"}], tokenize=False)
    assert chat == "<|im_start|>user\nfox<|im_end|>\n"
    (named / "spiece.model").write_text("cut off")
    with pytest.raises(BadSetting, match="damaged"):
        describe(file, tokenizer=named)


def test_chroma_is_trained_unshifted_from_a_file_and_from_the_catalog(hollow):
    for source in (hollow("a", flux("distilled_guidance_layer.in_proj.weight")), "chroma1-hd"):
        assert resolve_recipe({"model": {"source": str(source)}})[1].noise.shift == 1


@pytest.mark.parametrize("source", ["sd35-medium", "sd35-large", "anima"])
def test_a_shift_of_one_is_written_into_the_runs_settings(source):
    assert resolve_recipe({"model": {"source": source}})[1].noise.shift == 1


def test_a_model_in_the_library_is_found_by_its_name_if_that_is_its_alone(tmp_path):
    for folder in ("a", "b"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "ponyXL.safetensors").touch()
    library.add_folder(tmp_path / "a")
    assert normalise_source("ponyxl") == str(tmp_path / "a/ponyXL.safetensors")
    library.add_folder(tmp_path / "b")
    with pytest.raises(Refused, match="Several files"):
        normalise_source("ponyXL.safetensors")
