"""Writes an adapter file: its name, its keys and scales, and its hashes."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from impasto.models.specs import AdapterForm
from impasto.models.tensors import Arrays, read_header, write_tensors
from impasto_system.errors import Refused

_LORA_KEYS = {
    "kohya": {"down": "lora_down.weight", "up": "lora_up.weight", "magnitude": "dora_scale"},
    "folded": {"down": "lora_A.weight", "up": "lora_B.weight", "magnitude": "dora_scale"},
}
LOHA_KEYS = {
    "up": "hada_w1_a",
    "down": "hada_w1_b",
    "mask_up": "hada_w2_a",
    "mask_down": "hada_w2_b",
}
LOKR_KEYS = {"mix": "lokr_w1", "whole": "lokr_w2", "up": "lokr_w2_a", "down": "lokr_w2_b"}
# Only these suffixes mark a file, since a folder may be called wan2.2 or styles.old.
_OTHER_FORMATS = re.compile(r"\.(ckpt|pth?|bin|pkl|gguf|onnx|sft|st|zip|lora|sa[fv]e\w+)", re.I)


def layer_tensors(name: str, factors: Arrays, rank: int, alpha: float, form: AdapterForm) -> Arrays:
    """Return the stored tensors of one layer, whose change is scaled by `alpha / rank`."""
    keys = _LORA_KEYS[form]
    if "mix" in factors or "mask_up" in factors:
        keys = LOKR_KEYS if "mix" in factors else LOHA_KEYS
        # LoHa and LoKr factors are stored as matrices, even for a convolution.
        factors = {k: v if k == "whole" else v.reshape(len(v), -1) for k, v in factors.items()}
    tensors = {keys[factor]: value for factor, value in factors.items()}
    if form == "kohya" and "whole" not in factors:
        tensors["alpha"] = np.array(alpha, np.float32)
    else:
        # Loaders disagree about alpha in the folded form, and ignore it for a full-matrix LoKr.
        scaled = keys["whole" if "whole" in factors else "up"]
        tensors[scaled] = tensors[scaled] * np.float32(alpha / rank)
    prefix = kohya_name(name) if form == "kohya" else name
    return {f"{prefix}.{key}": value for key, value in tensors.items()}


def kohya_name(name: str) -> str:
    return "lora_" + name.replace(".", "_")


def file_to_write(wish: Path, usual_name: str) -> Path:
    """Return `wish` if it names a .safetensors file, or else `usual_name` in that folder."""
    wish = wish.expanduser().absolute()
    if wish.suffix.lower() == ".safetensors":
        return wish
    if wish.is_file() or (_OTHER_FORMATS.fullmatch(wish.suffix) and not wish.is_dir()):
        raise Refused(
            f"Impasto writes only .safetensors files, and {wish.name} is not one.",
            f"Name the file {wish.stem}.safetensors, or name a folder.",
        )
    return wish / usual_name


def write_adapter(path: Path, tensors: Arrays, metadata: dict[str, str], dtype: str) -> None:
    tensors = _in_file_order(_in_dtype(tensors, dtype))
    write_tensors(path, tensors, metadata | _hashes(tensors))


def holds_adapter(path: Path, tensors: Arrays) -> bool:
    """Tell whether `write_adapter` wrote these tensors to this file, in either dtype."""
    if not path.is_file():
        return False
    try:
        metadata = read_header(path).metadata
    except Refused:
        return False
    hashes = (_hashes(_in_dtype(tensors, dtype)) for dtype in ("fp16", "fp32"))
    return any(each.items() <= metadata.items() for each in hashes)


def _in_dtype(tensors: Arrays, dtype: str) -> Arrays:
    # Values past fp16's range would become infinite, so such a file stays in fp32.
    largest = max(float(np.abs(tensor).max()) for tensor in tensors.values())
    if dtype != "fp16" or largest >= float(np.finfo(np.float16).max):
        return tensors
    # DoRA magnitudes stay in fp32: rounding them would alter the whole weight, not just the delta.
    return {
        key: tensor if key.endswith((".alpha", ".dora_scale")) else tensor.astype(np.float16)
        for key, tensor in tensors.items()
    }


def _in_file_order(tensors: Arrays) -> Arrays:
    """Sort as the safetensors library does: the widest first, and then by name."""
    return dict(sorted(tensors.items(), key=lambda item: (-item[1].itemsize, item[0])))


def _hashes(tensors: Arrays) -> dict[str, str]:
    """Hash all of the file that follows its header."""
    content = hashlib.sha256()
    for tensor in _in_file_order(tensors).values():
        content.update(tensor.tobytes())
    digest = content.hexdigest()
    return {"modelspec.hash_sha256": f"0x{digest}", "sshs_model_hash": digest}


def exported_files(path: Path, experts: Sequence[str]) -> dict[str, Path]:
    """Return each expert's export path. A model without experts gets `path`, under the key ""."""
    return {name: path.with_stem(f"{path.stem}-{name}") for name in experts} or {"": path}
