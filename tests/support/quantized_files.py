"""Rewrites a small safetensors file in a quantized form, and gives the values that it then holds.

The values are worked out here from the codes, with none of the product's decoders.
"""

import json
import re

import gguf
import ml_dtypes
import numpy as np
from safetensors.numpy import load_file

from impasto.models.tensors import write_tensors

E4M3, E2M1 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn
COMFY_FORMS = ("int8", "int8-whole", "int8-rotated", "nvfp4", "nvfp4-awq", "mxfp8", "fp8-rows")
ROTATION = 16
_LLAMA_CPP = {
    "t5encoder": (gguf.MODEL_ARCH.T5ENCODER, r"encoder\.embed_tokens"),
    "qwen3": (gguf.MODEL_ARCH.QWEN3, "$^"),
    "qwen2vl": (gguf.MODEL_ARCH.QWEN2VL, "visual"),
    "qwen3vl": (gguf.MODEL_ARCH.QWEN3VL, "visual"),
}


def quantize(file, *forms, in_metadata=False):
    """Give a file's matrices these forms in turn. Returns it, and a fp32 copy of its values."""
    stored, values, descriptions = {}, load_file(file), {}
    matrices = [n for n, t in sorted(values.items()) if n.endswith(".weight") and t.ndim == 2]
    matrices = [name for name in matrices if values[name].shape[1] % 16 == 0]
    for number, name in enumerate(matrices):
        form, layer = forms[number % len(forms)], name.removesuffix(".weight")
        if form != "mxfp8" or values[name].shape[1] % 32 == 0:
            tensors, descriptions[layer], values[name] = comfy_layer(values[name], form)
            stored |= {f"{layer}.{own}": tensor for own, tensor in tensors.items()}
    metadata = {"_quantization_metadata": json.dumps({"layers": descriptions})}
    if not in_metadata:
        metadata = {}
        for layer, description in descriptions.items():
            stored[f"{layer}.comfy_quant"] = as_bytes(description)
    write_tensors(file, values | stored, metadata)
    return file, values


def as_bytes(description):
    return np.frombuffer(json.dumps(description).encode(), np.uint8)


def comfy_layer(weight, form):
    """Returns the layer's tensors, its description, and the values that they stand for."""
    if form.startswith("int8"):
        return _int8(weight, form)
    if form.startswith("nvfp4"):
        return _nvfp4(weight, form)
    if form == "mxfp8":
        groups = weight.reshape(len(weight), -1, 32)
        scales = 2 ** np.ceil(np.log2(_peaks(groups, -1) / 448))
        codes = (groups / scales).astype(E4M3)
        tiled = _tiled(scales[..., 0].astype(ml_dtypes.float8_e8m0fnu))
        tensors = {"weight": codes.reshape(weight.shape), "weight_scale": tiled}
        return tensors, {"format": form}, (codes.astype("f4") * scales).reshape(weight.shape)
    scale = _peaks(weight, 1) / 448 if form == "fp8-rows" else _peaks(weight, None)[0, 0] / 448
    codes = (weight / scale).astype(E4M3)
    tensors = {"weight": codes, "weight_scale": np.asarray(scale)}
    return tensors, {"format": "float8_e4m3fn"}, codes.astype("f4") * scale


def _int8(weight, form):
    description, rotation = {"format": "int8_tensorwise"}, np.eye(ROTATION, dtype="f4")
    if form == "int8-rotated":
        four = np.array([[1, 1, 1, -1], [1, 1, -1, 1], [1, -1, 1, 1], [-1, 1, 1, 1]], "f4")
        rotation = np.kron(four, four) / 4
        description |= {"convrot": True, "convrot_groupsize": ROTATION}

    def rotated(matrix):
        return (matrix.reshape(-1, ROTATION) @ rotation).reshape(matrix.shape)

    weight = rotated(weight)
    scale = (_peaks(weight, None)[0, 0] if form == "int8-whole" else _peaks(weight, 1)) / 127
    codes = np.round(weight / scale).astype(np.int8)
    return {"weight": codes, "weight_scale": np.asarray(scale)}, description, rotated(codes * scale)


def _nvfp4(weight, form):
    inputs = np.linspace(0.5, 2, weight.shape[1], dtype="f4") if form == "nvfp4-awq" else 1
    groups = (weight / inputs).reshape(len(weight), -1, 16)
    whole = _peaks(groups, None).item() / (6 * 448) * np.float32(1)
    scales = (_peaks(groups, -1) / 6 / whole).clip(2**-6).astype(E4M3)
    total = scales.astype("f4") * whole
    codes = (groups / total).clip(-6, 6).astype(E2M1)
    nibbles = codes.view(np.uint8).reshape(weight.shape)
    tensors = {
        "weight": nibbles[:, ::2] << 4 | nibbles[:, 1::2],
        "weight_scale": _tiled(scales[..., 0]),
        "weight_scale_2": np.asarray(whole, "f4"),
    } | ({"pre_quant_scale": inputs} if form == "nvfp4-awq" else {})
    values = (codes.astype("f4") * total).reshape(weight.shape) * inputs
    return tensors, {"format": "nvfp4"}, values


def _peaks(values, axis):
    return np.abs(values).max(axis, keepdims=True).clip(1e-8)


def _tiled(scales):
    """Place each scale by the formula in cuBLAS's manual."""
    rows, columns = -(-scales.shape[0] // 128) * 128, -(-scales.shape[1] // 4) * 4
    row, column = np.indices(scales.shape)
    tile = row // 128 * (columns // 4) + column // 4
    tiled = np.zeros(rows * columns, scales.dtype)
    tiled[tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4] = scales
    return tiled.reshape(rows, columns)


def to_gguf(file, *kinds, architecture="flux"):
    """Replace a file by a GGUF file. Returns that, and its values under the first one's names.

    A text encoder gets llama.cpp's names, from the library's own table.
    """
    values, path = load_file(file), file.with_suffix(".gguf")
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_token_list([f"token {number}" for number in range(99)])
    writer.add_token_scores([0.5] * 99)
    for number, (name, weight) in enumerate(sorted(values.items())):
        if (theirs := _llama_cpp_name(name, architecture)) is None:
            continue
        kind = gguf.GGMLQuantizationType[kinds[number % len(kinds)]]
        block = gguf.GGML_QUANT_SIZES[kind][0]
        if weight.ndim < 2 or weight.size % (6 * block if weight.shape[-1] % block else block):
            writer.add_tensor(theirs, weight)
            continue
        if weight.shape[-1] % block:
            writer.add_array(f"comfy.gguf.orig_shape.{theirs}", weight.shape)
        codes = gguf.quantize(
            weight.reshape(-1, block) if weight.shape[-1] % block else weight, kind
        )
        writer.add_tensor(theirs, codes, raw_dtype=kind)
        values[name] = gguf.dequantize(codes, kind).reshape(weight.shape)
    finish(writer)
    file.unlink()
    return path, values


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def random_blocks(kind, rows, width):
    """Any bytes are a block, if its scales are finite. The library cannot write the K types."""
    kind = gguf.GGMLQuantizationType[kind]
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    count = rows * width // weights
    blocks = np.random.default_rng(0).integers(0, 256, (64 * count, size), np.uint8)
    with np.errstate(all="ignore"):
        peaks = np.abs(gguf.dequantize(blocks, kind)).max(1)
    blocks = blocks[(peaks > 0.5) & (peaks < 1000)][:count].reshape(rows, -1)
    return blocks, gguf.dequantize(blocks, kind)


def _llama_cpp_name(name, architecture):
    if architecture not in _LLAMA_CPP:
        return name
    arch, left_out = _LLAMA_CPP[architecture]
    if re.search(left_out, name):
        return None
    name = re.sub(r"^(model\.)?language_model\.|^(?=layers|norm|embed_tokens)", "model.", name)
    theirs = gguf.get_tensor_name_map(arch, 64).get_name(name, (".weight", ".bias"))
    assert theirs, name
    return theirs
