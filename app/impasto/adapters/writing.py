"""The keys, scales and header with which an adapter is written."""

import hashlib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from impasto import __version__
from impasto.models.specs import AdapterForm, family_spec
from impasto.models.tensors import Arrays, read_header
from impasto_system.errors import Refused
from impasto_system.files import write_atomically

KINDS = {"lora": "LoRA", "dora": "DoRA", "loha": "LoHa", "lokr": "LoKr"}
# The entries of `describe_adapter` that name a family. ModelSpec has no header without one.
FAMILY_KEYS = (
    "modelspec.sai_model_spec",
    "modelspec.architecture",
    "modelspec.implementation",
    "ss_base_model_version",
)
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
# Not every ending, since a folder may be called wan2.2 or styles.old.
_OTHER_FORMATS = re.compile(r"\.(ckpt|pth?|bin|pkl|gguf|onnx|sft|st|zip|lora|sa[fv]e\w+)", re.I)


def layer_tensors(name: str, factors: Arrays, rank: int, alpha: float, form: AdapterForm) -> Arrays:
    """One layer, whose change is scaled by `alpha / rank`."""
    keys = _LORA_KEYS[form]
    if "mix" in factors or "mask_up" in factors:
        keys = LOKR_KEYS if "mix" in factors else LOHA_KEYS
        # These are multiplied as matrices, even for a convolution.
        factors = {k: v if k == "whole" else v.reshape(len(v), -1) for k, v in factors.items()}
    tensors = {keys[factor]: value for factor, value in factors.items()}
    if form == "kohya" and "whole" not in factors:
        tensors["alpha"] = np.array(alpha, np.float32)
    else:
        # Loaders disagree about alpha in the folded form, and ignore it beside a whole factor.
        scaled = keys["whole" if "whole" in factors else "up"]
        tensors[scaled] = tensors[scaled] * np.float32(alpha / rank)
    prefix = "lora_" + name.replace(".", "_") if form == "kohya" else name
    return {f"{prefix}.{key}": value for key, value in tensors.items()}


def describe_adapter(family: str, method: str, rank: int, alpha: float) -> dict[str, Any]:
    export, is_embedding = family_spec(family).export, method == "embedding"
    kind = "textual-inversion" if is_embedding else "lora"
    values: dict[str, Any] = {
        "format": "pt",
        "impasto_version": __version__,
        "modelspec.sai_model_spec": "1.0.0",
        "modelspec.architecture": f"{export.architecture}/{kind}",
        "modelspec.implementation": export.implementation,
        "ss_base_model_version": export.base_version,
    }
    if is_embedding:
        return values
    arguments = {"algo": "lora", "dora_wd": True} if method == "dora" else {"algo": method}
    return values | {
        "ss_network_module": "networks.lora" if method == "lora" else "lycoris.kohya",
        "ss_network_args": None if method == "lora" else json.dumps(arguments),
        "ss_network_dim": rank,
        "ss_network_alpha": alpha if export.form == "kohya" else rank,
        # Even where it is multiplied in, so that training can go on with it.
        "impasto_alpha": alpha,
    }


def describe_triggers(triggers: Sequence[str]) -> dict[str, str]:
    """Give them as ModelSpec does, and as tags, which is where some programs look."""
    if not triggers:
        return {}
    return {
        "modelspec.trigger_phrase": ", ".join(triggers),
        "ss_tag_frequency": json.dumps({f"1_{word}": {word: 1} for word in triggers}),
    }


def file_to_write(wish: Path, usual_name: str) -> Path:
    """`wish` names a .safetensors file, or a folder for a file of the usual name."""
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
    tensors = _in_type(tensors, dtype)
    write_atomically(path, safetensors.numpy.save(tensors, metadata | _hashes(tensors)))


def holds_adapter(path: Path, tensors: Arrays) -> bool:
    """Tell whether `write_adapter` wrote these tensors to this file, in either type."""
    if not path.is_file():
        return False
    try:
        metadata = read_header(path).metadata
    except Refused:
        return False
    hashes = (_hashes(_in_type(tensors, dtype)) for dtype in ("fp16", "fp32"))
    return any(each.items() <= metadata.items() for each in hashes)


def _in_type(tensors: Arrays, dtype: str) -> Arrays:
    # Values past fp16's range would become infinite, so such a file stays in fp32.
    largest = max(float(np.abs(tensor).max()) for tensor in tensors.values())
    if dtype != "fp16" or largest >= float(np.finfo(np.float16).max):
        return tensors
    return {
        key: tensor if _needs_fp32(key) else tensor.astype(np.float16)
        for key, tensor in tensors.items()
    }


def _needs_fp32(key: str) -> bool:
    """A magnitude's rounding falls on the whole weight, and not just on its change."""
    return key.endswith((".alpha", ".dora_scale"))


def _hashes(tensors: Arrays) -> dict[str, str]:
    content = memoryview(safetensors.numpy.save(tensors))
    digest = hashlib.sha256(content[8 + int.from_bytes(content[:8], "little") :]).hexdigest()
    return {"modelspec.hash_sha256": f"0x{digest}", "sshs_model_hash": digest}


def exported_files(path: Path, experts: Sequence[str]) -> dict[str, Path]:
    """By expert. Each has its own file, named after `path`; a model with none has just that."""
    return {name: path.with_stem(f"{path.stem}-{name}") for name in experts} or {"": path}
