"""Fits an imported config's folders to the files that are in them."""

import os
from pathlib import Path

from impasto.dataset.captions.caption_list import read_caption_list
from impasto.dataset.folders import options as folder_options
from impasto.dataset.folders.reading import read_folder
from impasto.dataset.folders.scan import Item, list_folder
from impasto.importers.conversion import Choice, Conversion, Folder
from impasto.importers.files import find
from impasto.models.specs import FamilySpec
from impasto.settings.data import MAX_REPEATS, DataFolder
from impasto.settings.overrides import build_settings
from impasto.settings.values import as_list
from impasto_system.errors import Refused
from impasto_system.progress import Reporter
from impasto_system.text import counted


def fit_folders(conversion: Conversion, spec: FamilySpec, reporter: Reporter) -> None:
    found = [(folder, _find_items(conversion, folder)) for folder in conversion.folders]
    # The other trainers skip a folder with no pictures, but Impasto would refuse it, so drop it.
    if any(items for _, items in found):
        for folder, items in found:
            if items == []:
                conversion.mark([folder.source], "changed", f"{folder.path} has no pictures.")
        found = [(folder, items) for folder, items in found if items != []]
        conversion.folders = [folder for folder, _ in found]
    takes_pairs = conversion.method == "slider" or (spec.source and spec.source.kind == "before")
    for folder, items in found:
        _fit_masks(conversion, folder, items)
        _fit_repeats(conversion, folder, reporter)
        if "before" in folder.options and not takes_pairs:
            reason = f"Control pictures are not used: {spec.title} cannot learn from pairs."
            conversion.differs(reason, folder.options.pop("before").sources)
        if "references" in folder.options and not (spec.source and spec.source.takes_several):
            reason = f"Further control pictures are not used: {spec.title} takes none."
            conversion.differs(reason, folder.options.pop("references").sources)
        _check_nesting(conversion, folder)
    _check_captions(conversion, [(folder, items) for folder, items in found if items])


def _settings(folder: Folder) -> DataFolder:
    overrides = {key: value for key, value in folder.overrides().items() if key != "repeats"}
    return build_settings({"data": {"folders": [overrides]}}).data.folders[0]


def _items(folder: Folder) -> list[Item] | None:
    """List the folder's items under its options, or return None if it cannot be read here."""
    try:
        if not (settings := _settings(folder)).path.is_absolute():
            return None
        return list(folder_options.apply_options(list_folder(settings)).items)
    except (Refused, ValueError):
        return None


def _find_items(conversion: Conversion, folder: Folder) -> list[Item] | None:
    """Make the folder take the files and captions that the other trainer does, and list them."""
    if listing := folder.options.get("caption_list"):
        _fit_list(conversion, folder, listing)
    if not (items := _items(folder)):
        return items
    has_long_names = any(map(folder_options.has_long_caption_name, items))
    if has_long_names and "caption_extension" not in folder.options:
        # An explicit ".txt" makes cat.txt win over cat.jpg.txt.
        folder.options["caption_extension"] = Choice(".txt")
        items = _items(folder) or []
    # Impasto reads more kinds of file than the others do.
    theirs = [i for i in items if folder_options.extension_of(i.path) in folder.extensions.split()]
    if 0 < len(theirs) < len(items):
        note = f"The other trainer passes over {counted(len(items) - len(theirs), 'file')} there."
        folder.options["extensions"] = Choice(folder.extensions, [folder.source], note)
    return theirs or items


def _fit_list(conversion: Conversion, folder: Folder, listing: Choice) -> None:
    """Point the folder at a caption list's pictures, since the list may hold absolute paths."""
    try:
        names = read_caption_list(Path(listing.value))
        config = conversion.file
        places = [find(f"{folder.path}/{name}", config) or find(name, config) for name in names]
        parents = [place.parent for place in places if place]
        is_inside = all(parent.is_relative_to(folder.path) for parent in parents)
        if parents and (not is_inside or conversion.tool in ("ai-toolkit", "musubi-tuner")):
            folder.path = os.path.commonpath(parents)
    except (Refused, ValueError):  # Starting the run will report the problem.
        return
    if lost := len(names) - len(_items(folder) or ()):
        reason = f"{counted(lost, 'picture')} of {Path(listing.value).name} cannot be found."
        conversion.differs(reason, listing.sources)


def _fit_masks(conversion: Conversion, folder: Folder, items: list[Item] | None) -> None:
    """Turn off the masks that lie beside the pictures, which only OneTrainer reads."""
    is_chosen = "mask_source" in folder.options or conversion.value("data.masks")
    if conversion.tool == "OneTrainer" or is_chosen:
        return
    beside = sum(bool(item.mask_name) for item in items or ())
    if "masks" not in folder.options and (beside or items is None):
        folder.options["mask_source"] = Choice("off")
    elif beside:
        conversion.differs(
            f"In {folder.path}, -masklabel files are the masks of {counted(beside, 'picture')}, "
            "in place of those in the folder of masks."
        )


def _fit_repeats(conversion: Conversion, folder: Folder, reporter: Reporter) -> None:
    if samples := folder.samples:
        try:
            data = build_settings({"data": {"frames": conversion.value("data.frames")}}).data
            count = len(read_folder(_settings(folder), data, reporter).usable)
        except (Refused, ValueError):
            count = 0
        if count:
            folder.options["repeats"] = Choice(samples.value / count, samples.sources)
        else:
            conversion.differs(
                f"Each picture of {folder.path} is seen once an epoch. For a number of samples "
                "they have to be counted: import again once they are here.",
                samples.sources,
            )
    if (repeats := folder.options.get("repeats")) and repeats.value > MAX_REPEATS:
        folder.options["repeats"] = Choice(MAX_REPEATS, repeats.sources)
        conversion.differs(f"No picture is repeated over {MAX_REPEATS:,} times.", repeats.sources)


def _check_nesting(conversion: Conversion, folder: Folder) -> None:
    """Warn of nested mask, control or regularisation folders that the other trainer trains on."""
    if "subfolders" in folder.options or "caption_list" in folder.options:
        return
    others = [f.path for f in conversion.folders if f.is_regularisation != folder.is_regularisation]
    for key in ("masks", "before", "references"):
        others += as_list(folder.options[key].value) if key in folder.options else []
    for inner in (path for path in others if Path(folder.path) in Path(path).parents):
        conversion.differs(
            f"{inner} has another use, so its pictures do not also count among those of "
            f"{folder.path}. In {conversion.tool} they do."
        )


def _check_captions(conversion: Conversion, found: list[tuple[Folder, list[Item]]]) -> None:
    unread: set[Path] = set()
    sources: list[str] = []
    for folder, items in found:
        settings = _settings(folder)
        if settings.caption_source == "file":
            unread |= {item.file for item in items if folder_options.has_unread_caption(item)}
        if extension := folder.options.get("caption_extension"):
            sources += extension.sources
        bare = sum(not item.caption_name for item in items)
        if bare and folder.skips_uncaptioned:
            conversion.differs(
                f"{folder.path} has {counted(bare, 'picture')} with no caption file, which "
                f"{conversion.tool} passes over. Impasto trains them, unless you leave them out."
            )
        is_framed = settings.caption_prefix or settings.caption_suffix
        if settings.wildcards and is_framed and any(i.caption.has_several_lines for i in items):
            conversion.differs(
                "Every line of a caption gets the prefix and the suffix. "
                "sd-scripts gives the prefix only to the first, and the suffix to the last."
            )
    if unread:
        conversion.differs(
            f"The caption files of {counted(len(unread), 'picture')} are not read, as in "
            f"{conversion.tool}, because they are not named as it expects. "
            "To use them, set the folder's caption_source to auto.",
            sources,
        )
