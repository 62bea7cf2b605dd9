"""Applies a folder's options to its scan: which items count, how often, and with what caption."""

from dataclasses import replace
from pathlib import PurePosixPath

from impasto.dataset.captions.caption_list import match_names, read_caption_list
from impasto.dataset.captions.text import Caption, lines_of
from impasto.dataset.folders.scan import Item, Scan
from impasto.dataset.folders.walk import shares_its_stem
from impasto.settings.data import DataFolder, DataSettings
from impasto.settings.overrides import BadSetting
from impasto_system.text import listed, valid_unicode


def check_options(folder: DataFolder, data: DataSettings) -> None:
    """Refuse folder options that would have no effect, or that contradict each other."""
    own = data.for_folder(folder)
    has_masks = own.masks == "alpha" or (own.masks == "auto" and folder.masks)
    shuffling = folder.keep_tags or folder.tag_joiner != "," or folder.tag_separator
    marks = folder.keep_tags_separator or folder.secondary_separator
    if folder.regularisation and folder.trigger:
        fault = "there is a trigger, but regularisation pictures get no trigger word"
    elif folder.invert_masks and not has_masks:
        fault = "invert_masks needs a folder of masks, or alpha as the source of masks"
    elif folder.references and not folder.before:
        fault = "references come after a `before` folder, and there is none"
    elif not folder.balance and not folder.regularisation:
        fault = "balance is only for regularisation pictures"
    elif folder.caption_source == "default" and not folder.default_caption.strip():
        fault = "caption_source is default, but there is no default_caption"
    elif folder.caption_list and folder.caption_source != "auto":
        fault = "caption_list gives the captions, so caption_source must be auto"
    elif shuffling and not (own.varies_tags or marks):
        fault = "keep_tags, tag_separator and tag_joiner need shuffle_tags or tag_dropout"
    elif folder.resolution and data.resolution and folder.resolution > data.resolution:
        fault = f"its resolution is higher than data.resolution, {data.resolution}"
    else:
        return
    cause = f"In the options of {folder.path}, {fault}."
    raise BadSetting("data.folders", cause, "Change one of the two.")


def apply_options(scan: Scan) -> Scan:
    """Filter the items by the folder's options, and apply its repeats and caption options."""
    folder = scan.folder
    items = [item for item in scan.items if _is_taken(item.path, folder)]
    if not folder.name_repeats:
        items = [replace(item, repeats=1) for item in items]
    scan = replace(scan, unread_clips=tuple(p for p in scan.unread_clips if _is_taken(p, folder)))
    default = Caption(lines_of(folder.default_caption))
    if folder.caption_list is None:
        return scan.with_items(_captioned(item, default) for item in items)

    file = scan.root / folder.caption_list.expanduser()
    captions = read_caption_list(file, folder.tag_separator or ",")
    names = match_names(captions, list(dict.fromkeys(item.path for item in items)))
    notices, matched = [], set(names.values())
    if absent := [name for name in captions if name not in matched]:
        notices.append(f"{file.name} lists files that are not there: {listed(absent)}.")
    if others := [item.name for item in items if item.path not in names]:
        notices.append(f"Not in {file.name}, and so not trained: {listed(others)}.")
    taken = [(item, captions[names[item.path]]) for item in items if item.path in names]
    recaptioned = (_overridden(item, own if own.lines else default) for item, own in taken)
    return scan.with_items(recaptioned, *notices)


def has_unread_caption(item: Item) -> bool:
    """Tell whether the picture has a caption file that its folder's options ignore."""
    folder = item.folder
    if not item.caption_name or (folder.caption_source == "auto" and not folder.caption_list):
        return False
    extension = folder.caption_extension or ".txt"
    if folder.caption_source != "file" or not item.caption_name.lower().endswith(extension):
        return True
    return has_long_caption_name(item, extension) and not shares_its_stem(item.file)


def has_long_caption_name(item: Item, extension: str = ".txt") -> bool:
    """Tell whether the caption file is named like cat.jpg.txt, which other trainers ignore."""
    return "." in item.file.name and item.caption_name == item.file.name + extension


def extension_of(path: str) -> str:
    return PurePosixPath(path).suffix.lower().removeprefix(".")


def _is_taken(path: str, folder: DataFolder) -> bool:
    is_wanted = not folder.extensions or extension_of(path) in folder.extensions.split()
    return is_wanted and (folder.subfolders or "/" not in path)


def _captioned(item: Item, default: Caption) -> Item:
    folder = item.folder
    if folder.caption_source == "filename":
        return _overridden(item, Caption(lines_of(valid_unicode(item.file.stem))))
    if item.caption_name:
        is_own = not has_unread_caption(item)
        is_missing = folder.fill_blank_captions and not (item.caption.lines or item.caption_problem)
    else:
        is_own = folder.caption_source == "auto"
        is_missing = not item.caption.lines or item.caption_source == "folder"
    return _overridden(item, default) if not is_own or (is_missing and default.lines) else item


def _overridden(item: Item, caption: Caption) -> Item:
    """Replace the item's caption. A problem with its caption file then no longer skips it."""
    return replace(
        item,
        caption=caption,
        caption_source="metadata" if caption.lines else None,
        caption_problem=None,
        overridden_caption=item.caption if item.caption_name else None,
    )
