"""The folders of an imported config: their options, and what they turn out to have in common."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace

from impasto.importers.conversion import Choice, Conversion, Folder
from impasto.importers.section import Section
from impasto.settings.data import EXTENSION, OVERRIDES, SEPARATORS, DataFolder


def add_folder(section: Section, key: str, is_regularisation: Choice, extensions: str) -> Folder:
    """Adds a folder that is read as all these trainers do: its name means nothing."""
    folder = Folder(section.path(key), section.choice(None, key).sources[0], extensions)
    folder.options |= {"name_repeats": Choice(False, []), "caption_source": Choice("file", [])}
    if is_regularisation.value:
        folder.options["regularisation"] = is_regularisation
    section.conversion.folders.append(folder)
    return folder


def add_text_option(folder: Folder, option: str, section: Section, key: str) -> None:
    section.idle(key)
    written = section.exact_text(key)
    if text := written if option in SEPARATORS else written.strip():
        folder.options[option] = section.choice(text, key)


def add_path_option(folder: Folder, option: str, section: Section, key: str) -> None:
    if path := section.path(key):
        folder.options[option] = section.choice(path, key)


def add_caption_list(folder: Folder, section: Section, key: str) -> None:
    add_path_option(folder, "caption_list", section, key)
    del folder.options["caption_source"]


def add_caption_extension(folder: Folder, section: Section, key: str, default: str) -> None:
    written = section.text(key, default)
    extension = "." + written.lower().lstrip(".")
    if extension == ".txt":
        section.mark("carried", "Impasto reads .txt captions without being told.", key)
    elif re.fullmatch(EXTENSION, extension):
        folder.options["caption_extension"] = section.choice(extension, key)
    else:
        section.differs(f"Captions are read from .txt files: {written} is no extension.", key)


def separator_of(section: Section, key: str) -> Choice:
    return section.choice(section.exact_text(key, ","), key)


def add_shuffling(folder: Folder, section: Section, key: str, kept: Choice, at: Choice) -> None:
    """`kept` is how many tags stay first, and `at` is what separates tags."""
    folder.options["shuffle_tags"] = section.choice(section.flag(key), key)
    if section.flag(key):
        note = "Each caption gets data.tag_orders orders, not a new one at every step."
        folder.options["shuffle_tags"].note = note
        folder.options |= {
            "keep_tags": replace(kept, value=max(0, kept.value)),
            "tag_separator": at,
        }


def add_sizes(folder: Folder, section: Section, key: str, shapes: Sequence[object]) -> None:
    """Each shape is a side, or a width and a height. Buckets have the area of its square."""
    sides, note = set(), ""
    for shape in shapes:
        parts = shape if isinstance(shape, list) else re.split("[,x]", str(shape))
        numbers = [abs(section.as_kind(key, part, "a whole number")) for part in parts or [""]]
        sides.add(round(math.sqrt(numbers[0] * numbers[-1])))
        if numbers[0] != numbers[-1]:
            note = "Impasto takes one number: the side of a square of that area."
    folder.sizes = section.choice(sides, key, note=note)


def has_regularisation(conversion: Conversion) -> bool:
    return any("regularisation" in folder.options for folder in conversion.folders)


def settle_folders(conversion: Conversion) -> None:
    """Moves what all folders agree on to `data`. One with no path stood in for those to come."""
    _merge_twins(conversion)
    _settle_sizes(conversion)
    for option, key in OVERRIDES.items():
        # data.keep_tags goes with data.shuffle_tags, which comes before it.
        if option != "keep_tags" or conversion.value("data.shuffle_tags"):
            _settle_option(conversion, option, key)
    for folder in conversion.folders:
        if "default_caption" not in folder.options:
            folder.options.pop("fill_blank_captions", None)
        for option, choice in list(folder.options.items()):
            if choice.value == DataFolder.model_fields[option].default and option != "repeats":
                del folder.options[option]
            elif not folder.path and option.endswith(("fix", "caption", "cards", "tags_separator")):
                reason = f"Each folder that you add needs its own {option} = {choice.value!r}."
                conversion.differs(reason, choice.sources)
            elif not folder.path:
                conversion.mark(choice.sources, "left_out", "The config names no folder.")
    conversion.folders = [folder for folder in conversion.folders if folder.path]


def _merge_twins(conversion: Conversion) -> None:
    """Trainers name a folder once for each of its resolutions."""
    kept: list[Folder] = []
    for folder in conversion.folders:
        twin = next((each for each in kept if _differ_only_in_size(each, folder)), None)
        if twin and twin.sizes and folder.sizes:
            sources = twin.sizes.sources + folder.sizes.sources
            twin.sizes = Choice(twin.sizes.value | folder.sizes.value, sources, twin.sizes.note)
            for option, choice in folder.options.items():
                own = twin.options[option]
                twin.options[option] = replace(own, sources=own.sources + choice.sources)
            conversion.mark([folder.source], "carried", "The folder is named once, for all sizes.")
        else:
            kept.append(folder)
    conversion.folders = kept


def _differ_only_in_size(one: Folder, other: Folder) -> bool:
    first, second = (
        (each.path, each.samples, {key: choice.value for key, choice in each.options.items()})
        for each in (one, other)
    )
    are_apart = one.sizes and other.sizes and one.sizes.value.isdisjoint(other.sizes.value)
    return first == second and bool(are_apart)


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
    choices = [folder.options.get(option) for folder in conversion.folders]
    if choices and all(each and choices[0] and each.value == choices[0].value for each in choices):
        for folder in conversion.folders:
            choice = folder.options.pop(option)
            conversion.choose(f"data.{key}", replace(choice, sources=list(choice.sources)))
