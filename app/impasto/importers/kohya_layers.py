"""The layers that sd-scripts and LyCORIS adapt, by their `network_args`."""

import ast
import math
import re
from collections.abc import Callable, Sequence

from impasto.adapters.targets import is_convolution
from impasto.importers.conversion import LayerName, LayerTest
from impasto.importers.section import Section
from impasto.settings.adapter import MAX_RANK

_ONE_RANK = "Impasto leaves out the layers that have 0, and treats all others alike."
# Each option that sets some layers' rank, with a pattern for those layers' original names.
_RANKS = {
    **{f"{s}_{part}_dim": f"{s}_{part}" for part in ("attn", "mlp", "mod") for s in ("img", "txt")},
    "single_dim": "single_blocks.*linear",
    "single_mod_dim": "single_blocks.*modulation",
    "context_attn_dim": "context_block.*attn",
    "context_mlp_dim": "context_block.*mlp",
    "context_mod_dim": "context_block.*adaLN",
    "x_attn_dim": "x_block.*attn",
    "x_mlp_dim": "x_block.*mlp",
    "x_mod_dim": "x_block.*adaLN",
}
_INDICES = {
    "train_double_block_indices": "double_blocks",
    "train_single_block_indices": "single_blocks",
    "train_block_indices": "joint_blocks",
}
# The UNet block numbers that each option covers. In SDXL, block 0 is the time embedding.
_BLOCKS = {
    "down_lr_weight": {"sd15": range(12), "sdxl": range(1, 10)},
    "mid_lr_weight": {"sd15": range(12, 13), "sdxl": range(10, 13)},
    "up_lr_weight": {"sd15": range(13, 25), "sdxl": range(13, 22)},
    "block_dims": {"sd15": range(25), "sdxl": range(23)},
}
# Each curve's weight, from the first block at 0 to the last at 1.
_CURVES: dict[str, Callable[[float], float]] = {
    "cosine": lambda at: math.sin(math.pi * (1 - at) / 2),
    "sine": lambda at: math.sin(math.pi * at / 2),
    "linear": lambda at: at,
    "reverse_linear": lambda at: 1 - at,
    "zeros": lambda at: 0,
}
# LyCORIS's presets that go beyond the transformer blocks, and those that do not.
_WHOLE_PRESETS = ("full", "unet-only", "full-lin")
_BLOCK_PRESETS = ("attn-mlp", "unet-transformer-only")
_ATTENTION = re.compile(r"\.attn[12]\.|_attn\.(qkv|proj)")


def put_layers(network: Section, stacks: str, has_conv: bool) -> None:
    """Choose the layers that sd-scripts' own (non-LyCORIS) networks adapt.

    `stacks` is FLUX.1's `train_blocks`. Without `has_conv`, `conv_dim` is ignored.
    """
    conversion = network.conversion
    kinds = [""] if conversion.like == "anima" else ["", "modulation"]
    network.idle("conv_dim", "conv_alpha")
    if has_conv and network.whole("conv_dim"):
        network.copy("conv_dim", "adapter.conv_rank", 0)
        alpha = network.number("conv_alpha", 1) or network.whole("conv_dim")
        network.put("adapter.conv_alpha", alpha, "conv_alpha")
    has_resnets = "adapter.conv_rank" in conversion.choices or bool(network.text("conv_block_dims"))
    network.keep_layers(lambda layer: layer.kind in kinds or (has_resnets and is_in_resnet(layer)))
    if conversion.is_unet:
        network.idle("block_lr_zero_threshold")
        for key in filter(network.text, _BLOCKS):
            _keep_weighted_blocks(network, key)
    elif conversion.like == "anima":
        keep_by_patterns(network)
    else:
        _keep_by_stacks(network, stacks)
    if network.text(key := "network_reg_dims"):
        rank = _by_pattern(network, key)
        network.keep_layers(lambda layer: rank(layer) != 0, key, note=_ONE_RANK)
    if network.text("network_reg_lrs"):
        _rate_by_pattern(network, "network_reg_lrs")


def is_in_resnet(layer: LayerName) -> bool:
    """Tell the layers that a rank for convolutions adds: a UNet's resnets and resamplers."""
    return bool(re.search(r"\.(resnets|(down|up)samplers)\.", layer.diffusers))


def put_preset(network: Section, key: str) -> None:
    """Choose the layers of one of LyCORIS's presets, and the size of their convolutions."""
    conversion, preset = network.conversion, network.text(key, "full")
    is_whole = conversion.is_unet and preset in _WHOLE_PRESETS
    network.idle("conv_dim", "conv_alpha")
    if is_whole and preset != "full-lin":
        network.keep_layers(lambda _: True, key)
        _put_lycoris_convolutions(network)
        return
    network.idle("use_cp", "use_tucker")
    if is_whole:
        network.keep_layers(lambda layer: not is_convolution(layer.diffusers), key)
    elif preset == "attn-only":
        network.keep_layers(lambda layer: bool(_ATTENTION.search(layer.original)), key)
    elif preset in (*_WHOLE_PRESETS, *_BLOCK_PRESETS):
        network.keep_layers(lambda layer: layer.kind in ("", "modulation"), key)
    else:
        network.differs(f"All usual layers get the adapter, not those of the preset {preset}.", key)


def _put_lycoris_convolutions(network: Section) -> None:
    """Unless they have their own, convolutions take the other layers' rank and alpha."""
    conversion = network.conversion
    rank = network.whole("conv_dim") or conversion.value("adapter.rank")
    alpha = network.number("conv_alpha") or conversion.value("adapter.alpha")
    if rank and alpha:
        network.put("adapter.conv_rank", rank, "conv_dim")
        network.put("adapter.conv_alpha", alpha, "conv_alpha")
    # A LoKr of full rank has no factor that is decomposed.
    if conversion.method == "lokr" and (rank or 0) >= MAX_RANK:
        network.idle("use_cp", "use_tucker")


def _keep_by_stacks(network: Section, stacks: str) -> None:
    if stacks in ("single", "double"):
        network.keep_layers(lambda layer: layer.original.startswith(stacks), "train_blocks")
    network.idle(*_INDICES)
    for key in _INDICES:
        if network.text(key, "all") != "all":
            _keep_by_index(network, key)
    for key in filter(network.text, _RANKS):
        if network.whole(key):
            network.keep_layers(lambda _: True, key, note=_ONE_RANK)
        else:
            network.keep_layers(_without(_RANKS[key]), key)


def _without(pattern: str) -> LayerTest:
    return lambda layer: not re.search(pattern, layer.original)


def _keep_by_index(network: Section, key: str) -> None:
    spans = [
        [network.parse(key, end.strip(), int) for end in span.split("-")]
        for span in network.text(key).split(",")
        if span != "none"
    ]

    def is_adapted(layer: LayerName) -> bool:
        block = re.match(rf"{_INDICES[key]}\.(\d+)", layer.original)
        return not block or any(span[0] <= int(block[1]) <= span[-1] for span in spans)

    network.keep_layers(is_adapted, key)


def _keep_weighted_blocks(network: Section, key: str) -> None:
    """Set the rates of the UNet's blocks, and leave out those whose rank or rate is 0."""
    like, written = network.conversion.like, network.text(key)
    blocks, (curve, _, lift) = _BLOCKS[key][like], written.partition("+")
    if curve in _CURVES and len(blocks) > 1:
        places = (n / (len(blocks) - 1) for n in range(len(blocks)))
        values = [_CURVES[curve](at) + network.parse(key, lift or 0, float) for at in places]
    else:
        words = written.split(",")[: len(blocks)]
        values = [network.parse(key, word.strip() or 0, float) for word in words]
    by_block, note = dict(zip(blocks, values, strict=False)), ""
    if key == "block_dims":
        zero = 0.0
        note = _ONE_RANK if set(values) - {0, network.conversion.value("adapter.rank")} else ""
    else:
        zero = network.number("block_lr_zero_threshold")
        network.rate_layers(lambda layer: by_block.get(_block_of(layer, like), 1), key)
    off = {block for block, value in by_block.items() if value <= zero}
    network.keep_layers(lambda layer: _block_of(layer, like) not in off, key, note=note)


def _block_of(layer: LayerName, like: str) -> int:
    if like == "sdxl":
        stack, number, *_ = layer.original.split(".")
        return {"input_blocks": 1, "middle_block": 10, "output_blocks": 13}[stack] + int(number)
    if layer.diffusers.startswith("mid_block"):
        return 12
    stack, level, kind, number, *_ = layer.diffusers.split(".")
    place = 2 if kind.endswith("samplers") else int(number)
    return (1 if stack == "down_blocks" else 13) + 3 * int(level) + place


def keep_by_patterns(network: Section, always_excluded: Sequence[str] = ()) -> None:
    keys = "exclude_patterns", "include_patterns"
    excluded, included = (_patterns(network, key) for key in keys)
    excluded += map(re.compile, always_excluded)

    def is_adapted(layer: LayerName) -> bool:
        # `include_patterns` only take back what `exclude_patterns` left out.
        is_included = any(pattern.fullmatch(layer.original) for pattern in included)
        return is_included or not any(pattern.fullmatch(layer.original) for pattern in excluded)

    if excluded:
        network.keep_layers(is_adapted, *filter(network.text, keys))


def _patterns(network: Section, key: str) -> list[re.Pattern[str]]:
    text = network.text(key, "[]")
    try:
        written = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise network.wrong(key, "a list of patterns, such as ['.*mlp.*']", text) from None
    return [network.pattern(key, str(p)) for p in (written if type(written) is list else [written])]


def _rate_by_pattern(network: Section, key: str) -> None:
    own_rate = _by_pattern(network, key)

    def factor(layer: LayerName) -> float:
        own, usual = own_rate(layer), network.conversion.value("train.learning_rate")
        return 1 if own is None or not usual else own / usual

    network.rate_layers(factor, key)


def _by_pattern(network: Section, key: str) -> Callable[[LayerName], float | None]:
    """Read a text like `pattern=number,...`, in which a layer has its first match's number."""
    pairs = (pair.partition("=") for pair in network.text(key).split(",") if "=" in pair)
    numbers = [
        (network.pattern(key, pattern.strip()), network.parse(key, number.strip(), float))
        for pattern, _, number in pairs
    ]

    def matches(pattern: re.Pattern[str], name: str) -> re.Match[str] | None:
        if network.conversion.like == "anima":
            return pattern.fullmatch(name)
        return pattern.search(f"lora_unet_{name.replace('.', '_')}")

    return lambda layer: next((n for each, n in numbers if matches(each, layer.original)), None)
