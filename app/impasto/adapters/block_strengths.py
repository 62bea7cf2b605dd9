"""Short names for a model's blocks, and strengths for them such as `double.0-5=0.5, text=0`."""

import functools
import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from impasto.adapters.layer_names import is_text_layer, plain_name
from impasto.models.specs import FamilySpec
from impasto.settings.overrides import BadSetting
from impasto.settings.values import split_list

KEY = "blocks"
_STRONGEST = 10
_UNET = re.compile(r"(down|up)_blocks\.(\d+)\.(?:(?:attentions|resnets)\.(\d+)\.)?")
_STACK = re.compile(r"(\w*(?:blocks|layers|refiner))\.(\d+)\.")
# In the order in which a picture passes through them. Any other group comes before `text`.
_ORDER = ("down", "mid", "up", "double", "single", "block", "", "text", "other")
_RULE = re.compile(r"([a-z_]+)((?:\.[0-9]{1,4})*?)(?:\.([0-9]{1,4})(?:-([0-9]{1,4}))?)?=(.+)")
_EXAMPLE = "Write them like double.0-5=0.5, text=0, with a point for decimals."


class Block(NamedTuple):
    group: str
    numbers: tuple[int, ...] = ()

    def __str__(self) -> str:
        return ".".join(map(str, (self.group, *self.numbers)))


class _Rule(NamedTuple):
    text: str
    group: str
    # What each of a block's first numbers may be.
    ranges: tuple[range, ...]
    strength: float

    def covers(self, block: Block) -> bool:
        is_deep_enough = len(block.numbers) >= len(self.ranges)
        pairs = zip(block.numbers, self.ranges, strict=False)
        is_within = is_deep_enough and all(number in each for number, each in pairs)
        return self.group in ("all", block.group) and is_within


def block_of(layer: str, spec: FamilySpec) -> Block:
    """Return the block of a layer that is named as in diffusers."""
    if is_text_layer(layer := plain_name(layer)):
        return Block("text")
    if layer.startswith("mid_block."):
        return Block("mid")
    if unet := _UNET.match(layer):
        return Block(unet[1], tuple(int(number) for number in unet.groups()[1:] if number))
    if not (stack := _STACK.match(layer)):
        return Block("other")
    group = stack[1].removesuffix("_blocks")
    if group.startswith("single"):
        group = "single"
    elif group in ("transformer", "blocks", "layers"):
        group = "double" if any("single_" in each for each in spec.adapted_layers) else "block"
    return Block(group, (int(stack[2]),))


def blocks_of(layers: Iterable[str], spec: FamilySpec) -> list[Block]:
    def place(block: Block) -> tuple[int, Block]:
        return _ORDER.index(block.group if block.group in _ORDER else ""), block

    return sorted({block_of(layer, spec) for layer in layers}, key=place)


def strengths_of(blocks: Sequence[Block], text: str) -> dict[Block, float]:
    """Give each of an adapter's blocks its strength, and refuse a rule that names none."""
    for rule in _rules(text):
        if not any(map(rule.covers, blocks)):
            cause = f"The adapter has no block {rule.text}."
            raise BadSetting(KEY, cause, f"It has {', '.join(spans_of(blocks))}.")
    return {block: strength_of(block, text) for block in blocks}


def strength_of(block: Block, text: str) -> float:
    """Return the strength of the last rule that names the block, or else 1."""
    return next((rule.strength for rule in reversed(_rules(text)) if rule.covers(block)), 1.0)


def as_text(strengths: Mapping[Block, float]) -> str:
    """Write the rules that give these strengths. It is empty if all are 1."""
    rules: list[str] = []
    for group, members in itertools.groupby(strengths, lambda block: block.group):
        own = {block: strengths[block] for block in members}
        is_even = len(set(own.values())) == 1
        for value, run in itertools.groupby(own, own.__getitem__):
            # A rule for a UNet's level has covered the blocks in it, too.
            unset = [block for block in run if strength_of(block, " ".join(rules)) != value]
            names = [group] if is_even and unset else spans_of(unset)
            rules += [f"{name}={value:g}" for name in names]
    return ", ".join(rules)


def spans_of(blocks: Iterable[Block]) -> list[str]:
    """Name blocks, with a range for each run of neighbours."""
    runs: list[list[Block]] = []
    for block in blocks:
        last = runs[-1][-1] if runs else Block("")
        if last.numbers and block == (last.group, (*last.numbers[:-1], last.numbers[-1] + 1)):
            runs[-1].append(block)
        else:
            runs.append([block])
    return [f"{run[0]}-{run[-1].numbers[-1]}" if run[1:] else str(run[0]) for run in runs]


def typed_strength(word: str, key: str = "strengths") -> float:
    try:
        value = float(word)
    except ValueError:
        value = math.nan
    if not abs(value) <= _STRONGEST:
        advice = f"Use numbers from -{_STRONGEST} to {_STRONGEST}, like 0.6, 0.8, 1."
        raise BadSetting(key, f"A strength cannot be {word!r}.", advice)
    return value


@functools.lru_cache(16)
def _rules(text: str) -> tuple[_Rule, ...]:
    # Spaces beside an equals sign or a range's dash separate nothing.
    joined = re.sub(r" ?([=-]) ?", r"\1", " ".join(text.lower().split()))
    return tuple(map(_rule, split_list(joined.replace("\N{EN DASH}", "-"))))


def _rule(word: str) -> _Rule:
    if not (found := _RULE.fullmatch(word)):
        raise BadSetting(KEY, f"{word!r} is not a block with its strength.", _EXAMPLE)
    group, middle, first, last, typed = found.groups()
    ends = [(each, each) for each in middle.split(".")[1:]] + [(first, last or first)] * bool(first)
    ranges = tuple(range(int(start), int(end) + 1) for start, end in ends)
    return _Rule(word.partition("=")[0], group, ranges, typed_strength(typed, KEY))
