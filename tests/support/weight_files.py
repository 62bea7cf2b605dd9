"""Small safetensors files, written without the checks of any library."""

import math

import numpy as np

from tests.support.mutations import as_json

PLAIN, FUSED = "lora_unet_single_blocks_0_linear2", "lora_unet_double_blocks_0_img_attn_qkv"
FUSED_WITH_MLP = "lora_unet_single_blocks_0_linear1"
LORA = {"lora_down.weight": [2, 6], "lora_up.weight": [12, 2], "alpha": []}
LOHA = {"hada_w1_a": [12, 2], "hada_w1_b": [2, 6], "hada_w2_a": [12, 2], "hada_w2_b": [2, 6]}
LOKR = {"lokr_w1_a": [2, 1], "lokr_w1_b": [1, 2], "lokr_w2_a": [6, 2], "lokr_w2_b": [2, 3]}


def layer(name, factors):
    return {f"{name}.{key}": shape for key, shape in factors.items()}


ABOUT = {
    "step": 1,
    "family": "flux1",
    "rank": 2,
    "alpha": 2,
    "prediction": "flow",
    "export_names": {"a": "transformer.a"},
    "triggers": ["fox"],
    "pictures": 3,
    "data_fingerprint": "0",
    "validation_loss": 0.5,
    "method": "lora",
    "experts": [],
}


def parts_of(shapes, metadata=None, value=1.0):
    """A file's header and its data."""
    header, end = {"__metadata__": metadata or {}}, 0
    for name, shape in shapes.items():
        start, end = end, end + 4 * math.prod(shape)
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}
    return header, np.full(end // 4, value, "<f4").tobytes()


def joined(header, data):
    text = as_json(header).encode()
    return len(text).to_bytes(8, "little") + text + data
