"""Captions from tables such as `metadata.jsonl` and `metadata.csv`, and from a picture's JSON."""

import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from impasto.dataset.captions import tables
from impasto.dataset.captions.tables import CAPTION_KEYS
from impasto.dataset.captions.text import (
    MAX_CAPTION_BYTES,
    Caption,
    UnusableCaption,
    as_typed,
    lines_of,
    read_text,
)
from impasto.dataset.folders.unused import NAMED_FOR_CAPTIONS, Reason
from impasto.dataset.folders.walk import Found, folded, stem_of

MAX_METADATA_BYTES = 512 * 2**20
# A table not named for captions probably holds none, yet every scan reads it: keep that cheap.
MAX_OTHER_BYTES = 32 * 2**20

_IF_TOO_LARGE = "Split it into one file for each subfolder, or remove the columns not needed."
# sd-scripts' tools write meta_cap, meta_clean and meta_lat, each built from the previous file.
_USUAL_NAME = re.compile(r"metadata|captions?|meta_(cap|cap_dd|clean|lat)")
_NO_CAPTIONS = (
    *(*tables.PICTURE_KEYS, *tables.CLIP_KEYS, "id", "url", "hash", "md5", "sha256", "split"),
    *("source", "license", "licence", "author", "date"),
)
_NUMBER = re.compile(r"[-+\d.,:/% ]+")


class _BadRow(Exception):
    """A row that cannot be used. The message completes a sentence that starts "line 3"."""


@dataclass
class Metadata:
    captions: dict[str, Caption] = field(default_factory=dict)  # By the picture's path.
    notices: list[str] = field(default_factory=list)
    unused: dict[str, Reason] = field(default_factory=dict)  # Files with no caption or notice.


def read_metadata(root: Path, found: Found) -> Metadata:
    """Read a folder's tables, and then the JSON files of the pictures that have no caption yet."""
    metadata = Metadata()
    if found.tables:
        _add_tables(metadata, root, found)
    _add_sidecars(metadata, root, found)
    return metadata


def _add_tables(metadata: Metadata, root: Path, found: Found) -> None:
    finder = _Finder(root, found.pictures)
    sources: dict[str, str] = {}
    outranked: Counter[tuple[str, str]] = Counter()
    for file in sorted(found.tables, key=_precedence, reverse=True):
        captions, notice = _read_table(root, file, finder)
        if notice and (captions or NAMED_FOR_CAPTIONS.search(_stem(file))):
            metadata.notices.append(notice)
        elif not captions:
            metadata.unused[file] = "unused_table"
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


def _add_sidecars(metadata: Metadata, root: Path, found: Found) -> None:
    wanted = {
        picture: file
        for picture, file in found.sidecars.items()
        if not found.pictures[picture] and picture not in metadata.captions
    }
    for file in {*found.sidecars.values()} - {*wanted.values()}:
        metadata.unused[file] = "unused_sidecar"
    described = []
    for picture, file in wanted.items():
        try:
            text, guess = read_text(root / file, MAX_OTHER_BYTES, _IF_TOO_LARGE)
            # Captioning scripts save a model's answer as it came, in a code fence.
            document = tables.parse_json(text.strip().strip("`").removeprefix("json"))
            row = tables.json_row("", {"text": document} if isinstance(document, str) else document)
            lines = _caption_in(row.values, any_column=False)
        except (UnusableCaption, _BadRow):
            lines = ()
        if not lines:
            metadata.unused[file] = "unused_table"
            continue
        metadata.captions[picture] = Caption(lines, guess)
        if next(filter(row.values.get, CAPTION_KEYS), None) == "description":
            described.append(file)
    # Downloaders and photo libraries write descriptions too, and those may be poor captions.
    if described:
        metadata.notices.append(
            f"The description in a JSON file beside it, such as {described[0]}, is the caption of "
            f"{len(described):,} of the pictures. A caption file takes its place."
        )


def _stem(file: str) -> str:
    return PurePosixPath(file).stem.lower()


def _precedence(file: str) -> tuple[object, ...]:
    """Return a table's sort key. If two tables caption a picture, the higher key wins."""
    stem = _stem(file)
    is_usual = bool(_USUAL_NAME.fullmatch(stem))
    is_first_choice = stem == "metadata" and file.lower().endswith(".jsonl")
    return is_first_choice, is_usual, file.count("/"), stem == "metadata", stem, file


def _read_table(root: Path, file: str, finder: "_Finder") -> tuple[dict[str, Caption], str | None]:
    """Return the captions by picture, and a notice of what could not be used."""
    is_for_captions = bool(NAMED_FOR_CAPTIONS.search(_stem(file)))
    max_bytes = MAX_METADATA_BYTES if is_for_captions else MAX_OTHER_BYTES
    try:
        text, guess = read_text(root / file, max_bytes, _IF_TOO_LARGE)
    except UnusableCaption as error:
        return {}, f"The captions in {file} are not used: it {error.problem}. {error.advice}"
    if file.lower().endswith((".csv", ".tsv")):
        rows = tables.csv_rows(text, bare_text=is_for_captions)
        example = 'Below the header file_name,text a row looks like cat.jpg,"a cat".'
    else:
        rows = tables.json_rows(text, bare_text=is_for_captions)
        example = 'A row looks like {"file_name": "cat.jpg", "text": "a cat"}.'
    lines: dict[str, list[str]] = defaultdict(list)
    bad: list[str] = []
    for row in rows:
        try:
            if row.problem or not (names := row.names()):
                raise _BadRow(row.problem or "has no file_name or image_path")
            caption = _caption_in(row.values, any_column=is_for_captions)
            for picture in finder.find(posixpath.dirname(file), names):
                lines[picture] += caption
        except _BadRow as error:
            bad.append(f"{row.place} {error}")
    captions = {path: Caption(tuple(dict.fromkeys(c)), guess) for path, c in lines.items() if c}
    if not bad:
        return captions, None
    rest = f"; and {len(bad) - 3:,} more" if len(bad) > 3 else ""
    return captions, f"Rows of {file} are not used: {'; '.join(bad[:3])}{rest}. {example}"


def _caption_in(values: dict[str, Any], *, any_column: bool) -> tuple[str, ...]:
    """Return the lines of a row's caption. With `any_column`, its only text column will do."""
    keys = [key for key in CAPTION_KEYS if key in values]
    answers = [key for key in ("response", "answer") if isinstance(values.get(key), str)]
    if keys and keys[0] == "prompt" and answers:
        # The prompt may be what a captioning model was asked, or what made the picture.
        raise _BadRow(f"has both prompt and {answers[0]} (rename the right one to caption)")
    if not keys and any_column:
        # Hugging Face allows any name for the caption column, so rule out the other columns.
        texts = (k for k, v in values.items() if isinstance(v, str) and not _NUMBER.fullmatch(v))
        keys = [key for key in texts if not key.endswith(_NO_CAPTIONS)]
        if len(keys) > 1:
            raise _BadRow(f"has no text, caption or prompt (rename one of {', '.join(keys)})")
    if not keys:
        raise _BadRow("has no text, caption or prompt")
    return next(filter(None, (_lines_in(key, values[key]) for key in keys)), ())


def _lines_in(key: str, cell: Any) -> tuple[str, ...]:
    if cell is None:
        return ()
    parts = cell if isinstance(cell, list) else [cell]
    if any(type(part) not in (str, int) for part in parts):
        raise _BadRow(f"has a {key} that is not text")
    try:
        text = as_typed((", " if key == "tags" else "\n").join(map(str, parts)))
    except UnicodeError as error:
        raise _BadRow(f"has a {key} that is not text") from error
    if len(text.encode()) > MAX_CAPTION_BYTES:
        raise _BadRow(f"has a {key} of over {MAX_CAPTION_BYTES // 1024} KiB")
    return lines_of(text)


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
        """Find the pictures with these names. A name with no extension matches any extension."""
        if found := [picture for name in names for picture in self._named(folder, name)]:
            return found
        raise _BadRow(f"names {names[0][-80:]!r}, which is not among the pictures")

    def _named(self, folder: str, name: str) -> list[str]:
        written = name.replace("\\", "/")
        if pictures := self._at(posixpath.join(folder, written)):
            return pictures
        elsewhere = self._root / folder / written
        if os.path.exists(elsewhere):  # noqa: PTH110 (it never raises)
            real = elsewhere.parent.resolve() / elsewhere.name
            return self._at(real.as_posix().removeprefix(f"{self._root.resolve().as_posix()}/"))
        if "/" not in written and folder not in self._folders:
            # A table beside the folder of its pictures may give their names alone.
            namesakes = self._by_name.get(folded(written), [])
            below = [path for path in namesakes if not folder or path.startswith(f"{folder}/")]
            return below if len(below) == 1 else []
        return next(filter(None, map(self._at, self._tails(folder, written))), [])

    def _tails(self, folder: str, written: str) -> Iterator[str]:
        """Yield shorter forms of a path: sd-scripts' are absolute or relative to where it ran."""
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
