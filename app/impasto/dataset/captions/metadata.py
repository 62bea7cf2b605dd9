"""Captions from tables such as `metadata.jsonl` and `metadata.csv`, and from a picture's JSON."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from impasto.dataset.captions.encodings import as_typed, decode_text
from impasto.dataset.captions.tables import (
    CAPTION_KEYS,
    CLIP_KEYS,
    PICTURE_KEYS,
    Row,
    csv_rows,
    json_document,
    json_row,
    json_rows,
    names_in,
)
from impasto.dataset.captions.text import MAX_CAPTION_BYTES, Caption, lines_of
from impasto.dataset.folders.unused import NAMED_FOR_CAPTIONS
from impasto.dataset.folders.walk import folded, stem_of

MAX_METADATA_BYTES = 512 * 2**20
# Any other table is read at every scan only on the chance that it holds captions.
MAX_OTHER_BYTES = 32 * 2**20

# sd-scripts' tools write meta_cap, meta_clean and meta_lat, each from the one before.
_USUAL_NAME = re.compile(r"metadata|captions?|meta_(cap|cap_dd|clean|lat)")
_NO_CAPTIONS = (
    *(*PICTURE_KEYS, *CLIP_KEYS, "id", "url", "hash", "md5", "sha256", "split", "source"),
    *("license", "licence", "author", "date"),
)
_ANSWERS = ("response", "answer")
_NUMBER = re.compile(r"[-+\d.,:/% ]+")


class _BadRow(Exception):
    """Its message finishes the sentence "Line 3 ..."."""


class _TooLarge(OSError):
    pass


@dataclass
class Metadata:
    captions: dict[str, Caption] = field(default_factory=dict)  # By the picture's path.
    notices: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)  # Files that gave neither.


def read_metadata(root: Path, files: list[str], pictures: Collection[str]) -> Metadata:
    """All paths are below `root`. Of two files that name a picture, `_rank` picks one."""
    metadata = Metadata()
    finder = _Finder(root, pictures if files else ())
    sources: dict[str, str] = {}
    outranked: Counter[tuple[str, str]] = Counter()
    for file in sorted(files, key=_rank, reverse=True):
        captions, notice = _read_table(root, file, finder)
        if not captions and not NAMED_FOR_CAPTIONS.search(_stem(file)):
            metadata.unused.append(file)
            continue
        if notice:
            metadata.notices.append(notice)
        elif not captions:
            metadata.unused.append(file)
        for path, caption in captions.items():
            source = sources.setdefault(path, file)
            if metadata.captions.setdefault(path, caption).lines != caption.lines:
                outranked[file, source] += 1
    metadata.notices += [
        f"{file} has other captions than {source} for {count:,} of the pictures, and those are "
        "not used. Move the file that you do not want."
        for (file, source), count in outranked.items()
    ]
    metadata.notices += [
        f"{file} gives the captions of {count:,} of the pictures, unless they have a caption file."
        for file, count in Counter(sources.values()).items()
        if not _USUAL_NAME.fullmatch(_stem(file))
    ]
    return metadata


def add_sidecars(metadata: Metadata, root: Path, sidecars: Mapping[str, str]) -> None:
    """Read the JSON files of pictures that have no caption yet. `sidecars` is by picture."""
    described = []
    for picture, file in sidecars.items():
        try:
            text, guess = _read_text(root / file, MAX_OTHER_BYTES)
            document = json_document(text)
            row = json_row("", {"caption": document} if isinstance(document, str) else document)
            lines = _caption_in(row.values, any_column=False)
        except (OSError, ValueError, _BadRow):
            lines = ()
        if lines:
            metadata.captions[picture] = Caption(lines, guess)
            if next(filter(row.values.get, CAPTION_KEYS), None) == "description":
                described.append(file)
        else:
            metadata.unused.append(file)
    # Downloaders and photo libraries write these, with whatever was said of the picture there.
    if described:
        metadata.notices.append(
            f"The description in a JSON file beside it, such as {described[0]}, is the caption of "
            f"{len(described):,} of the pictures. A caption file takes its place."
        )


def _stem(file: str) -> str:
    return PurePosixPath(file).stem.lower()


def _rank(file: str) -> tuple[object, ...]:
    stem = _stem(file)
    is_usual = bool(_USUAL_NAME.fullmatch(stem))
    is_first_choice = stem == "metadata" and file.lower().endswith(".jsonl")
    return is_first_choice, is_usual, file.count("/"), stem == "metadata", stem, file


def _read_table(root: Path, file: str, finder: "_Finder") -> tuple[dict[str, Caption], str | None]:
    """Return the captions by picture, and a notice of what could not be used."""
    is_for_captions = bool(NAMED_FOR_CAPTIONS.search(_stem(file)))
    try:
        limit = MAX_METADATA_BYTES if is_for_captions else MAX_OTHER_BYTES
        text, guess = _read_text(root / file, limit)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        remedy = "Check that you may read it."
        if isinstance(error, _TooLarge):
            remedy = "Split it into one file for each subfolder, or remove the columns not needed."
        elif isinstance(error, UnicodeError):
            remedy = "Save it again as plain text in UTF-8."
        return {}, f"The captions in {file} are not used: it cannot be read ({reason}). {remedy}"
    is_csv = file.lower().endswith((".csv", ".tsv"))
    lines: dict[str, list[str]] = defaultdict(list)
    bad: list[str] = []
    for row in (csv_rows if is_csv else json_rows)(text, bare_text=is_for_captions):
        try:
            names, caption = _names(row), _caption_in(row.values, any_column=is_for_captions)
            for picture in finder.find(posixpath.dirname(file), names):
                lines[picture] += caption
        except _BadRow as error:
            bad.append(f"{row.place} {error}")
    captions = {path: Caption(tuple(dict.fromkeys(c)), guess) for path, c in lines.items() if c}
    if not bad:
        return captions, None
    rest = f"; and {len(bad) - 3:,} more" if len(bad) > 3 else ""
    form = 'A row looks like {"file_name": "cat.jpg", "text": "a cat"}.'
    if is_csv:
        form = 'Below the header file_name,text a row looks like cat.jpg,"a cat".'
    return captions, f"Rows of {file} are not used: {'; '.join(bad[:3])}{rest}. {form}"


def _read_text(path: Path, limit: int) -> tuple[str, str | None]:
    if not path.is_file():
        raise OSError("it is not an ordinary file")
    if path.stat().st_size > limit:
        raise _TooLarge(f"it is over the limit of {limit // 2**20} MiB")
    return decode_text(path.read_bytes())


def _names(row: Row) -> list[str]:
    if row.problem:
        raise _BadRow(row.problem)
    if not (names := names_in(row.values)):
        raise _BadRow("has no file_name or image_path")
    return names


def _caption_in(values: dict[str, Any], *, any_column: bool) -> tuple[str, ...]:
    keys = [key for key in CAPTION_KEYS if key in values]
    answers = [key for key in _ANSWERS if isinstance(values.get(key), str)]
    if keys[:1] == ["prompt"] and answers:
        # The prompt may be what a captioning model was asked, or what made the picture.
        raise _BadRow(f"has both prompt and {answers[0]} (rename the right one to caption)")
    if not keys and any_column:
        # Hugging Face leaves the column's name free, and marks other files by theirs.
        keys = [
            key
            for key, value in values.items()
            if not key.endswith(_NO_CAPTIONS)
            and isinstance(value, str)
            and not _NUMBER.fullmatch(value)
        ]
        if len(keys) > 1:
            raise _BadRow(f"has no text, caption or prompt (rename one of {', '.join(keys)})")
    if not keys:
        raise _BadRow("has no text, caption or prompt")
    return next(filter(None, (_caption(key, values[key]) for key in keys)), ())


def _caption(key: str, value: Any) -> tuple[str, ...]:
    parts = value if isinstance(value, list) else [] if value is None else [value]
    if any(type(part) not in (str, int) for part in parts):
        raise _BadRow(f"has a {key} that is not text")
    text = (", " if key == "tags" else "\n").join(map(str, parts))
    # Half of an escaped emoji is not valid Unicode, and must not reach a tokenizer.
    content = text.encode(errors="replace")
    if len(content) > MAX_CAPTION_BYTES:
        raise _BadRow(f"has a {key} of over {MAX_CAPTION_BYTES // 1024} KiB")
    try:
        return lines_of(as_typed(content.decode()))
    except UnicodeError as error:
        raise _BadRow(f"has a {key} that is not text") from error


class _Finder:
    """Finds the picture that a row names, though the row was written on another machine."""

    def __init__(self, root: Path, pictures: Collection[str]) -> None:
        self._root = root
        self._exact = pictures
        self._loose = {folded(path): path for path in pictures}
        self._folders = {posixpath.dirname(path) for path in pictures}
        self._by_stem, self._by_name = defaultdict(list), defaultdict(list)
        for path in pictures:
            folder, name = posixpath.split(folded(path))
            self._by_stem[posixpath.join(folder, stem_of(name))].append(path)
            for key in {name, stem_of(name)}:
                self._by_name[key].append(path)

    def find(self, folder: str, names: list[str]) -> list[str]:
        """A name without an extension stands for every picture of that stem."""
        if found := [picture for name in names for picture in self._named(folder, name)]:
            return found
        raise _BadRow(f"names {names[0][-80:]!r}, which is not among the pictures")

    def _named(self, folder: str, name: str) -> list[str]:
        written = name.replace("\\", "/")
        if pictures := self._at(posixpath.join(folder, written)):
            return pictures
        elsewhere = self._root / folder / written
        if _exists(elsewhere):
            real = elsewhere.parent.resolve() / elsewhere.name
            return self._at(real.as_posix().removeprefix(f"{self._root.resolve().as_posix()}/"))
        if "/" not in written and folder not in self._folders:
            # A table beside the folder of its pictures may give their names alone.
            namesakes = self._by_name.get(folded(written), [])
            below = [path for path in namesakes if not folder or path.startswith(f"{folder}/")]
            return below if len(below) == 1 else []
        return next(filter(None, map(self._at, self._tails(folder, written))), [])

    def _tails(self, folder: str, written: str) -> Iterator[str]:
        """kohya's paths are absolute, or start wherever it was run: their ends still hold."""
        parts = written.split("/")
        is_absolute = bool(re.match(r"([a-zA-Z]:|~)?/", written))
        own_name = folded((self._root / folder).name)
        for start in range(1, len(parts)):
            if is_absolute or folded(parts[start - 1]) == own_name:
                yield posixpath.join(folder, *parts[start:])

    def _at(self, path: str) -> list[str]:
        path = posixpath.normpath(path)
        picture = path if path in self._exact else self._loose.get(folded(path))
        return [picture] if picture else self._by_stem.get(folded(path), [])


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except (OSError, ValueError):  # A name that is too long, or holds a null.
        return False
