"""Fits an imported config's folders to the files that are in them."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from impasto.dataset.captions.caption_list import read_caption_list
from impasto.dataset.folders.notices import counted
from impasto.dataset.folders.options import (
    extension_of,
    has_long_caption_name,
    has_unread_caption,
    selected,
)
from impasto.dataset.folders.reading import read_folder
from impasto.dataset.folders.scan import Item, list_folder
from impasto.importers.conversion import Choice, Conversion, Folder
from impasto.importers.files import find
from impasto.models.specs import FamilySpec
from impasto.settings.data import MAX_REPEATS, DataFolder
from impasto.settings.overrides import build_settings
from impasto_system.errors import Refused
from impasto_system.progress import Reporter


def fit_folders(conversion: Conversion, spec: FamilySpec, reporter: Reporter) -> None:
    for folder in conversion.folders:
        _fit_list(conversion, folder)
    found = [(folder, _fit_caption_names(folder)) for folder in conversion.folders]
    # The trainers pass over a folder with no pictures, and a run here would refuse it.
    if any(items for _, items in found):
        for folder in (folder for folder, items in found if items == []):
            conversion.mark([folder.source], "changed", f"{folder.path} has no pictures.")
        found = [(folder, items) for folder, items in found if items != []]
        conversion.folders = [folder for folder, _ in found]
    for folder, items in found:
        _fit_extensions(folder, items or [])
        _fit_masks(conversion, folder, items)
        _fit_repeats(conversion, folder, reporter)
        if "before" in folder.options and not (spec.source and spec.source.kind == "before"):
            reason = f"Control pictures are not used: {spec.title} cannot learn from pairs."
            conversion.differs(reason, folder.options.pop("before").sources)
        _check_nesting(conversion, folder)
    _check_captions(conversion, [(folder, items) for folder, items in found if items])


def _options(folder: Folder) -> DataFolder:
    layer = {key: value for key, value in folder.layer().items() if key != "repeats"}
    return build_settings({"data": {"folders": [layer]}}).data.folders[0]


def _items(folder: Folder) -> list[Item] | None:
    """Returns what the folder's options take, or None if it cannot be read on this machine."""
    with contextlib.suppress(Refused, ValueError):
        if (options := _options(folder)).path.is_absolute():
            scan = list_folder(options.path, caption_extension=options.caption_extension)
            return list(selected(scan, options).items)
    return None


def _fit_caption_names(folder: Folder) -> list[Item] | None:
    """Returns the items. Naming the usual ending puts cat.txt before cat.jpg.txt."""
    items = _items(folder)
    if "caption_extension" in folder.options or not any(map(has_long_caption_name, items or ())):
        return items
    folder.options["caption_extension"] = Choice(".txt", [])
    return _items(folder)


def _fit_list(conversion: Conversion, folder: Folder) -> None:
    """A list may name its pictures by whole paths, which lead out of the folder."""
    if not (choice := folder.options.get("caption_list")):
        return
    with contextlib.suppress(Refused, ValueError):
        names = read_caption_list(Path(choice.value))
        places = [
            find(f"{folder.path}/{n}", conversion.file) or find(n, conversion.file) for n in names
        ]
        if parents := {place.parent for place in places if place}:
            is_inside = all(parent.is_relative_to(folder.path) for parent in parents)
            if not is_inside or conversion.tool == "ai-toolkit":
                folder.path = os.path.commonpath(list(parents))
        if lost := len(names) - len(_items(folder) or ()):
            reason = f"{counted(lost, 'picture')} of {Path(choice.value).name} cannot be found."
            conversion.differs(reason, choice.sources)


def _fit_extensions(folder: Folder, items: list[Item]) -> None:
    """Impasto reads more kinds of file than the others do."""
    theirs = [item for item in items if extension_of(item.path) in folder.extensions.split()]
    if 0 < len(theirs) < len(items):
        note = f"The other trainer passes over {counted(len(items) - len(theirs), 'file')} there."
        folder.options["extensions"] = Choice(folder.extensions, [folder.source], note)
        items[:] = theirs


def _fit_masks(conversion: Conversion, folder: Folder, items: list[Item] | None) -> None:
    """Only OneTrainer reads masks that lie beside the pictures."""
    is_chosen = "mask_source" in folder.options or conversion.value("data.masks")
    if conversion.tool == "OneTrainer" or is_chosen:
        return
    beside = sum(bool(item.mask_name) for item in items or ())
    if "masks" not in folder.options and (beside or items is None):
        folder.options["mask_source"] = Choice("off", [])
    elif beside:
        conversion.differs(
            f"In {folder.path}, -masklabel files are the masks of {counted(beside, 'picture')}, "
            "in place of those in the folder of masks."
        )


def _fit_repeats(conversion: Conversion, folder: Folder, reporter: Reporter) -> None:
    if samples := folder.samples:
        try:
            data = build_settings({"data": {"frames": conversion.value("data.frames")}}).data
            count = len(read_folder(_options(folder), data, reporter).usable)
            folder.options["repeats"] = Choice(samples.value / count, samples.sources)
        except (Refused, ValueError):
            conversion.differs(
                f"Each picture of {folder.path} is seen once an epoch. For a number of samples "
                "they have to be counted: import again once they are here.",
                samples.sources,
            )
    if (repeats := folder.options.get("repeats")) and repeats.value > MAX_REPEATS:
        folder.options["repeats"] = Choice(MAX_REPEATS, repeats.sources)
        conversion.differs(f"No picture is repeated over {MAX_REPEATS:,} times.", repeats.sources)


def _check_nesting(conversion: Conversion, folder: Folder) -> None:
    """A trainer that reads sub-folders would take these for pictures of this folder as well."""
    if "subfolders" in folder.options or "caption_list" in folder.options:
        return
    is_prior = "regularisation" in folder.options
    others = [f.path for f in conversion.folders if ("regularisation" in f.options) != is_prior]
    others += [folder.options[key].value for key in ("masks", "before") if key in folder.options]
    for inner in (path for path in others if Path(folder.path) in Path(path).parents):
        conversion.differs(
            f"{inner} has another use, so its pictures do not also count among those of "
            f"{folder.path}. In {conversion.tool} they do."
        )


def _check_captions(conversion: Conversion, found: Sequence[tuple[Folder, list[Item]]]) -> None:
    unread: set[Path] = set()
    for folder, items in found:
        options = _options(folder)
        if options.caption_source == "file":
            unread |= {options.path / i.path for i in items if has_unread_caption(i, options)}
        is_framed = options.caption_prefix or options.caption_suffix
        if options.wildcards and is_framed and any(len(i.caption.lines) > 1 for i in items):
            conversion.differs(
                "Every line of a caption gets the prefix and the suffix. "
                "sd-scripts gives the prefix only to the first, and the suffix to the last."
            )
    if unread:
        sources = [name for folder, _ in found for name in _extension_sources(folder)]
        conversion.differs(
            f"The caption files of {counted(len(unread), 'picture')} are not read, as in "
            f"{conversion.tool}, because they are not named as it expects. "
            "To use them, set the folder's caption_source to auto.",
            sources,
        )


def _extension_sources(folder: Folder) -> list[str]:
    choice = folder.options.get("caption_extension")
    return choice.sources if choice else []
