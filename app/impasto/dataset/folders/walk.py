"""Finds the pictures and clips under a folder, each with its side files, and decodes none."""

import os
import re
import stat
import unicodedata
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from impasto.dataset.folders.unused import TABLE_ENDINGS, Unused, why_unused
from impasto.dataset.media import formats
from impasto_system.errors import Refused
from impasto_system.progress import Reporter

MAX_PICTURES = 1_000_000
MAX_FILES = 5_000_000
LEFT_OUT_FILE = "impasto-left-out.json"
SPLIT_FILE = "impasto-held-out.json"
MASK_SUFFIX = "-masklabel.png"
PREVIEW_SUFFIX = ".impasto-preview.png"

_SYSTEM_FOLDERS = {"__macosx", "$recycle.bin", "system volume information", "@eadir", "lost+found"}
_OTHER_TRAINERS_OUTPUT = {"_latent_cache", "_t_e_cache", "_controls"}
_SIDE_PICTURE = re.compile(rf"(-(mask|cond)label\.\w+|{re.escape(PREVIEW_SUFFIX)})$", re.IGNORECASE)
_RUN_FILES = {"config.toml", "events.jsonl"}
_RUN_OUTPUT = {*_RUN_FILES, "samples", "checkpoints", "grid.png", "before-after.png"}
_SAMPLE = re.compile(r"step-\d+|grid\.png")


@dataclass
class Found:
    # By path below the root, with forward slashes: the name of its caption file, if any.
    pictures: dict[str, str | None] = field(default_factory=dict)
    masks: dict[str, str] = field(default_factory=dict)  # Likewise, for those that have one.
    sidecars: dict[str, str] = field(default_factory=dict)  # Likewise, the path of its JSON file.
    metadata_files: list[str] = field(default_factory=list)  # Any other JSON or CSV.
    leaving_out: list[str] = field(default_factory=list)  # Folders with a LEFT_OUT_FILE.
    choosing_split: list[str] = field(default_factory=list)  # Folders with a SPLIT_FILE.
    unreadable_folders: list[str] = field(default_factory=list)
    unused: list[Unused] = field(default_factory=list)


def find_pictures(
    root: Path, reporter: Reporter, *, masks_too: bool = False, caption_extension: str | None = None
) -> Found:
    if caption_extension and formats.names_media(f"caption{caption_extension}"):
        cause = f"{caption_extension} files are pictures or clips, and cannot hold captions."
        raise Refused(cause, "Name the extension of the text files, such as .caption.")
    found = Found()
    files = 0
    for prefix, entries in _folders(root, found):
        reporter.progress("Looking for pictures", len(found.pictures))
        names = [entry.name for entry in entries if _is_picture(entry)]
        beside = [entry.name for entry in entries]
        if masks_too:
            names += [name for name in beside if name.lower().endswith(MASK_SUFFIX)]
        captions = _paired(names, beside, ".caption") | _paired(names, beside, ".txt")
        if caption_extension:
            captions |= _paired(names, beside, caption_extension)
        if caption_extension == ".txt":
            # As in other trainers. A downloader's cat.jpg.txt may lie beside the real caption.
            stems = Counter(map(stem_of, names))
            long = {f"{name}.txt" for name in names if stems[stem_of(name)] == 1}
            captions |= _paired(names, [name for name in beside if name not in long], ".txt")
        found.pictures.update({prefix + name: captions.get(name) for name in names})
        masks = _paired(names, beside, MASK_SUFFIX)
        found.masks.update({prefix + name: mask for name, mask in masks.items()})
        used = {*names, *captions.values(), *masks.values(), LEFT_OUT_FILE, SPLIT_FILE}
        _sort_others(found, root, prefix, names, [name for name in beside if name not in used])
        if LEFT_OUT_FILE in beside:
            found.leaving_out.append(prefix)
        if SPLIT_FILE in beside:
            found.choosing_split.append(prefix)
        files += len(entries)
        if len(found.pictures) > MAX_PICTURES or files > MAX_FILES:
            raise Refused(
                f"{root} holds more than {MAX_PICTURES:,} pictures or {MAX_FILES:,} files.",
                "Choose the folder that holds just the pictures to learn from.",
            )
    return found


def _sort_others(
    found: Found, root: Path, prefix: str, pictures: list[str], others: list[str]
) -> None:
    """Note the files of one folder that are not pictures, their captions or their masks."""
    sidecars = _paired(pictures, others, ".json")
    found.sidecars.update({prefix + picture: prefix + name for picture, name in sidecars.items()})
    known = {each.lower() for name in pictures for each in (name, stem_of(name))}
    for name in sorted({*others} - {*sidecars.values()}):
        if name.lower().endswith(TABLE_ENDINGS):
            found.metadata_files.append(prefix + name)
        elif _SIDE_PICTURE.search(name):
            if not name.endswith(PREVIEW_SUFFIX):
                found.unused.append(Unused(prefix + name, "unused_side_picture"))
        elif reason := why_unused(root / prefix / name, known):
            found.unused.append(Unused(prefix + name, reason))


def side_file(picture: Path, ending: str) -> Path:
    """A name for this picture alone: cat.txt, or cat.jpg.txt where there is a cat.png too."""
    own = picture.with_name(picture.name + ending)
    if os.path.exists(own) or shares_its_stem(picture):  # noqa: PTH110 (it never raises)
        return own
    return picture.with_name(stem_of(picture.name) + ending)


def caption_file(picture: Path, name: str | None, extension: str | None) -> Path:
    """The one called `name`. With no name, the one to make."""
    return picture.with_name(name) if name else side_file(picture, extension or ".txt")


def has_side_file(picture: Path, *endings: str) -> bool:
    names = picture.name, stem_of(picture.name)
    files = (picture.with_name(name + ending) for name in names for ending in endings)
    return any(map(os.path.exists, files))


def shares_its_stem(picture: Path) -> bool:
    # Asked name by name: listing the folder for each of its pictures would take quadratic time.
    stem, own = os.fspath(picture.with_name(stem_of(picture.name))), picture.suffix.lower()
    clips = formats.CLIP_EXTENSIONS if formats.is_clip(picture.name) else ()
    return any(
        os.path.isfile(stem + spelling)  # noqa: PTH113 (it is several times as fast)
        for extension in (*formats.EXTENSIONS, *clips)
        if extension != own
        for spelling in (extension, extension.upper())
    )


def holds_pictures(folder: Path) -> bool:
    """Whether any lie in this very folder, not counting those below it."""
    with os.scandir(folder) as entries:
        return any(not _is_hidden(entry) and _is_picture(entry) for entry in entries)


def _folders(root: Path, found: Found) -> Iterator[tuple[str, list[os.DirEntry[str]]]]:
    """Each folder once, as its path below the root and its visible files."""
    # Links wait until last, so that a picture is known by its real path where it has one.
    waiting = deque([""])
    # A link to a folder above the root is a loop too, and would bring in all that lies beside it.
    seen = {str(parent) for parent in root.resolve().parents}
    while waiting:
        prefix = waiting.popleft()
        real = os.path.realpath(root / prefix)
        if real in seen:
            continue
        seen.add(real)
        try:
            with os.scandir(root / prefix) as listing:
                every = sorted(listing, key=lambda entry: entry.name)
        except OSError as error:
            if not prefix:
                raise _not_a_folder(root, error) from error
            found.unreadable_folders.append(f"{prefix.rstrip('/')} ({error.strerror})")
            continue
        entries = [entry for entry in every if not _is_hidden(entry)]
        # macOS keeps a file's attributes in a hidden namesake that begins with "._".
        hidden = [e.name for e in every if _is_hidden(e) and not e.name.startswith("._")]
        if {entry.name for entry in entries} >= _RUN_FILES:
            hidden += _strangers_among_samples(root / prefix)
            entries = [entry for entry in entries if entry.name not in _RUN_OUTPUT]
        found.unused += [
            Unused(prefix + n, "unused_hidden") for n in hidden if formats.names_media(n)
        ]
        files = []
        for entry in entries:
            if target := _absent_folder(entry):
                found.unreadable_folders.append(
                    f"{prefix}{entry.name} (a link to {target}, which is not there)"
                )
            elif not _is_folder(entry):
                files.append(entry)
            elif entry.name.lower() not in _SYSTEM_FOLDERS | _OTHER_TRAINERS_OUTPUT:
                (waiting.append if entry.is_symlink() else waiting.appendleft)(
                    f"{prefix}{entry.name}/"
                )
        yield prefix, files


def _strangers_among_samples(run: Path) -> list[str]:
    try:
        names = sorted(file.name for file in (run / "samples").iterdir())
    except OSError:
        return []
    return [f"samples/{name}" for name in names if not _SAMPLE.match(name)]


def _not_a_folder(root: Path, error: OSError) -> Refused:
    if isinstance(error, NotADirectoryError):
        remedy = "Give the folder that holds the pictures; unpack an archive first."
        return Refused(f"{root} is a file, not a folder.", remedy)
    if isinstance(error, FileNotFoundError):
        return Refused(f"The folder {root} does not exist.", "Check the path.")
    return Refused(f"Cannot open {root}: {error.strerror}.", "Check that you may read it.")


def _absent_folder(entry: os.DirEntry[str]) -> Path | None:
    """Return where a broken link leads, unless it is named like a picture or a caption."""
    if not entry.is_symlink() or os.path.exists(entry):  # noqa: PTH110 (it never raises)
        return None
    if formats.names_media(entry.name) or entry.name.lower().endswith((".txt", ".caption")):
        return None
    return Path(entry).readlink()


def _is_hidden(entry: os.DirEntry[str]) -> bool:
    if entry.name.startswith("."):
        return True
    if os.name != "nt":
        return False
    attributes: int = getattr(entry.stat(follow_symlinks=False), "st_file_attributes", 0)
    return bool(attributes & stat.FILE_ATTRIBUTE_HIDDEN)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A link that leads back to itself.
        return False


def _is_picture(entry: os.DirEntry[str]) -> bool:
    if _SIDE_PICTURE.search(entry.name) or _is_folder(entry):
        return False
    if "." in entry.name:
        return formats.names_media(entry.name)
    # Browsers save some pictures with no extension at all.
    return formats.format_of(formats.first_bytes(Path(entry))) is not None


def _paired(pictures: list[str], names: list[str], ending: str) -> dict[str, str]:
    """Each picture's side file. cat.jpg.txt is for cat.jpg alone, cat.txt for any cat.

    Names that differ only in case or Unicode form match, as they did on Windows or macOS.
    """
    sides = sorted(
        (n for n in names if n.lower().endswith(ending)), key=lambda n: n.endswith(ending)
    )
    exact = {name[: -len(ending)]: name for name in sides}
    stems = {stem_of(name) for name in pictures}
    loose = {folded(stem): name for stem, name in exact.items() if stem not in stems}
    pairs = {}
    for name in pictures if exact else ():
        own = None if name in stems else exact.get(name)
        if side := own or exact.get(stem_of(name)) or loose.get(folded(stem_of(name))):
            pairs[name] = side
    return pairs


def stem_of(name: str) -> str:
    return name.rsplit(".", 1)[0]


def folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
