"""Works out every text that training may draw from a caption.

The variants do not depend on the run's seed, because their embeddings are cached across runs.
"""

import itertools
import math
import re
from collections.abc import Iterator

from impasto.dataset.captions.structured import is_structured
from impasto.dataset.captions.text import (
    TAG_SEPARATOR,
    TRIGGER_PLACEHOLDER,
    Caption,
    folder_trigger,
    split_tags,
    trigger_for,
    whole_word,
    with_trigger,
)
from impasto.dataset.examples.shuffle import shuffled, uniform
from impasto.settings.data import DataFolder, DataSettings

MAX_EXPANSIONS = 32
_WILDCARD = re.compile(r"(\{\{|\}\}|\{[^}]+\})")
# JSON's own braces hold quotation marks.
_WILDCARD_IN_JSON = re.compile(r'(\{[^{}"|]*\|[^{}"]*\})')
_NAME_PLACEHOLDER = "[name]"


def caption_variants(caption: Caption, folder: DataFolder, data: DataSettings) -> tuple[str, ...]:
    """Return a caption's variants, the plain one first. `data` is from `data.for_folder`."""
    choices = caption.choices(data.caption_lines)
    lines = [
        " ".join(filter(None, (folder.caption_prefix, line, folder.caption_suffix)))
        for line in choices
    ]
    if not folder.wildcards:
        return _variants(lines, folder, data, data.tag_orders)
    wildcard = _WILDCARD_IN_JSON if any(map(is_structured, choices)) else _WILDCARD
    expanded = [_expansions(line, wildcard) for line in lines]
    by_line = [
        _variants(each, folder, data, math.ceil(data.tag_orders / len(each))) for each in expanded
    ]
    # Repeat texts so that all lines are drawn about equally often, however many variants each has.
    most = max(map(len, by_line))
    return tuple(text for texts in by_line for text in texts * round(most / len(texts)))


def dropped_caption(folder: DataFolder, data: DataSettings) -> str:
    """Return the text that is trained when caption dropout drops the caption."""
    is_kept = data.caption_dropout and folder.trigger_insertion == "word"
    return _triggered("", folder, data) if is_kept else ""


def _variants(
    lines: list[str], folder: DataFolder, data: DataSettings, orders: int
) -> tuple[str, ...]:
    texts = [_triggered(line, folder, data) for line in lines]
    tagged = [text for text in texts if not is_structured(text)]
    variants = [_plain(text, folder, data) if text in tagged else text for text in texts]
    if data.tag_dropout:
        variants += [each for text in texts for each in _thinned(text, folder, data, orders)]
    elif data.shuffle_tags:
        variants += [order for text in tagged for order in _tag_orders(text, folder, data, orders)]
    if mark := folder.secondary_separator:
        variants = [text.replace(mark, folder.tag_separator or ",") for text in variants]
    # Variants are drawn evenly, so merging equal ones would change the share that is dropped.
    return tuple(variants if data.tag_dropout else dict.fromkeys(variants))


def _triggered(text: str, folder: DataFolder, data: DataSettings) -> str:
    """Put in the trigger word as the folder's `trigger_insertion` asks."""
    if folder.trigger_insertion == "word":
        for word in (trigger_for(folder.trigger, data), trigger_for(None, data)):
            text = text.replace(TRIGGER_PLACEHOLDER, word).replace(_NAME_PLACEHOLDER, word)
            if word not in text and not folder.regularisation:
                text = f"{word} {text}"
        return text.strip()
    if folder.trigger_insertion == "off" and TRIGGER_PLACEHOLDER not in text:
        return text
    return with_trigger(text, folder_trigger(folder, data))


def _expansions(line: str, wildcard: re.Pattern[str]) -> list[str]:
    """Expand the wildcards fully, or past MAX_EXPANSIONS sample each one's choices evenly."""
    # The parts alternate between plain text and wildcards.
    parts = enumerate(wildcard.split(line))
    slots = [_choices(part) if place % 2 else [part] for place, part in parts]
    if math.prod(map(len, slots)) <= MAX_EXPANSIONS:
        return ["".join(parts) for parts in itertools.product(*slots)]
    count = max(MAX_EXPANSIONS, *map(len, slots))
    columns = (
        shuffled([slot[row % len(slot)] for row in range(count)], f"{place} {line}")
        for place, slot in enumerate(slots)
    )
    return ["".join(parts) for parts in zip(*columns, strict=True)]


def _choices(wildcard: str) -> list[str]:
    return [wildcard[0]] if wildcard in ("{{", "}}") else wildcard[1:-1].split("|")


def _joined(tags: list[str], folder: DataFolder) -> str:
    return f"{folder.tag_joiner} ".join(tags)


def _is_marked(text: str, folder: DataFolder) -> bool:
    return bool(folder.keep_tags_separator) and folder.keep_tags_separator in text


def _plain(text: str, folder: DataFolder, data: DataSettings) -> str:
    if _is_marked(text, folder) or (data.varies_tags and folder.tag_separator):
        return _joined([tag for part in _parts(text, folder, data) for tag in part], folder)
    return text


def _parts(text: str, folder: DataFolder, data: DataSettings) -> list[list[str]]:
    """Return the tags that stay first, those that may vary, and those that stay last."""
    separator = re.escape(folder.tag_separator) or TAG_SEPARATOR
    if _is_marked(text, folder):
        parts = [*text.split(folder.keep_tags_separator, 2), ""][:3]
        return [split_tags(part, separator) for part in parts]
    tags, kept, trigger = split_tags(text, separator), data.keep_tags, folder_trigger(folder, data)
    trigger_tags = split_tags(trigger) if folder.trigger_insertion == "tag" else []
    if trigger_tags and tags and whole_word(trigger_tags[0]).search(tags[0]):
        in_trigger = (t.casefold() in trigger.casefold() for t in tags[1 : len(trigger_tags)])
        kept = max(kept, 1 + sum(in_trigger))
    return [tags[:kept], tags[kept:], []]


def _tag_orders(text: str, folder: DataFolder, data: DataSettings, count: int) -> Iterator[str]:
    head, loose, tail = _parts(text, folder, data)
    orders = {tuple(loose): None}
    # A short caption may have fewer than `count` distinct orders, so the attempts are capped.
    for attempt in range(8 * count if len(loose) > 1 else 0):
        orders[tuple(shuffled(loose, f"{attempt} {text}"))] = None
        if len(orders) > count:
            break
    return (_joined([*head, *order, *tail], folder) for order in list(orders)[1:])


def _thinned(text: str, folder: DataFolder, data: DataSettings, count: int) -> Iterator[str]:
    """Yield at least `count` variants with tags dropped, and shuffled too if that is on.

    Of these and the plain text, the share data.tag_dropout lacks each tag, rounded at random.
    """
    rate = data.tag_dropout
    # The variants also lose the plain text's share. Too few of them would be left with no tags.
    count = max(count, math.ceil(round(4 * rate / (1 - rate), 6)))
    if is_structured(text):
        yield from [text] * count
        return
    head, loose, tail = _parts(text, folder, data)
    keys = (f"{place} {text}" for place in range(len(loose)))
    lacking = [
        []
        if _has_part_of_trigger(tag, folder, data)
        else shuffled(range(count), key)[: int(rate * (count + 1) + uniform(f"rounding {key}"))]
        for tag, key in zip(loose, keys, strict=True)
    ]
    for variant in range(count):
        kept = [tag for tag, without in zip(loose, lacking, strict=True) if variant not in without]
        order = shuffled(kept, f"{variant} {text}") if data.shuffle_tags else kept
        yield _joined([*head, *order, *tail], folder)


def _has_part_of_trigger(tag: str, folder: DataFolder, data: DataSettings) -> bool:
    """Tell whether a tag holds the trigger word, or one tag of a trigger that has several."""
    triggers = f"{trigger_for(folder.trigger, data)}, {trigger_for(None, data)}"
    separator = "|".join(filter(None, (TAG_SEPARATOR, re.escape(folder.tag_separator))))
    return any(whole_word(part).search(tag) for part in split_tags(triggers, separator))
