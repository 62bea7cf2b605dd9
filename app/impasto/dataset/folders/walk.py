"""Finds the pictures and clips under a folder, each with its side files, and decodes none."""

import os
import re
import stat
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from impasto.dataset.folders.unused import TABLE_ENDINGS, Reason, why_unused
from impasto.dataset.media import formats
from impasto.settings.data import DataFolder
from impasto_system.errors import Refused
from impasto_system.progress import Reporter
from impasto_system.text import nfc

MAX_PICTURES = 1_000_000
MAX_FILES = 5_000_000
LEFT_OUT_FILE = "impasto-left-out.json"
SPLIT_FILE = "impasto-held-out.json"
PARTS_FILE = "impasto-parts.json"
MASK_SUFFIX = "-masklabel.png"
PREVIEW_SUFFIX = ".impasto-preview.png"

_LISTS = {LEFT_OUT_FILE, SPLIT_FILE, PARTS_FILE}
_SYSTEM_FOLDERS = {"__macosx", "$recycle.bin", "system volume information", "@eadir", "lost+found"}
_OTHER_TRAINERS_OUTPUT = {"_latent_cache", "_t_e_cache", "_controls"}
_SIDE_PICTURE = re.compile(rf"(-(mask|cond)label\.\w+|{re.escape(PREVIEW_SUFFIX)})$", re.IGNORECASE)
_RUN_FILES = {"config.toml", "events.jsonl"}
_RUN_OUTPUT = {*_RUN_FILES, "samples", "checkpoints", "grid.png", "before-after.png"}
_SAMPLE = re.compile(r"step-\d+|grid\.png")


@dataclass
class Found:
    """What lies under a folder. Paths are below it, with forward slashes."""

    # By picture: the name of its caption file, the name of its mask, the path of its JSON file.
    pictures: dict[str, str | None] = field(default_factory=dict)
    masks: dict[str, str] = field(default_factory=dict)
    sidecars: dict[str, str] = field(default_factory=dict)
    tables: list[str] = field(default_factory=list)  # Any other JSON or CSV.
    folders_with_lists: list[str] = field(default_factory=list)  # Empty, or ending in a slash.
    unreadable_folders: list[str] = field(default_factory=list)
    unused: dict[str, Reason] = field(default_factory=dict)


def find_pictures(folder: DataFolder, reporter: Reporter) -> Found:
    root, extension = folder.path, folder.caption_extension
    if extension and formats.names_media(f"caption{extension}"):
        cause = f"{extension} files are pictures or clips, and cannot hold captions."
        raise Refused(cause, "Name the extension of the text files, such as .caption.")
    found = Found()
    for prefix, entries in _folders(root, found):
        reporter.progress("Looking for pictures", len(found.pictures))
        names = [entry.name for entry in entries]
        pictures = [entry.name for entry in entries if _is_picture(entry)]
        captions = _caption_files(pictures, names, extension)
        masks = _paired(pictures, names, MASK_SUFFIX)
        used = {*pictures, *captions.values(), *masks.values(), *_LISTS}
        others = [name for name in names if name not in used]
        sidecars = _paired(pictures, others, ".json")
        found.pictures |= {prefix + name: captions.get(name) for name in pictures}
        found.masks |= {prefix + name: mask for name, mask in masks.items()}
        found.sidecars |= {prefix + name: prefix + file for name, file in sidecars.items()}
        if not _LISTS.isdisjoint(names):
            found.folders_with_lists.append(prefix)
        known = {each.lower() for name in pictures for each in (name, stem_of(name))}
        for name in sorted({*others} - {*sidecars.values()}):
            if name.lower().endswith(TABLE_ENDINGS):
                found.tables.append(prefix + name)
            elif _SIDE_PICTURE.search(name):
                if not name.endswith(PREVIEW_SUFFIX):
                    found.unused[prefix + name] = "unused_side_picture"
            elif reason := why_unused(root / prefix / name, known):
                found.unused[prefix + name] = reason
    return found


def find_masks(root: Path) -> list[str]:
    """List a folder of masks, which may be named like pictures or like the masks beside them."""
    paths = []
    for prefix, entries in _folders(root, Found()):
        paths += [prefix + each.name for each in entries if _is_picture(each)]
        paths += [prefix + each.name for each in entries if each.name.lower().endswith(MASK_SUFFIX)]
    return paths


def side_file(picture: Path, ending: str) -> Path:
    """Return a sidecar path for this picture alone: cat.txt, or cat.jpg.txt if cat.png exists."""
    own = picture.with_name(picture.name + ending)
    if os.path.exists(own) or shares_its_stem(picture):  # noqa: PTH110 (it never raises)
        return own
    return picture.with_name(stem_of(picture.name) + ending)


def caption_file(picture: Path, name: str | None, extension: str | None) -> Path:
    """Return the caption file called `name`, or if `name` is None, the path for a new one."""
    return picture.with_name(name) if name else side_file(picture, extension or ".txt")


def part_caption_files(location: Path, extension: str | None) -> list[Path]:
    """List the files that may caption a part, best first, as cat.jpg#2.txt does cat.jpg#2."""
    endings = dict.fromkeys(filter(None, (extension, ".txt", ".caption")))
    return [location.with_name(location.name + ending) for ending in endings]


def has_side_file(picture: Path, *endings: str) -> bool:
    names = picture.name, stem_of(picture.name)
    files = (picture.with_name(name + ending) for name in names for ending in endings)
    return any(map(os.path.exists, files))


def shares_its_stem(picture: Path) -> bool:
    # Try each extension: listing the folder once per picture would take quadratic time.
    stem, own = os.fspath(picture.with_name(stem_of(picture.name))), picture.suffix.lower()
    clips = formats.CLIP_EXTENSIONS if formats.is_clip(picture.name) else ()
    return any(
        os.path.isfile(stem + spelling)  # noqa: PTH113 (it is several times as fast)
        for extension in (*formats.EXTENSIONS, *clips)
        if extension != own
        for spelling in (extension, extension.upper())
    )


def holds_pictures(folder: Path) -> bool:
    """Tell whether any pictures lie in this very folder, not counting those below it."""
    with os.scandir(folder) as entries:
        return any(not _is_hidden(entry) and _is_picture(entry) for entry in entries)


def _folders(root: Path, found: Found) -> Iterator[tuple[str, list[os.DirEntry[str]]]]:
    """Yield each folder once, with its visible files. Record in `found` what is skipped."""
    # Symlinks are visited last, so that a picture is listed under its real path if it has one.
    waiting = deque([""])
    # A link to a parent of the root is a loop too, and would pull in the root's siblings.
    seen = {str(parent) for parent in root.resolve().parents}
    file_count = 0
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
        # macOS stores a file's attributes in a hidden "._" file of the same name. Ignore those.
        hidden = [e.name for e in every if _is_hidden(e) and not e.name.startswith("._")]
        if {entry.name for entry in entries} >= _RUN_FILES:
            hidden += _strangers_among_samples(root / prefix)
            entries = [entry for entry in entries if entry.name not in _RUN_OUTPUT]
        found.unused |= {prefix + n: "unused_hidden" for n in hidden if formats.names_media(n)}
        files = []
        for entry in entries:
            if target := _absent_folder(entry):
                why = f"a link to {target}, which is not there"
                found.unreadable_folders.append(f"{prefix}{entry.name} ({why})")
            elif not _is_folder(entry):
                files.append(entry)
            elif entry.name.lower() not in _SYSTEM_FOLDERS | _OTHER_TRAINERS_OUTPUT:
                enqueue = waiting.append if entry.is_symlink() else waiting.appendleft
                enqueue(f"{prefix}{entry.name}/")
        yield prefix, files
        file_count += len(files)
        _require_few(root, len(found.pictures), file_count)


def _require_few(root: Path, pictures: int, files: int) -> None:
    if pictures > MAX_PICTURES or files > MAX_FILES:
        raise Refused(
            f"{root} holds more than {MAX_PICTURES:,} pictures or {MAX_FILES:,} files.",
            "Choose the folder that holds just the pictures to learn from.",
        )


def _strangers_among_samples(run: Path) -> list[str]:
    try:
        names = sorted(file.name for file in (run / "samples").iterdir())
    except OSError:
        return []
    return [f"samples/{name}" for name in names if not _SAMPLE.match(name)]


def _not_a_folder(root: Path, error: OSError) -> Refused:
    if isinstance(error, NotADirectoryError):
        advice = "Give the folder that holds the pictures; unpack an archive first."
        return Refused(f"{root} is a file, not a folder.", advice)
    if isinstance(error, FileNotFoundError):
        return Refused(f"The folder {root} does not exist.", "Check the path.")
    return Refused(f"Cannot open {root}: {error.strerror}.", "Check that you may read it.")


def _absent_folder(entry: os.DirEntry[str]) -> Path | None:
    """Return a broken symlink's target, unless the link is named like a picture or a caption."""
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
    except OSError:  # A symlink loop.
        return False


def _is_picture(entry: os.DirEntry[str]) -> bool:
    if _SIDE_PICTURE.search(entry.name) or _is_folder(entry):
        return False
    if "." in entry.name:
        return formats.names_media(entry.name)
    # Browsers save some pictures with no extension at all.
    return formats.format_of(formats.first_bytes(Path(entry))) is not None


def _caption_files(pictures: list[str], names: list[str], extension: str | None) -> dict[str, str]:
    """Find each picture's caption file: one with `extension`, else a .txt, else a .caption."""
    captions: dict[str, str] = {}
    for ending in filter(None, (".caption", ".txt", extension)):
        captions |= _paired(pictures, names, ending)
    if extension == ".txt":
        # Prefer cat.txt, as other trainers do: cat.jpg.txt may be a downloader's leftover.
        stems = Counter(map(stem_of, pictures))
        long = {f"{name}.txt" for name in pictures if stems[stem_of(name)] == 1}
        captions |= _paired(pictures, [name for name in names if name not in long], ".txt")
    return captions


def _paired(pictures: list[str], names: list[str], ending: str) -> dict[str, str]:
    """Find each picture's side file. cat.jpg.txt is for cat.jpg alone, cat.txt for any cat.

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
    """Return a key under which names match as they do on Windows and macOS."""
    return nfc(name).casefold()
