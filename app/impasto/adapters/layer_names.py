"""A family's layers by name: in diffusers, in our exports, and in other trainers' files."""

import functools
import re
from collections.abc import Iterable, Iterator

from impasto.models.key_map import KeyMap, denoiser_keys
from impasto.models.layouts import layouts
from impasto.models.specs import Config, FamilySpec, blueprint_config, family_specs
from impasto.settings.values import listed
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


def adapted_layers(spec: FamilySpec, config: Config | None = None) -> list[str]:
    """List the spec's `adapted_layers`, in a denoiser with that config or in the published one."""
    return list(spell_out(spec.adapted_layers, spec, config))


def spell_out(
    patterns: Iterable[str], spec: FamilySpec, config: Config | None = None
) -> Iterator[str]:
    """Yield the names that the patterns match, with some that only a few of the blocks have.

    Only a layout tells how many blocks there are, so a family without one yields none.
    """
    keys, config = published_keys(spec.name), _published_config(spec) | (config or {})
    depth_keys = {keys.ours(stack)[0]: key for key, stack in keys.layout.counts.items()}

    def names(pattern: str) -> Iterator[str]:
        options: Iterable[object]
        if gap := re.search(r"\(([^()]*)\)", pattern):
            options = gap[1].split("|")
        elif gap := re.search(r"\\d\+", pattern):
            options = _block_numbers(pattern[: gap.start()], depth_keys, config)
        else:
            yield pattern
            return
        for option in options:
            yield from names(f"{pattern[: gap.start()]}{option}{pattern[gap.end() :]}")

    if spec.name in layouts():
        for pattern in patterns:
            yield from names(pattern.replace(r"\.", "."))


def _block_numbers(path: str, depth_keys: dict[str, str], config: Config) -> Iterable[int]:
    """List the numbers that can follow `path`, which ends with a stack's name and a dot."""
    stack = path.split(".")[-2]
    if stack in ("down_blocks", "up_blocks"):
        kinds = listed(config[f"{stack.removesuffix('s')}_types"]) or []
        return [level for level, kind in enumerate(kinds) if "Attn" in str(kind)]
    if stack == "attentions":
        in_level = _depth(config, "layers_per_block") + path.startswith("up_blocks")
        return range(1 if path.startswith("mid_block") else in_level)
    return range(_depth(config, depth_keys.get(stack, "transformer_layers_per_block")))


def _depth(config: Config, key: str) -> int:
    """Return a number of blocks, or the greatest if each level of a UNet has its own."""
    depths: list[int] = listed(config.get(key, 1)) or []
    if not depths or not all(type(n) is int and 0 <= n <= _MOST_BLOCKS for n in depths):
        cause = f"The model's config is damaged: {key} is {config[key]!r}."
        raise Refused(cause, "Download or copy the model again, whole.")
    return max(depths)


def is_adapted(layer: str, spec: FamilySpec) -> bool:
    return bool(re.fullmatch("|".join(spec.adapted_layers), layer))


def has_layer(layer: str, spec: FamilySpec) -> bool:
    """Tell whether any trainer's adapter for the family may have that layer of the denoiser."""
    return bool(re.fullmatch(_any_layer(spec.name), layer))


def has_text_layer(layer: str, spec: FamilySpec) -> bool:
    return bool(re.fullmatch(spec.foreign.text_layers, layer))


def is_text_layer(name: str) -> bool:
    return bool(re.match(r"te\d\.", name))


def export_name(layer: str, spec: FamilySpec, keys: KeyMap) -> str:
    """Name a layer of the denoiser as our adapter files do."""
    return f"{spec.export.prefix}.{keys.theirs(layer)[0] if spec.export.original_names else layer}"


def plain_name(stored: str) -> str:
    """Give a file's layer dots and no prefix. A text encoder's begins `te1.`, `te2.` and so on."""
    if text := _COMFYUI_TEXT.fullmatch(stored):
        stored = f"te{2 if text[1] in _SECOND_ENCODERS else 1}.{text[2]}"
    if text := _TEXT.fullmatch(stored):
        # transformers has this part of the path in some versions and classes only.
        path = re.sub(r"^(text_model\.|(model\.)?(language_model\.)?)", "", _dotted(text[4]))
        return f"te{text[1] or text[2] or text[3] or 1}.{path}"
    stored = re.sub(r"^text_conditioner\.", ANIMA_CONDITIONER, stored)
    return _dotted(_DENOISER_PREFIX.sub("", stored, count=1))


def diffusers_names(name: str, spec: FamilySpec) -> list[str]:
    """Translate a `plain_name`. A fused layer has several names, in the order of its rows."""
    if is_text_layer(name) or has_layer(name, spec):
        return [name]
    return published_keys(spec.name).ours(name)


@functools.cache
def published_keys(family: str) -> KeyMap:
    spec = family_specs()[family]
    return denoiser_keys(spec, _published_config(spec))


def _published_config(spec: FamilySpec) -> Config:
    return blueprint_config(spec, "full", spec.components.denoiser)


@functools.cache
def _any_layer(family: str) -> str:
    spec = family_specs()[family]
    groups = (spec.adapted_layers, spec.foreign.other_layers, *spec.foreign.kinds.values())
    return "|".join(pattern for patterns in groups for pattern in patterns)


def _dotted(name: str) -> str:
    """Restore the dots that kohya's form turns into underscores."""
    return name if "." in name else ".".join(_word().findall(name))


@functools.cache
def _word() -> re.Pattern[str]:
    """Match one word of a name: the longest that any family's data has, or up to an underscore."""
    texts = [_TEXT_ENCODER_WORDS]
    for family in family_specs():
        texts += [_any_layer(family), *published_keys(family).spellings()]
    words = set(re.findall(r"[^\W_]+(?:_[^\W_]+)+", " ".join(texts)))
    return re.compile(rf"(?:{'|'.join(sorted(words, key=len, reverse=True))})(?=_|$)|[^_]+")
