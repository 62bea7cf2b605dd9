"""GGUF and ComfyUI's quantized files are recognised and decoded without torch."""

import json

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

from impasto.models.inventory import take_inventory
from impasto.models.names import is_plain_klein, says_distilled
from impasto.models.quantized.files import locate_network
from impasto.models.single_file.recognition import contents_of
from impasto.models.tensors import write_tensors
from impasto.runs.outputs.inspect import inspect_file
from impasto_system.errors import Refused
from tests.support.hollow_models import QWEN, Z_IMAGE, describe, hollow, offline  # noqa: F401
from tests.support.quantized_files import (
    COMFY_FORMS,
    as_bytes,
    comfy_layer,
    finish,
    quantize,
    to_gguf,
)

Q4_K = gguf.GGMLQuantizationType.Q4_K
WEIGHT = np.random.default_rng(0).normal(size=(300, 96)).astype(np.float32)


def one_layer(folder):
    save_file({"net.layer.weight": WEIGHT}, file := folder / "layer.safetensors")
    return file


def hollow_gguf(path, shapes, architecture="lumina2", kind=Q4_K):
    """A true header, with matrices in `kind`, and a hole in place of the weights."""
    writer, total = gguf.GGUFWriter(path, architecture), 0
    for name, shape in shapes.items():
        own = kind if shape[-1] % 256 == 0 and len(shape) == 2 else gguf.GGMLQuantizationType.F32
        size = int(np.prod(gguf.quant_shape_to_byte_shape(shape, own)))
        writer.add_tensor_info(name, shape, np.dtype("f4"), size, own)
        total += size + 32
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("r+b") as file:
        file.truncate(path.stat().st_size + 32 + total)
    return path


@pytest.mark.parametrize("form", [*COMFY_FORMS, "Q8_0", "Q4_1", "TQ2_0", "BF16"])
def test_a_layer_and_any_of_its_rows_have_the_stored_values(tmp_path, form):
    file, values = (quantize if form in COMFY_FORMS else to_gguf)(one_layer(tmp_path), form)
    (name, tensor), values = *locate_network([file], "net.").items(), values["net.layer.weight"]
    assert name == "layer.weight"
    np.testing.assert_allclose(tensor.values(), values, atol=2e-6)
    np.testing.assert_allclose(
        tensor.rows(100, 300).rows(9, 50).values(), values[109:150], atol=2e-6
    )


@pytest.mark.parametrize("layer", ["net.layer", "layer"])
def test_a_description_may_be_in_the_metadata_with_or_without_the_prefix(tmp_path, layer):
    tensors, description, values = comfy_layer(WEIGHT, "int8-rotated")
    nested = {"format": description.pop("format"), "params": description}
    metadata = {"_quantization_metadata": json.dumps({"layers": {layer: nested}})}
    # A layer and its scale may be in different shards.
    files = [tmp_path / name for name in tensors]
    for file in files:
        write_tensors(file, {f"net.layer.{file.name}": tensors[file.name]}, metadata)
    read = locate_network(files, "net.")["layer.weight"].values()
    np.testing.assert_allclose(read, values, atol=2e-6)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"comfy_quant": as_bytes({"format": "convrot_w4a4"})}, "ComfyUI's convrot_w4a4"),
        ({"comfy_quant": as_bytes([1])}, "int8 without ComfyUI's description"),
        ({"comfy_quant": None, "weight_scale": None}, "int8 without ComfyUI's description"),
        ({"weight_scale": None}, "in a form that is not ComfyUI's"),
        ({"weight_scale": np.ones((300, 3), "f4")}, "in a form that is not ComfyUI's"),
        ({"comfy_quant": as_bytes({"format": "nvfp4"})}, "in a form that is not ComfyUI's"),
        # 256, the usual size of a rotated group, does not divide this layer's width.
        ({"comfy_quant": as_bytes({"format": "int8_tensorwise", "convrot": 1})}, "not ComfyUI's"),
        ({"weight.absmax": np.ones(9, "f4")}, "bitsandbytes"),
        ({"qweight": np.ones(9, "i1")}, "Nunchaku"),
    ],
)
def test_a_form_that_cannot_be_read_is_named(tmp_path, change, words):
    tensors, description, _ = comfy_layer(WEIGHT, "int8")
    tensors |= {"comfy_quant": as_bytes(description)} | change
    stored = {f"layer.{name}": each for name, each in tensors.items() if each is not None}
    write_tensors(file := tmp_path / "odd.safetensors", stored, {})
    with pytest.raises(Refused, match=words):
        locate_network([file], "")


def test_the_library_lists_gguf_files_and_a_model_takes_its_encoder(tmp_path):
    shapes = {"token_embd.weight": (151936, 2560), "blk.0.attn_q.weight": (4096, 2560)}
    encoder = hollow_gguf(tmp_path / "a.gguf", shapes, "qwen3")
    hollow_gguf(tmp_path / "b.gguf", shapes, "qwen3vl")
    hollow_gguf(tmp_path / "chat.gguf", shapes, "llama")
    hollow_gguf(tmp_path / "odd.gguf", Z_IMAGE, kind=gguf.GGMLQuantizationType.Q8_K)
    model = hollow_gguf(tmp_path / "z_image-Q4_K_M.gguf", Z_IMAGE)
    assert [(entry.kind, entry.title) for entry in take_inventory([tmp_path])] == [
        ("part", "Qwen3 text encoder, GGUF Q4_K"),
        ("part", "Qwen3-VL text encoder, GGUF Q4_K"),
        ("unusable", "It is quantized to GGUF's type Q8_K, which Impasto cannot train."),
        ("model", "Z-Image, GGUF Q4_K"),
    ]
    assert describe(model).parts["text_encoder"].place == encoder
    facts = inspect_file(model)
    assert (facts["families"], facts["stored_as"]) == (["z-image"], "GGUF Q4_K")


def test_an_edit_model_passes_over_an_encoder_with_no_vision_tower(hollow, tmp_path):
    shapes = {"token_embd.weight": (152064, 3584), "blk.0.attn_q.weight": (3584, 3584)}
    encoder = hollow_gguf(tmp_path / "qwen.gguf", shapes, "qwen2vl")
    assert describe(hollow("qwen_image", QWEN)).parts["text_encoder"].place == encoder
    assert "without the vision tower" in describe(hollow("qwen_image_edit", QWEN)).lack().cause


def test_a_cut_off_or_altered_gguf_file_is_refused_or_read(tmp_path):
    file, _ = to_gguf(one_layer(tmp_path), "Q8_0")
    whole = file.read_bytes()
    for end in (4, 30, 500, len(whole) - 99):
        file.write_bytes(whole[:end])
        with pytest.raises(Refused, match="is cut off"):
            contents_of(file)
    refusals, header_end = 0, gguf_data_start(whole, file)
    for place in (*range(4, 120), *range(header_end - 120, header_end)):
        file.write_bytes(whole[:place] + b"\xff" + whole[place + 1 :])
        try:
            for tensor in locate_network([file], "").values():
                assert tensor.values().shape == tensor.shape
        except Refused:
            refusals += 1
    assert refusals > 50


def gguf_data_start(content, file):
    (copy := file.with_name("copy.gguf")).write_bytes(content)
    return int(gguf.GGUFReader(copy).data_offset)


def test_another_alignment_is_followed(tmp_path):
    writer = gguf.GGUFWriter(file := tmp_path / "a.gguf", "flux")
    writer.add_custom_alignment(4096)
    writer.add_tensor("weight", WEIGHT)
    finish(writer)
    np.testing.assert_array_equal(locate_network([file], "")["weight"].values(), WEIGHT)


@pytest.mark.parametrize(
    "ending", ["-Q4_K_M.gguf", "-UD-IQ3_XXS.gguf", "_q8_0.gguf", "-F16.gguf", "_int8_convrot.sft"]
)
def test_the_format_in_a_name_does_not_hide_a_distilled_model(ending):
    assert is_plain_klein(f"flux-2-klein-4b{ending}")
    assert not is_plain_klein(f"flux-2-klein-base-4b{ending}")
    assert says_distilled(f"mine_turbo{ending}")
