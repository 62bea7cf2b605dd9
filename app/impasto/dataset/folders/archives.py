"""Opens a zip of pictures and captions, by unpacking it once into a folder beside it."""

import contextlib
import hashlib
import lzma
import os
import re
import shutil
import stat
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from zipfile import BadZipFile, ZipFile, ZipInfo

import chardet

from impasto.dataset.editing.locks import bulk_lock
from impasto.dataset.folders.repeats import repeats_and_subject
from impasto.dataset.media.formats import names_media
from impasto.settings.values import as_file_name
from impasto_system.copying import require_room
from impasto_system.errors import Refused
from impasto_system.files import PARTIAL_SUFFIX, WriteFailed, explaining_paths, rename
from impasto_system.progress import SILENT, Reporter
from impasto_system.store import Store
from impasto_system.text import nfc, numbered

# Tells which zip a folder came from, so that the folder and its edits are found again.
_ORIGIN = ".impasto-zip.json"
_CHUNK_BYTES = 2**22
_CLUSTER_BYTES = 4096
# Bits of a member's flags.
_ENCRYPTED, _UTF8_NAME = 0x1, 0x800
# Without the flag, macOS writes names in UTF-8, and Windows in its region's OEM code page.
_NAME_ENCODINGS = "utf-8", "cp437", "cp850", "cp852", "cp866", "cp932", "gb18030", "cp949", "big5"
_UNPACK_IT = "Unpack it with another program, such as 7-Zip, and choose the folder."

_Names = tuple[str, ...]


def is_zip(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and os.path.isfile(path)  # noqa: PTH113 (it never raises)


def unpacked(path: Path, reporter: Reporter = SILENT) -> Path:
    """Return the folder that a zip is unpacked in, which appears whole or not at all.

    Nothing that exists is written to. Any other path is returned as it is.
    """
    with explaining_paths():
        if not is_zip(path := path.expanduser()):
            return path
        with _reading(path), ZipFile(path) as archive, bulk_lock(reporter):
            members = archive.infolist()
            listing = ascii([(each.orig_filename, each.file_size, each.CRC) for each in members])
            digest, name = hashlib.sha256(listing.encode()).hexdigest(), _folder_name(path)
            if earlier := _unpacked_before(path.parent, name, digest):
                return earlier
            files = _places(members)
            _require_usable(path, files)
            folder = next(f for f in map(path.with_name, numbered(name)) if not os.path.lexists(f))
            if folder.name != name and repeats_and_subject([name])[1]:
                # In 10_cat-2, the pictures would be captioned "cat-2".
                files = {name / place: member for place, member in files.items()}
            _unpack(archive, files, folder, digest, reporter)
    reporter.notice(f"Unpacked {path.name} into {folder}.")
    return folder


def _folder_name(archive: Path) -> str:
    name = as_file_name(archive.stem) or "pictures"
    # Civitai names a zip by a number, which must not be taken for repeats.
    return name.replace("_", "-") if re.fullmatch(r"\d+_training_data.*", name) else name


def _unpacked_before(parent: Path, name: str, digest: str) -> Path | None:
    for folder in sorted(each for each in parent.iterdir() if each.name.startswith(name)):
        with contextlib.suppress(Refused, OSError):
            if Store(folder / _ORIGIN).read(lambda origin: origin["digest"]) == digest:
                return folder
    return None


def _places(members: Sequence[ZipInfo]) -> dict[PurePosixPath, ZipInfo]:
    """Give each file a path that stays in the folder, and is its own on any file system."""
    files: dict[_Names, ZipInfo] = {}
    for member, name in zip(members, _decoded_names(members), strict=True):
        parts = tuple(part for part in re.split(r"[/\\]", name) if part not in ("", ".", ".."))
        is_hidden = any(part.startswith(".") or part == "__MACOSX" for part in parts)
        is_file = not (name.endswith(("/", "\\")) or stat.S_ISLNK(member.external_attr >> 16))
        if parts and is_file and not is_hidden:
            files[parts] = member
    while _has_idle_top_folder(list(files)):
        files = {parts[1:]: member for parts, member in files.items()}
    # A picture and its caption are renamed together.
    namesakes: dict[_Names, dict[str, ZipInfo]] = defaultdict(dict)
    for (*folders, name), member in files.items():
        stem, ending = re.findall(r"(.+?)((?:-masklabel)?(?:\.\w{1,8}){0,2})\Z", name, re.DOTALL)[0]
        namesakes[*folders, stem][ending] = member
    places, taken = {}, set()
    for parts, by_ending in namesakes.items():
        stems = numbered("/".join(as_file_name(part) or "_" for part in parts))
        stem = next(s for s in stems if all((s + end).casefold() not in taken for end in by_ending))
        for ending, member in by_ending.items():
            # Endings can differ in case alone: cat.PNG and cat.png.
            while (stem + ending).casefold() in taken:
                stem += "-2"
            taken.add((stem + ending).casefold())
            places[PurePosixPath(stem + ending)] = member
    return places


def _decoded_names(members: Sequence[ZipInfo]) -> Iterator[str]:
    # zipfile has read every name that lacks the flag as cp437, which loses no byte.
    raw = {m: m.orig_filename.encode("cp437") for m in members if not m.flag_bits & _UTF8_NAME}
    sample = b"\n".join(name for name in raw.values() if not name.isascii())
    guess = chardet.detect(
        sample, include_encodings=_NAME_ENCODINGS, no_match_encoding="cp437", compat_names=False
    )
    for member in members:
        name = member.orig_filename
        yield nfc(
            raw[member].decode(guess["encoding"] or "cp437", "replace") if member in raw else name
        )


def _has_idle_top_folder(files: Sequence[_Names]) -> bool:
    """Tell whether all files lie in one folder, whose name gives no repeats and no caption."""
    tops = {parts[0] if len(parts) > 1 else None for parts in files}
    return len(tops) == 1 and (top := tops.pop()) is not None and not repeats_and_subject([top])[1]


def _require_usable(archive: Path, files: dict[PurePosixPath, ZipInfo]) -> None:
    if not any(names_media(file.name) for file in files):
        advice = "Choose a zip of pictures and their captions. A zip inside it is not opened."
        raise Refused(f"There are no pictures or clips in {archive}.", advice)
    if any(member.flag_bits & _ENCRYPTED for member in files.values()):
        raise Refused(f"{archive} needs a password.", _UNPACK_IT)
    # zipfile never reads beyond the size that a member declares.
    require_room(archive.parent, sum(each.file_size + _CLUSTER_BYTES for each in files.values()))


def _unpack(
    archive: ZipFile,
    files: dict[PurePosixPath, ZipInfo],
    folder: Path,
    digest: str,
    reporter: Reporter,
) -> None:
    # The name is the same each time, so what a killed attempt has left goes now.
    partial = folder.with_name(f".{digest[:12]}{PARTIAL_SUFFIX}")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir()
        for done, (place, member) in enumerate(files.items()):
            (partial / place).parent.mkdir(parents=True, exist_ok=True)
            with (partial / place).open("xb") as file:
                for chunk in _content(archive, member):
                    reporter.progress("Unpacking", done, len(files))
                    file.write(chunk)
                file.flush()
                os.fsync(file.fileno())
        Store(partial / _ORIGIN).write({"digest": digest})
        rename(partial, folder)
    except OSError as error:
        raise WriteFailed(folder, error) from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _content(archive: ZipFile, member: ZipInfo) -> Iterator[bytes]:
    try:
        with archive.open(member) as source:
            while chunk := source.read(_CHUNK_BYTES):
                yield chunk
    except OSError as error:  # As from bzip2, or for an offset outside the file.
        raise BadZipFile(error) from error


@contextlib.contextmanager
def _reading(archive: Path) -> Iterator[None]:
    try:
        yield
    except NotImplementedError as error:
        # Windows Explorer takes Deflate64 for a large zip.
        cause = f"{archive} is compressed in a way that Impasto cannot read."
        raise Refused(cause, _UNPACK_IT) from error
    except (BadZipFile, EOFError, UnicodeError, zlib.error, lzma.LZMAError) as error:
        cause = f"{archive} is cut off, damaged or not a zip. Nothing was unpacked."
        raise Refused(cause, "Download or copy it again.") from error
