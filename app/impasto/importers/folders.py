"""Reads an imported config's folder options, and moves those that all folders share to `data`."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace

from impasto.importers.conversion import Choice, Conversion, Folder
from impasto.importers.section import Section
from impasto.settings.data import EXTENSION, MAX_TAG_DROPOUT, OVERRIDES, SEPARATORS, DataFolder

# Folder options that change a caption's text and have no run-wide setting in `data`.
_CAPTION_OPTIONS = re.compile(r"caption_(pre|suf)fix|default_caption|wildcards|keep_tags_separator")


def add_folder(section: Section, key: str, extensions: str) -> Folder:
    """Add the folder at `key`, with 10_name repeats and fallback captions turned off."""
    [source] = section.sources(key)
    section.conversion.folders.append(Folder(section.path(key), source, extensions))
    section.put("folder.name_repeats", False)
    section.put("folder.caption_source", "file")
    return section.conversion.folder


def put_text(section: Section, key: str, option: str) -> None:
    section.idle(key)
    written = section.exact_text(key)
    if text := written if option in SEPARATORS else written.strip():
        section.put(f"folder.{option}", text, key)


def put_caption_list(section: Section, key: str) -> None:
    section.copy_path(key, "folder.caption_list")
    del section.conversion.folder.options["caption_source"]


def put_caption_extension(section: Section, key: str, default: str) -> None:
    written = section.text(key, default)
    extension = "." + written.lower().lstrip(".")
    if extension == ".txt":
        section.mark("carried", "Impasto reads .txt captions without being told.", key)
    elif re.fullmatch(EXTENSION, extension):
        section.put("folder.caption_extension", extension, key)
    else:
        section.differs(f"Captions are read from .txt files: {written} is no extension.", key)


def put_shuffling(section: Section, key: str) -> bool:
    """Choose whether a caption's tags are shuffled, and return that."""
    is_on = section.flag(key)
    note = "Each caption gets data.tag_orders orders, not a new one at every step."
    section.put("folder.shuffle_tags", is_on, key, note=note if is_on else "")
    return is_on


def put_tag_dropout(section: Section, key: str) -> bool:
    """Choose the share of a caption's tags that is dropped, and tell whether any are."""
    section.idle(key)
    if (share := section.number(key)) > 0:
        note = "Each caption gets data.tag_orders choices of tags, not a new one at every step."
        note += f" The share is at most {MAX_TAG_DROPOUT}." * (share > MAX_TAG_DROPOUT)
        section.put("folder.tag_dropout", min(share, MAX_TAG_DROPOUT), key, note=note)
    return share > 0


def put_sizes(section: Section, key: str, shapes: Sequence[object]) -> set[int]:
    """Choose and return the folder's resolutions."""
    sides, note = sides_of(section, key, shapes)
    section.conversion.folder.sizes = Choice(sides, section.sources(key), note)
    return sides


def sides_of(section: Section, key: str, shapes: Sequence[object]) -> tuple[set[int], str]:
    """Read resolutions, each a side or a width and a height. The note tells of any not square."""
    sides, note = set(), ""
    for shape in shapes:
        parts = shape if isinstance(shape, list) else re.split("[,x]", str(shape))
        numbers = [abs(section.parse(key, part, int)) for part in parts or [""]]
        sides.add(round(math.sqrt(numbers[0] * numbers[-1])))
        if numbers[0] != numbers[-1]:
            note = "Impasto takes one number: the side of a square of that area."
    return sides, note


def put_buckets(section: Section, key: str, default: bool) -> bool:
    """Choose between buckets and one square shape, and tell whether the other trainer has buckets.

    Choose the folder's sizes first.
    """
    conversion, has_buckets = section.conversion, section.flag(key, default)
    sizes = conversion.folder.sizes
    if has_buckets or (sizes and not sizes.note):
        section.put("data.buckets", has_buckets, key)
    elif sizes:
        tool = conversion.tool
        reason = f"Pictures keep their shapes, in buckets. {tool} would crop all to one shape."
        section.mark("changed", reason, key)
        section.differs(reason)
    else:  # The data set that would tell is missing.
        section.idle(key)
    return has_buckets


def settle_folders(conversion: Conversion) -> None:
    """Move what all folders agree on to `data`, and drop defaults and folders with no path."""
    _merge_twins(conversion)
    _settle_sizes(conversion)
    for option, key in OVERRIDES.items():
        # data.keep_tags goes with shuffling and tag dropout, which come before it.
        varies_tags = conversion.value("data.shuffle_tags") or conversion.value("data.tag_dropout")
        if option != "keep_tags" or varies_tags:
            _settle_option(conversion, option, key)
    for folder in conversion.folders:
        if "default_caption" not in folder.options:
            folder.options.pop("fill_blank_captions", None)
        for option, choice in list(folder.options.items()):
            if choice.value == DataFolder.model_fields[option].default and option != "repeats":
                del folder.options[option]
            elif not folder.path and _CAPTION_OPTIONS.fullmatch(option):
                reason = f"Each folder that you add needs its own {option} = {choice.value!r}."
                conversion.differs(reason, choice.sources)
            elif not folder.path:
                conversion.mark(choice.sources, "left_out", "The config names no folder.")
    conversion.folders = [folder for folder in conversion.folders if folder.path]


def _merge_twins(conversion: Conversion) -> None:
    """Merge entries that list the same folder once per resolution."""
    kept: list[Folder] = []
    for folder in conversion.folders:
        twin = next((each for each in kept if _differ_only_in_size(each, folder)), None)
        if twin and twin.sizes and folder.sizes:
            twin.sizes.value |= folder.sizes.value
            twin.sizes.sources += folder.sizes.sources
            for option, own in twin.options.items():
                sources = own.sources + folder.options[option].sources
                twin.options[option] = replace(own, sources=sources)
            conversion.mark([folder.source], "carried", "The folder is named once, for all sizes.")
        else:
            kept.append(folder)
    conversion.folders = kept


def _differ_only_in_size(one: Folder, other: Folder) -> bool:
    are_apart = one.sizes and other.sizes and one.sizes.value.isdisjoint(other.sizes.value)
    return bool(are_apart) and (one.overrides(), one.samples) == (other.overrides(), other.samples)


def _settle_sizes(conversion: Conversion) -> None:
    if not (sizes := [folder.sizes for folder in conversion.folders if folder.sizes]):
        return
    sources = list(dict.fromkeys(name for each in sizes for name in each.sources))
    highest, *lower = sorted({side for each in sizes for side in each.value}, reverse=True)
    conversion.choose("data.resolution", Choice(highest, sources, max(each.note for each in sizes)))
    if any(each.value != sizes[0].value for each in sizes):
        conversion.folders = [one for each in conversion.folders for one in _for_each_size(each)]
    elif lower:
        conversion.choose("data.extra_resolutions", Choice(lower, sources))


def _for_each_size(folder: Folder) -> list[Folder]:
    if not (sizes := folder.sizes):
        return [folder]
    return [
        replace(folder, options=folder.options | {"resolution": Choice(side, sizes.sources)})
        for side in sorted(sizes.value, reverse=True)
    ]


def _settle_option(conversion: Conversion, option: str, key: str) -> None:
    values = [folder.overrides().get(option) for folder in conversion.folders]
    if all(value is not None and value == values[0] for value in values):
        for folder in conversion.folders:
            choice = folder.options.pop(option)
            conversion.choose(f"data.{key}", replace(choice, sources=list(choice.sources)))
