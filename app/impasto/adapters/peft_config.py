"""Reads the alpha of adapters made with peft, which keeps it outside their tensors."""

import filecmp
import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import regex
from pydantic import AfterValidator, AliasChoices, BaseModel, Field, ValidationError

from impasto_system.documents import load_json
from impasto_system.errors import Refused

_CONFIG_FILE, _WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
# As diffusers and SimpleTuner write it, and as finetrainers does.
_HEADER_KEYS = ("lora_adapter_metadata", "lora_config")
# Marks of programs that keep the scale in the tensors: Impasto, kohya's scripts and ai-toolkit.
_SCALED_ALREADY = ("impasto_version", "ss_network_alpha", "ss_output_name", "training_info")
_PREFIX = re.compile(
    r"(?:base_model\.model\.)?(?:(transformer(?:_2)?|unet|diffusion_model|text_encoder(?:_\d)?)\.)?"
)
_PATTERN_SECONDS = 2
_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
# As in peft, a pattern matches the end of a layer's name, starting after any dot.
_Pattern = Annotated[str, AfterValidator(lambda key: regex.compile(rf"(.*\.)?({key})$").pattern)]


class _Scaling(BaseModel):
    """One network's settings, with peft's defaults. A pattern gives some layers another value."""

    r: _Positive = 8
    # peft's LoHa and LoKr configs call it `alpha`.
    alpha: _Positive = Field(default=8, validation_alias=AliasChoices("lora_alpha", "alpha"))
    use_rslora: bool | None = None
    rank_pattern: dict[_Pattern, _Positive] | None = None
    alpha_pattern: dict[_Pattern, _Positive] | None = None


@dataclass(frozen=True)
class PeftConfig:
    """The ranks and alphas that peft recorded. Layers are named as in the file."""

    # Where it was found: "header", or the config file's name.
    origin: str
    # By key prefix, such as `unet`. The entry "" applies to networks that have none.
    networks: dict[str, _Scaling]
    base_model: str

    def rank(self, layer: str) -> float | None:
        scaling, name = self._place(layer)
        return _matching(scaling.rank_pattern, name, scaling.r) if scaling else None

    def scale(self, layer: str, rank: int | None) -> float:
        """Return a layer's scale. `rank` is None for a full-matrix LoKr."""
        scaling, name = self._place(layer)
        if scaling is None:
            return 1
        size = rank or _matching(scaling.rank_pattern, name, scaling.r)
        alpha = _matching(scaling.alpha_pattern, name, scaling.alpha)
        return alpha / (math.sqrt(size) if scaling.use_rslora else size)

    def _place(self, layer: str) -> tuple[_Scaling | None, str]:
        """Return the settings of the layer's network, and its name in that network."""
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
    """Look in the header, then beside the file. `ranks` is for the layers that lack an alpha."""
    for key in _HEADER_KEYS:
        if key in metadata:
            return _parsed(metadata[key], "header", f"The entry {key} in the header of {path}")
    if "lora_alpha" in metadata:
        is_stabilised = metadata.get("use_rslora", "").lower() == "true"
        entry = json.dumps({"lora_alpha": metadata["lora_alpha"], "use_rslora": is_stabilised})
        return _parsed(entry, "header", f"The entry lora_alpha in the header of {path}")
    # Follow symlinks only as far as a config: those in the Hugging Face cache end at bare blobs.
    while path.is_symlink() and not path.with_name(_CONFIG_FILE).is_file():
        path = path.parent / path.readlink()
    file = path.with_name(_CONFIG_FILE)
    if not (file.is_file() and _may_own_config(path, metadata)):
        return None
    try:
        config = _parsed(file.read_bytes(), _CONFIG_FILE, str(file))
    except OSError as error:
        cause = f"Could not read {file}, which holds the adapter's alpha: {error.strerror}."
        raise Refused(cause, "Make it readable, then try again.") from error
    if all(rank in (None, config.rank(layer)) for layer, rank in ranks.items()):
        return config
    if path.name == _WEIGHTS_FILE:
        cause = f"{file} gives other ranks than {path.name} has, so its alpha is another adapter's."
        raise Refused(cause, "Put this adapter's own config there, or move that one away.")
    return None


def _may_own_config(path: Path, metadata: Mapping[str, str]) -> bool:
    """Tell whether the folder's config may describe this file, and not just a neighbour."""
    if not metadata.keys().isdisjoint(_SCALED_ALREADY):
        return False
    usual = path.with_name(_WEIGHTS_FILE)
    return path == usual or not usual.is_file() or filecmp.cmp(path, usual, shallow=False)


def _parsed(content: bytes | str, origin: str, what: str) -> PeftConfig:
    networks: dict[str, dict[str, Any]] = defaultdict(dict)
    try:
        document = load_json(content)
        for key, value in document.items():
            network, _, name = key.rpartition(".")
            networks[network][name] = value
        scalings = {name: _Scaling(**values) for name, values in networks.items()}
    except (ValueError, AttributeError, regex.error) as error:
        fault = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
        cause = f"{what} should give the adapter's alpha, but cannot be read: {fault}."
        raise Refused(cause, "Mend it, or download the adapter again.") from error
    return PeftConfig(origin, scalings, str(document.get("base_model_name_or_path") or ""))


def _matching(patterns: Mapping[str, float] | None, name: str, otherwise: float) -> float:
    try:
        for pattern, value in (patterns or {}).items():
            if regex.match(pattern, name, timeout=_PATTERN_SECONDS):
                return value
    except TimeoutError:
        cause = "A pattern in the adapter's alpha_pattern or rank_pattern takes too long to match."
        raise Refused(cause, "Name the layers plainly there.") from None
    return otherwise
