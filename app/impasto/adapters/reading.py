"""Reads an adapter file, ours or another trainer's, without torch."""

import contextlib
import re
import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from impasto.adapters.fused import diagonal_parts
from impasto.adapters.layer_names import plain_name
from impasto.adapters.peft_config import PeftConfig, find_peft_config
from impasto.adapters.shapes import change_shape, group_count, method_of, rank_of_whole
from impasto.adapters.writing import LOHA_KEYS, LOKR_KEYS
from impasto.models.tensors import Array, Arrays, read_header, read_tensors
from impasto_system.actions import action
from impasto_system.errors import Refused

# What trainers call each factor, beside the keys that we write for LoHa and LoKr.
_SPELLINGS = {
    "down": ("lora_down", "lora_A", "lora.down", "lora_linear_layer.down"),
    "up": ("lora_up", "lora_B", "lora.up", "lora_linear_layer.up"),
    "mix_up": ("lokr_w1_a",),
    "mix_down": ("lokr_w1_b",),
    "magnitude": ("dora_scale", "magnitude", "lora_magnitude_vector"),
    "alpha": ("alpha",),
}
_FACTORS = {key: factor for factor, keys in _SPELLINGS.items() for key in keys}
_FACTORS |= {key: factor for keys in (LOHA_KEYS, LOKR_KEYS) for factor, key in keys.items()}
_KEY = re.compile(
    rf"(.+?)\.({'|'.join(map(re.escape, _FACTORS))})(?:\.default(?:_\d+)?)?(?:\.weight)?"
)
# XLabs and early versions of diffusers keep the factors in an attention processor.
_IN_PROCESSOR = (
    (r"\.processor\.(qkv|proj)_lora1\.(down|up)\.", r".img_attn.\1.lora_\2."),
    (r"\.processor\.(qkv|proj)_lora2\.(down|up)\.", r".txt_attn.\1.lora_\2."),
    (r"\.processor\.qkv_lora\.(down|up)\.", r".linear1_qkv.lora_\1."),
    (r"\.processor\.proj_lora\.(down|up)\.", r".linear2.lora_\1."),
    (r"\.processor\.to_out_lora\.(down|up)\.", r".to_out.0.lora_\1."),
    (r"\.processor\.(to_[qkv])_lora\.(down|up)\.", r".\1.lora_\2."),
    (r"\.self_attn\.to_([qkv]|out)_lora\.(down|up)\.", r".self_attn.\1_proj.lora_\2."),
)
# Far beyond any trained value, and far enough below fp32's limit to be scaled.
_LARGEST_VALUE = 1e20
_LEAST_ALPHA, _GREATEST_ALPHA = 1e-6, 1e6
_USE_ANOTHER = "Use a plain LoRA, DoRA, LoHa or LoKr in a .safetensors file."


class NotAnAdapter(Refused):
    """A valid safetensors file that is not an adapter."""


@dataclass(frozen=True)
class AdapterFile:
    """An adapter as it was read, whatever form its file has."""

    path: Path
    method: str
    # The largest rank of any layer, and the commonest alpha among the layers of that rank.
    rank: int
    alpha: float
    factor: int | None
    # By `plain_name`, then by factor. In fp32, with each layer's own scale multiplied in.
    layers: dict[str, Arrays]
    metadata: dict[str, str]
    # Why Impasto cannot use it, worded to follow "holds".
    obstacle: str | None
    # Where the layers' scales came from, if not from their own tensors.
    config: PeftConfig | None
    # The tokens of the embeddings that are bundled with it. They change no weight.
    embeddings: tuple[str, ...]
    # ComfyUI's plain differences of weights and biases, by their keys in the file. In fp32.
    diffs: Arrays

    def without_diffs(self) -> Self:
        return replace(self, diffs={})

    def require_usable(self) -> None:
        if self.obstacle:
            raise Refused(f"{self.path} holds {self.obstacle}.", _USE_ANOTHER)
        if self.diffs:
            raise Refused(
                f"{self.path} holds tensors that Impasto cannot train, such as {min(self.diffs)}.",
                "It cannot draw with them or merge them either.",
                action("write a copy without them", "convert", self.path, "--no-diffs"),
            )


@np.errstate(over="ignore", invalid="ignore")
def read_adapter(path: Path) -> AdapterFile:
    metadata = _adapter_metadata(path)
    named, diffs, tokens, strangers = _sorted_tensors(path)
    try:
        layers, config = _with_alphas(named, path, metadata)
        rank, alpha = _rank_and_alpha(layers, metadata)
        for factors in layers.values():
            _multiply_scale_in(factors)
    except (KeyError, ValueError, TypeError, IndexError):
        raise Refused(f"{path} lacks part of some layers' factors.", _USE_ANOTHER) from None
    scaled = (values for each in (*layers.values(), diffs) for values in each.values())
    if not all(np.abs(values).max() < _LARGEST_VALUE for values in scaled):
        raise Refused(f"{path} holds values that are far too large.", "Use an earlier save of it.")
    methods = Counter(map(method_of, layers.values()))
    method = methods.most_common(1)[0][0]
    if strangers:
        obstacle = f"tensors that Impasto cannot train, such as {min(strangers)}"
    elif len(methods) > 1 or not method:
        obstacle = "a mixture of kinds of adapter"
    else:
        obstacle = next(filter(None, map(_fault, layers.values())), "")
    return AdapterFile(
        path=path,
        method=method,
        rank=rank,
        alpha=alpha,
        factor=_factor(layers) if method == "lokr" and not obstacle else None,
        layers=layers,
        metadata=metadata,
        obstacle=obstacle or None,
        config=config,
        embeddings=tuple(sorted(tokens)),
        diffs=diffs,
    )


def _sorted_tensors(path: Path) -> tuple[dict[str, Arrays], Arrays, set[str], list[str]]:
    """Return the factors by stored layer, the diffs, embeddings' tokens, and all other keys."""
    named: dict[str, Arrays] = defaultdict(dict)
    strangers, tokens, diffs = [], set(), {}
    for key, stored in read_tensors(path).items():
        if match := _KEY.fullmatch(_usual_key(key)):
            named[match[1]][_FACTORS[match[2]]] = _as_fp32(stored, path)
        elif key.endswith((".diff", ".diff_b")):
            # Speed LoRAs have many that are all zeros.
            if (values := _as_fp32(stored, path)).any():
                diffs[key] = values
        elif key.startswith("bundle_emb."):
            tokens.add(key.split(".")[1])
        else:
            strangers.append(key)
    return named, diffs, tokens, strangers


def _usual_key(key: str) -> str:
    if "_lora" in key:
        for pattern, replacement in _IN_PROCESSOR:
            key = re.sub(pattern, replacement, key)
    return key


def _with_alphas(
    named: dict[str, Arrays], path: Path, metadata: dict[str, str]
) -> tuple[dict[str, Arrays], PeftConfig | None]:
    """Return the layers by `plain_name`, taking missing alphas from a peft config, if any."""
    layers: dict[str, Arrays] = defaultdict(dict)
    for name, factors in named.items():
        layers[plain_name(name)] |= factors
    ranks = {
        name: len(factors["down"]) if "down" in factors else None
        for name, factors in named.items()
        if "alpha" not in layers[plain_name(name)]
    }
    if not ranks or not (config := find_peft_config(path, metadata, ranks)):
        return dict(layers), None
    for name, rank in ranks.items():
        factors, scale = layers[plain_name(name)], config.scale(name, rank)
        if rank:
            factors["alpha"] = np.array(scale * rank)
        else:
            factors["whole"] = factors["whole"] * np.float32(scale)
    return dict(layers), config


def _adapter_metadata(path: Path) -> dict[str, str]:
    """Return the metadata, checking from the header alone: a whole model might not fit in RAM."""
    if path.is_dir():
        raise Refused(f"{path} is a folder.", "Name one of the .safetensors files in it.")
    if not path.is_file():
        raise Refused(f"There is no file {path}.", "Check the path.")
    header = read_header(path)
    if "impasto_format" in header.metadata:
        export = action("make an adapter of it", "export", path.parent.parent)
        raise NotAnAdapter(f"{path} is a run's checkpoint.", "", export)
    keys = list(header.tensors)
    usual = (key for key in map(_usual_key, keys) if re.search(r"\.(lora[_.]|hada_|lokr_)", key))
    if not any(map(_KEY.fullmatch, usual)):
        if key := next((key for key in keys if re.search(r"(?<![a-z])lora(?![a-z])", key)), None):
            cause = f"{path} is a LoRA in a form that Impasto does not read, with names like {key}."
            raise Refused(cause, "Use it with the program that made it.")
        cause = f"{path} is not an adapter: a model or an embedding, perhaps."
        raise NotAnAdapter(cause, _USE_ANOTHER)
    return header.metadata


def _as_fp32(values: Array, path: Path) -> Array:
    if values.itemsize == 1:
        cause = f"{path} holds numbers of the type {values.dtype}."
        raise Refused(cause, "Use a copy in fp16, bf16 or fp32.")
    if not values.size:
        raise Refused(f"{path} holds an empty tensor.", _USE_ANOTHER)
    if not np.isfinite(values).all():
        raise Refused(f"{path} holds values that are not finite.", "Use an earlier save of it.")
    return values.astype(np.float32)


def _rank_and_alpha(layers: dict[str, Arrays], metadata: dict[str, str]) -> tuple[int, float]:
    """Return the largest rank, and the commonest alpha of the layers that have it."""
    if "impasto_alpha" in metadata:
        # A layer that we joined from three counts with the rank that each had.
        fused = (name for name in layers if name.endswith((".qkv", ".qkv_proj")))
        joined = {name: diagonal_parts(layers[name]) for name in fused}
        layers = layers | {name: parts[0] for name, parts in joined.items() if parts}
    if factored := [factors for factors in layers.values() if "whole" not in factors]:
        rank = max(len(factors["down"]) for factors in factored)
        largest = [factors for factors in factored if len(factors["down"]) == rank]
        alphas = [factors["alpha"].item() if "alpha" in factors else rank for factors in largest]
        alpha = statistics.mode(alphas)
    else:
        alpha = rank = max(rank_of_whole(factors["whole"].shape) for factors in layers.values())
    # Our metadata has what the tensors cannot show: a folded alpha, and a full-matrix LoKr's rank.
    with contextlib.suppress(KeyError, ValueError):
        alpha = float(metadata["impasto_alpha"])
        rank = rank if factored else max(rank, int(metadata["ss_network_dim"]))
    return rank, float(alpha if _LEAST_ALPHA <= alpha <= _GREATEST_ALPHA else rank)


def _multiply_scale_in(factors: Arrays) -> None:
    """Fold a layer's alpha into its factors, and multiply out a factored `mix`."""
    inner = factors.get("down", factors.get("mix_down"))
    alpha = factors.pop("alpha", None)
    if "mix_down" in factors:
        factors["mix"] = factors.pop("mix_up") @ factors.pop("mix_down")
    scale = 1 if inner is None or alpha is None else alpha.item() / len(inner)
    scaled = "whole" if "whole" in factors else "up"
    factors[scaled] = factors[scaled] * np.float32(scale)


def _fault(factors: Arrays) -> str:
    """Say what keeps a layer from being reproduced, if anything does."""
    if "magnitude" in factors and factors["magnitude"].shape[:1] != (1,):
        return "DoRA magnitudes of the weights' rows, and Impasto trains those of their columns"
    pairs = [
        {"up": factors[up], "down": factors[down]}
        for up, down in (("up", "down"), ("mask_up", "mask_down"))
        if up in factors
    ]
    fits = (
        all(value.ndim >= 2 for value in factors.values())
        and all(pair["up"].shape[1] == len(pair["down"]) for pair in pairs)
        and len(set(map(change_shape, pairs))) <= 1
    )
    return "" if fits else "factors that do not fit each other"


def _factor(layers: dict[str, Arrays]) -> int | None:
    """Find the `adapter.factor` that splits the layers as this LoKr does."""
    splits = set()
    for factors in layers.values():
        rows = len(factors["whole" if "whole" in factors else "up"])
        columns = factors["whole" if "whole" in factors else "down"].shape[1]
        splits |= set(zip(factors["mix"].shape, (rows, columns), strict=False))
    # Take the best match, since none may fit all: a convolution's columns include its kernel.
    return max(
        [None, *sorted({groups for groups, _ in splits if groups > 1})],
        key=lambda most: sum(group_count(n * size, most) == n for n, size in splits),
    )
