"""Applies a folder's options to its scan: which items count, how often, and with what caption."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import PurePosixPath

from impasto.dataset.captions.caption_list import picture_names, read_caption_list
from impasto.dataset.captions.text import Caption, lines_of
from impasto.dataset.folders.notices import counted, listed
from impasto.dataset.folders.scan import Item, Scan
from impasto.dataset.folders.walk import shares_its_stem
from impasto.settings.data import DataFolder, DataSettings
from impasto.settings.overrides import BadSetting


def check_options(folder: DataFolder, data: DataSettings) -> None:
    """Refuses an option that would do nothing, or that lacks another."""
    own = data.for_folder(folder)
    has_masks = own.masks == "alpha" or (own.masks == "auto" and folder.masks)
    shuffling = folder.keep_tags or folder.tag_joiner != "," or folder.tag_separator
    marks = folder.keep_tags_separator or folder.secondary_separator
    faults = {
        "invert_masks needs a folder of masks, or alpha as the source of masks": (
            folder.invert_masks and not has_masks
        ),
        "balance is only for regularisation pictures": (
            not folder.balance and not folder.regularisation
        ),
        "caption_source is default, but there is no default_caption": (
            folder.caption_source == "default" and not folder.default_caption.strip()
        ),
        "caption_list gives the captions, so caption_source must be auto": (
            folder.caption_list and folder.caption_source != "auto"
        ),
        "keep_tags, tag_separator and tag_joiner do nothing without shuffle_tags": (
            shuffling and not (own.shuffle_tags or marks)
        ),
        f"its resolution is higher than data.resolution, {data.resolution}": (
            folder.resolution and data.resolution and folder.resolution > data.resolution
        ),
    }
    for fault in (fault for fault, holds in faults.items() if holds):
        cause = f"In the options of {folder.path}, {fault}."
        raise BadSetting("data.folders", cause, "Change one of the two.")


def selected(scan: Scan, folder: DataFolder) -> Scan:
    """Returns the items that the options take. Those with a caption file still show that file."""
    items = [item for item in scan.items if _is_taken(item.path, folder)]
    if not folder.name_repeats:
        items = [replace(item, repeats=1) for item in items]
    clips = tuple(path for path in scan.unread_clips if _is_taken(path, folder))
    scan = replace(scan, items=tuple(items), unread_clips=clips)
    from_list, notices = _listed(scan, folder)
    items = [
        item if item.caption_name else _captioned(item, folder, from_list)
        for item in items
        if item.path in from_list or not folder.caption_list
    ]
    return replace(scan, items=tuple(items), notices=(*scan.notices, *notices))


def recaptioned(scan: Scan, folder: DataFolder) -> Scan:
    """Finishes what `selected` began: caption files that are blank or unwanted give way."""
    unread = [item.path for item in scan.items if has_unread_caption(item, folder)]
    why = (
        "has a caption_list"
        if folder.caption_list
        else f"has caption_source {folder.caption_source}"
    )
    notice = (
        f"The caption files of {counted(len(unread), 'picture')} are not read, since the folder "
        f"{why}: {listed(unread)}."
    )
    from_list, _ = _listed(scan, folder)
    items = (_captioned(i, folder, from_list) if i.caption_name else i for i in scan.items)
    return replace(scan, items=tuple(items), notices=(*scan.notices, *[notice] * bool(unread)))


def has_unread_caption(item: Item, folder: DataFolder) -> bool:
    """Whether the picture has a caption file that the folder's options pass over."""
    if not item.caption_name or (folder.caption_source == "auto" and not folder.caption_list):
        return False
    extension = folder.caption_extension or ".txt"
    if folder.caption_source != "file" or not item.caption_name.lower().endswith(extension):
        return True
    picture = folder.path.expanduser() / item.path
    return has_long_caption_name(item, extension) and not shares_its_stem(picture)


def has_long_caption_name(item: Item, extension: str = ".txt") -> bool:
    """Whether its caption file is named like cat.jpg.txt, which other trainers do not read."""
    name = PurePosixPath(item.path).name
    return "." in name and item.caption_name == name + extension


def extension_of(path: str) -> str:
    return PurePosixPath(path).suffix.lower().removeprefix(".")


def _is_taken(path: str, folder: DataFolder) -> bool:
    is_wanted = not folder.extensions or extension_of(path) in folder.extensions.split()
    return is_wanted and (folder.subfolders or "/" not in path)


def _captioned(item: Item, folder: DataFolder, from_list: Mapping[str, Caption]) -> Item:
    default = Caption(lines_of(folder.default_caption))
    if caption := from_list.get(item.path):
        return _with(item, caption if caption.lines else default)
    if folder.caption_source == "filename":
        stem = PurePosixPath(item.path).stem.encode(errors="replace").decode()
        return _with(item, Caption(lines_of(stem)))
    if item.caption_name:
        is_own = not has_unread_caption(item, folder)
        is_missing = folder.fill_blank_captions and not (item.caption.lines or item.caption_problem)
    else:
        is_own = folder.caption_source == "auto"
        is_missing = not item.caption.lines or item.caption_source == "folder"
    return _with(item, default) if not is_own or (is_missing and default.lines) else item


def _with(item: Item, caption: Caption) -> Item:
    """Gives it a caption that is not from its file, whose faults then do no harm."""
    return replace(
        item,
        caption=caption,
        caption_name=None,
        caption_source="metadata" if caption.lines else None,
        caption_problem=None,
        problem=None if item.problem == item.caption_problem else item.problem,
    )


def _listed(scan: Scan, folder: DataFolder) -> tuple[dict[str, Caption], list[str]]:
    """Returns the captions of the folder's caption_list by item, and notices of what it lacks."""
    if not folder.caption_list:
        return {}, []
    file = scan.root / folder.caption_list.expanduser()
    captions = read_caption_list(file, folder.tag_separator or ",")
    pictures = picture_names(captions, [item.path for item in scan.items])
    by_path = {pictures[name]: caption for name, caption in captions.items() if name in pictures}
    absent = [name for name in captions if name not in pictures]
    others = [item.path for item in scan.items if item.path not in by_path]
    notices = [f"{file.name} lists files that are not there: {listed(absent)}."] * bool(absent)
    notices += [f"Not in {file.name}, and so not trained: {listed(others)}."] * bool(others)
    return by_path, notices
