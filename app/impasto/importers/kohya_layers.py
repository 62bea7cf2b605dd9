"""The layers that sd-scripts and LyCORIS adapt, by their `network_args`."""

import ast
import math
import re
from collections.abc import Callable

from impasto.importers.conversion import LayerFilter, LayerName
from impasto.importers.section import Section

_Test = Callable[[LayerName], bool]
_ONE_RATE = "Impasto leaves out the layers that have 0, and treats all others alike."
# The option that gives their rank, and a pattern for the layers' original names.
_RANKS = {
    "img_attn_dim": "img_attn",
    "txt_attn_dim": "txt_attn",
    "img_mlp_dim": "img_mlp",
    "txt_mlp_dim": "txt_mlp",
    "img_mod_dim": "img_mod",
    "txt_mod_dim": "txt_mod",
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
# Each curve's weight, from the first block at 0 to the last at 1.
_CURVES: dict[str, Callable[[float], float]] = {
    "cosine": lambda at: math.sin(math.pi * (1 - at) / 2),
    "sine": lambda at: math.sin(math.pi * at / 2),
    "linear": lambda at: at,
    "reverse_linear": lambda at: 1 - at,
    "zeros": lambda at: 0,
}
# What LyCORIS's presets adapt beside the attention and feed-forward layers.
_PRESETS = {
    "full": ("modulation", "convolution", "time embedding"),
    "unet-only": ("modulation", "convolution", "time embedding"),
    "full-lin": ("modulation", "time embedding"),
    "attn-mlp": ("modulation",),
    "unet-transformer-only": ("modulation",),
    "attn-only": (),
}


def put_layers(network: Section, stacks: str, has_conv: bool = True) -> None:
    """`stacks` is FLUX.1's `train_blocks`. Without `has_conv`, `conv_dim` is not handed on."""
    like = network.conversion.like
    chosen = LayerFilter(lambda layer: all(test(layer) for test in tests))
    kinds = ["", *["modulation"] * (like != "anima")]
    if (has_conv and network.whole("conv_dim")) or network.text("conv_block_dims"):
        kinds.append("convolution")
    tests: list[_Test] = [lambda layer: layer.kind in kinds]

    def add(test: _Test, key: str, note: str = "") -> None:
        tests.append(test)
        chosen.sources += network.choice(None, key).sources
        chosen.note = chosen.note or note

    if like in ("sd15", "sdxl"):
        _add_blocks(network, like == "sdxl", add)
    elif like == "anima":
        _add_patterns(network, add)
    else:
        _add_stacks(network, stacks, add)
    if written := network.text("network_reg_dims"):
        add(_by_pattern_ranks(network, written), "network_reg_dims", _ONE_RATE)
    network.conversion.layers = chosen


def put_preset(network: Section, key: str) -> None:
    """LyCORIS chooses its layers by a preset."""
    preset = network.text(key, "full")
    if preset not in _PRESETS:
        network.differs(f"All usual layers get the adapter, not those of the preset {preset}.", key)
        return

    def is_adapted(layer: LayerName) -> bool:
        if preset == "attn-only":
            return bool(re.search(r"\.attn[12]\.|_attn\.(qkv|proj)", layer.original))
        return layer.kind in ("", *_PRESETS[preset])

    network.conversion.layers = LayerFilter(is_adapted, network.choice(None, key).sources)


def _add_stacks(network: Section, stacks: str, add: Callable[[_Test, str, str], None]) -> None:
    if stacks in ("single", "double"):
        add(lambda layer: layer.original.startswith(stacks), "train_blocks", "")
    for key, stack in _INDICES.items():
        network.idle(key)
        if network.text(key, "all") != "all":
            add(_by_index(network, key, stack), key, "")
    for key, pattern in _RANKS.items():
        if network.text(key):
            is_off = not network.whole(key)
            add(_without(pattern) if is_off else lambda _: True, key, _ONE_RATE * (not is_off))


def _without(pattern: str) -> _Test:
    return lambda layer: not re.search(pattern, layer.original)


def _by_index(network: Section, key: str, stack: str) -> _Test:
    spans = [
        [network.as_kind(key, end.strip(), "a whole number") for end in span.split("-")]
        for span in network.text(key).split(",")
        if span != "none"
    ]

    def is_adapted(layer: LayerName) -> bool:
        block = re.match(rf"{stack}\.(\d+)", layer.original)
        return not block or any(span[0] <= int(block[1]) <= span[-1] for span in spans)

    return is_adapted


def _add_blocks(network: Section, is_sdxl: bool, add: Callable[[_Test, str, str], None]) -> None:
    """A block whose rank or rate is 0 is not trained."""
    side, middle = (9, 3) if is_sdxl else (12, 1)
    # SDXL's list begins with its time embedding.
    down = int(is_sdxl)
    spans = {
        "down_lr_weight": (down, side),
        "mid_lr_weight": (down + side, middle),
        "up_lr_weight": (down + side + middle, side),
        "block_dims": (0, 2 * (down + side) + middle),
    }
    threshold = network.number("block_lr_zero_threshold")
    network.idle("block_lr_zero_threshold")

    def without(blocks: set[int]) -> _Test:
        return lambda layer: bool(layer.kind) or _block_of(layer, is_sdxl) not in blocks

    for key, (first, count) in spans.items():
        if network.text(key):
            is_rank = key == "block_dims"
            values = _block_values(network, key, count)
            off = {first + n for n, v in enumerate(values) if v <= (0 if is_rank else threshold)}
            usual = network.conversion.value("adapter.rank") if is_rank else 1
            add(without(off), key, _ONE_RATE * bool(set(values) - {0, usual}))


def _block_values(network: Section, key: str, count: int) -> list[float]:
    name, _, base = network.text(key).partition("+")
    if name in _CURVES and count > 1:
        lift = network.as_kind(key, base or 0, "a number")
        return [_CURVES[name](n / (count - 1)) + lift for n in range(count)]
    words = network.text(key).split(",")[:count]
    return [network.as_kind(key, word.strip() or 0, "a number") for word in words]


def _block_of(layer: LayerName, is_sdxl: bool) -> int:
    if is_sdxl:
        stack, number, *_ = layer.original.split(".")
        return {"input_blocks": 1, "middle_block": 10, "output_blocks": 13}[stack] + int(number)
    if layer.diffusers.startswith("mid_block"):
        return 12
    stack, level, _, place, *_ = layer.diffusers.split(".")
    return (1 if stack == "down_blocks" else 13) + 3 * int(level) + int(place)


def _add_patterns(network: Section, add: Callable[[_Test, str, str], None]) -> None:
    """Anima's `include_patterns` only take back what `exclude_patterns` left out."""
    excluded, included = (_patterns(network, f"{verb}clude_patterns") for verb in ("ex", "in"))

    def is_adapted(layer: LayerName) -> bool:
        is_out, is_in = (any(p.fullmatch(layer.original) for p in s) for s in (excluded, included))
        return is_in or not is_out

    for key in filter(network.text, ("exclude_patterns", "include_patterns") if excluded else ()):
        add(is_adapted, key, "")


def _patterns(network: Section, key: str) -> list[re.Pattern[str]]:
    try:
        written = ast.literal_eval(network.text(key, "[]"))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise network.wrong(key, "a list of patterns, such as ['.*mlp.*']") from None
    return [network.pattern(key, str(p)) for p in (written if type(written) is list else [written])]


def _by_pattern_ranks(network: Section, written: str) -> _Test:
    key, is_anima = "network_reg_dims", network.conversion.like == "anima"
    pairs = (pair.partition("=") for pair in written.split(",") if "=" in pair)
    ranks = [
        (network.pattern(key, pattern.strip()), network.as_kind(key, rank.strip(), "a number"))
        for pattern, _, rank in pairs
    ]

    def is_adapted(layer: LayerName) -> bool:
        flat = f"lora_unet_{layer.original.replace('.', '_')}"
        found = (
            r for p, r in ranks if (p.fullmatch(layer.original) if is_anima else p.search(flat))
        )
        return bool(next(found, True))

    return is_adapted
