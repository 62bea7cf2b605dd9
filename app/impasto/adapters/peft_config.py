"""Reads the alpha of adapters made with peft, which keeps it outside their tensors."""

import filecmp
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import regex

from impasto_system.documents import load_json
from impasto_system.errors import Refused

CONFIG_FILE = "adapter_config.json"
_WEIGHTS_FILE = "adapter_model.safetensors"
# As diffusers and SimpleTuner write it, and as finetrainers does.
_HEADER_KEYS = ("lora_adapter_metadata", "lora_config")
# Marks of programs that keep the scale in the tensors: Impasto, kohya's scripts and ai-toolkit.
_SCALED_ALREADY = ("impasto_version", "ss_network_alpha", "ss_output_name", "training_info")
_PREFIX = re.compile(
    r"(?:base_model\.model\.)?(?:(transformer(?:_2)?|unet|diffusion_model|text_encoder(?:_\d)?)\.)?"
)
_PATTERN_SECONDS = 2
_Patterns = list[tuple["regex.Pattern[str]", float]]


@dataclass(frozen=True)
class _Scaling:
    """One network's settings. A pattern gives some of its layers another rank or alpha."""

    rank: float
    alpha: float
    is_rank_stabilised: bool
    ranks: _Patterns
    alphas: _Patterns

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Self:
        # LoHa and LoKr call it `alpha`. 8 is peft's default for both numbers.
        alpha = config.get("lora_alpha", config.get("alpha", 8))
        return cls(
            _positive(config.get("r", 8)),
            _positive(alpha),
            bool(config.get("use_rslora")),
            _patterns(config.get("rank_pattern")),
            _patterns(config.get("alpha_pattern")),
        )


@dataclass(frozen=True)
class PeftConfig:
    # Where it was found: "header", or the config file's name.
    origin: str
    # By the prefix of a network's keys. "" holds for any that has none of its own.
    networks: dict[str, _Scaling]
    base_model: str = ""

    def rank(self, layer: str) -> float | None:
        """Return the rank that the config gives a layer, which is named as in the file."""
        scaling, name = self._place(layer)
        return _matching(scaling.ranks, name, scaling.rank) if scaling else None

    def scale(self, layer: str, rank: int | None) -> float:
        """Return what the layer's change is multiplied by. A whole LoKr factor has no `rank`."""
        scaling, name = self._place(layer)
        if scaling is None:
            return 1
        size = rank or _matching(scaling.ranks, name, scaling.rank)
        alpha = _matching(scaling.alphas, name, scaling.alpha)
        return alpha / (math.sqrt(size) if scaling.is_rank_stabilised else size)

    def _place(self, layer: str) -> tuple[_Scaling | None, str]:
        prefix = _PREFIX.match(layer)
        assert prefix
        network = prefix[1] or "diffusion_model"
        # Converters for ComfyUI rename the denoiser's prefix, and leave the header as it was.
        names = ["transformer", "unet", ""] if network == "diffusion_model" else [network, ""]
        found = (self.networks[name] for name in names if name in self.networks)
        return next(found, None), layer[prefix.end() :]


def find_peft_config(
    path: Path, metadata: Mapping[str, str], ranks: Mapping[str, int | None]
) -> PeftConfig | None:
    """Look in the header, then beside the file. `ranks` has those of the layers without alpha."""
    if not ranks:
        return None
    for key in _HEADER_KEYS:
        if key in metadata:
            return _parsed(metadata[key], "header", f"The entry {key} in the header of {path}")
    if "lora_alpha" in metadata:
        is_stabilised = metadata.get("use_rslora", "").lower() == "true"
        entry = json.dumps({"lora_alpha": metadata["lora_alpha"], "use_rslora": is_stabilised})
        return _parsed(entry, "header", f"The entry lora_alpha in the header of {path}")
    # The Hugging Face cache links to nameless files, and a folder of LoRAs to a trainer's output.
    while path.is_symlink() and not path.with_name(CONFIG_FILE).is_file():
        path = path.parent / path.readlink()
    file = path.with_name(CONFIG_FILE)
    if not (file.is_file() and _may_own_config(path, metadata)):
        return None
    try:
        config = _parsed(file.read_bytes(), CONFIG_FILE, str(file))
    except OSError as error:
        cause = f"Could not read {file}, which holds the adapter's alpha: {error.strerror}."
        raise Refused(cause, "Make it readable, then try again.") from error
    if all(rank in (None, config.rank(layer)) for layer, rank in ranks.items()):
        return config
    if path.name == _WEIGHTS_FILE:
        raise Refused(
            f"{file} gives other ranks than {path.name} has, so its alpha is another adapter's.",
            "Put this adapter's own config there, or move that one away.",
        )
    return None


def _may_own_config(path: Path, metadata: Mapping[str, str]) -> bool:
    """A config does not describe every file in its folder, such as the one that we convert to."""
    if not metadata.keys().isdisjoint(_SCALED_ALREADY):
        return False
    usual = path.with_name(_WEIGHTS_FILE)
    return path == usual or not usual.is_file() or filecmp.cmp(path, usual, shallow=False)


def _parsed(content: bytes | str, origin: str, what: str) -> PeftConfig:
    try:
        document = load_json(content)
        networks: dict[str, dict[str, Any]] = {}
        for key, value in document.items():
            network, _, name = key.rpartition(".")
            networks.setdefault(network, {})[name] = value
        scalings = {name: _Scaling.of(values) for name, values in networks.items()}
        return PeftConfig(origin, scalings, str(document.get("base_model_name_or_path") or ""))
    except (ValueError, TypeError, AttributeError, regex.error) as error:
        raise Refused(
            f"{what} should give the adapter's alpha, but cannot be read: {error}.",
            "Mend it, or download the adapter again.",
        ) from error


def _patterns(table: Mapping[str, Any] | None) -> _Patterns:
    """As in peft, a key matches the end of a name, from the start of one of its parts."""
    return [
        (regex.compile(rf"(.*\.)?({key})$"), _positive(value))
        for key, value in (table or {}).items()
    ]


def _matching(patterns: _Patterns, name: str, otherwise: float) -> float:
    try:
        found = (value for each, value in patterns if each.match(name, timeout=_PATTERN_SECONDS))
        return next(found, otherwise)
    except TimeoutError:
        cause = "A pattern in the adapter's alpha_pattern or rank_pattern takes too long to match."
        raise Refused(cause, "Name the layers plainly there.") from None


def _positive(value: Any) -> float:
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{value!r} is not a positive number")
    return float(value)
