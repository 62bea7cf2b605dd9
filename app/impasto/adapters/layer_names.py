"""A family's layers by name: in diffusers, in our exports, and in other trainers' files."""

import functools
import itertools
import re
from collections.abc import Iterable

from impasto.models.key_map import KeyMap
from impasto.models.layouts import Layout, layouts
from impasto.models.specs import Config, FamilySpec, Patterns, blueprint_config, family_specs
from impasto.settings.values import as_list
from impasto_system.errors import Refused

# Anima's conditioner is a part of its denoiser as published, and a component in diffusers.
ANIMA_CONDITIONER = "llm_adapter."
_DENOISER_PREFIX = re.compile(
    r"lora_(unet|transformer)_|lycoris_"
    r"|(base_model\.model\.|model\.|pipe\.dit\.)?((transformer|unet|diffusion_model)\.)?"
)
_TEXT = re.compile(r"(?:lora_te(\d?)_|te(\d?)\.|text_encoder_?(\d?)\.)(.*)")
_COMFYUI_TEXT = re.compile(r"text_encoders\.(?:(\w+)\.)?transformer\.(.*)")
# ComfyUI's names for the text encoders that other trainers give the number 2.
_SECOND_ENCODERS = ("clip_g", "t5xxl")
_TEXT_ENCODER_WORDS = "text_model text_projection o_proj gate_proj up_proj down_proj wi_0 wi_1"
_MOST_BLOCKS = 200


class LayerNames:
    """The layers that a family's adapters may have, and their names in each convention."""

    def __init__(self, spec: FamilySpec, config: Config) -> None:
        self.spec, foreign = spec, spec.foreign
        # Without a layout, the key map changes no name.
        layout = layouts().get(spec.name) or Layout(name=spec.name, has=(), sizes={})
        self.keys = KeyMap(layout, config)
        self.patterns = [*spec.adapted_layers, *foreign.other_layers]
        self.patterns += itertools.chain(*foreign.kinds.values())
        self._any_layer = re.compile("|".join(self.patterns))

    def is_adapted(self, layer: str) -> bool:
        return bool(re.fullmatch("|".join(self.spec.adapted_layers), layer))

    def has(self, layer: str) -> bool:
        """Tell whether any trainer's adapter may have that layer of the denoiser."""
        return bool(self._any_layer.fullmatch(layer))

    def has_text(self, layer: str) -> bool:
        return bool(re.fullmatch(self.spec.foreign.text_layers, layer))

    def in_diffusers(self, name: str) -> list[str]:
        """Map a `plain_name` to diffusers' names. A fused layer has several, in row order."""
        return [name] if is_text_layer(name) or self.has(name) else self.keys.ours(name)

    def as_published(self, layer: str) -> str:
        return self.keys.theirs(layer)[0]

    def in_export(self, layer: str) -> str:
        export = self.spec.export
        return f"{export.prefix}.{self.as_published(layer) if export.original_names else layer}"


@functools.cache
def layer_names(family: str) -> LayerNames:
    """Return the layer names of the family's published architecture."""
    spec = family_specs()[family]
    return LayerNames(spec, blueprint_config(spec, "full", spec.components.denoiser))


def adapted_layers(spec: FamilySpec, config: Config | None = None) -> list[str]:
    """Expand the spec's `adapted_layers` to names, for `config` or else the published model."""
    return expand_patterns(spec.adapted_layers, spec, config)


def expand_patterns(
    patterns: Patterns, spec: FamilySpec, config: Config | None = None
) -> list[str]:
    """List the names that the patterns match, as if every block had every layer.

    Only a layout tells how many blocks there are, so a family without one lists none.
    """
    if spec.name not in layouts():
        return []
    keys = layer_names(spec.name).keys
    depth_keys = {keys.ours(stack)[0]: key for key, stack in keys.layout.counts.items()}
    depth_keys |= keys.layout.equally_deep
    whole_config = blueprint_config(spec, "full", spec.components.denoiser) | (config or {})

    def names(pattern: str) -> list[str]:
        options: Iterable[object]
        if gap := re.search(r"\(([^()]*)\)", pattern):
            options = gap[1].split("|")
        elif gap := re.search(r"\\d\+", pattern):
            options = _block_numbers(pattern[: gap.start()], depth_keys, whole_config)
        else:
            return [pattern]
        before, after = pattern[: gap.start()], pattern[gap.end() :]
        return [name for option in options for name in names(f"{before}{option}{after}")]

    return [name for pattern in patterns for name in names(pattern.replace(r"\.", "."))]


def _block_numbers(path: str, depth_keys: dict[str, str], config: Config) -> Iterable[int]:
    """List the numbers that can follow `path`, which ends with a stack's name and a dot."""
    stack = path.split(".")[-2]
    if stack in ("down_blocks", "up_blocks"):
        kinds = as_list(config[f"{stack.removesuffix('s')}_types"]) or []
        return [level for level, kind in enumerate(kinds) if "Attn" in str(kind)]
    if stack == "attentions":
        depth = _depth(config, "layers_per_block")
        return range({"down_blocks": depth, "up_blocks": depth + 1}.get(path.split(".")[0], 1))
    return range(_depth(config, depth_keys.get(stack, "transformer_layers_per_block")))


def _depth(config: Config, key: str) -> int:
    """Return a number of blocks, or the greatest if each level of a UNet has its own."""
    depths: list[int] = as_list(config.get(key, 1)) or []
    if not depths or not all(type(n) is int and 0 <= n <= _MOST_BLOCKS for n in depths):
        cause = f"The model's config is damaged: {key} is {config[key]!r}."
        raise Refused(cause, "Download or copy the model again, whole.")
    return max(depths)


def is_text_layer(name: str) -> bool:
    return bool(re.match(r"te\d\.", name))


def plain_name(stored: str) -> str:
    """Normalise a layer's name: dots, no prefix, and `te1.`, `te2.`... for text encoders."""
    if text := _COMFYUI_TEXT.fullmatch(stored):
        stored = f"te{2 if text[1] in _SECOND_ENCODERS else 1}.{text[2]}"
    if text := _TEXT.fullmatch(stored):
        # transformers has this part of the path in some versions and classes only.
        path = re.sub(r"^(text_model\.|(model\.)?(language_model\.)?)", "", _dotted(text[4]))
        return f"te{text[1] or text[2] or text[3] or 1}.{path}"
    stored = re.sub(r"^text_conditioner\.", ANIMA_CONDITIONER, stored)
    return _dotted(_DENOISER_PREFIX.sub("", stored, count=1))


def _dotted(name: str) -> str:
    """Restore the dots that kohya's form turns into underscores."""
    return name if "." in name else ".".join(_word().findall(name))


@functools.cache
def _word() -> re.Pattern[str]:
    """Build a regex for one part of a name: the longest known part, or up to an underscore."""
    texts = [_TEXT_ENCODER_WORDS]
    for names in map(layer_names, family_specs()):
        texts += [*names.patterns, *names.keys.spellings()]
    words = set(re.findall(r"[^\W_]+(?:_[^\W_]+)+", " ".join(texts)))
    known = "|".join(sorted(words, key=len, reverse=True))
    # FLUX.3's `attn_out` must not be read into another family's `attn.out_proj`.
    return re.compile(rf"(?!attn_out_proj)(?:{known})(?=_|$)|[^_]+")
