"""Captions from `metadata.jsonl`: Hugging Face's `file_name` rows and kohya's `image_path` rows."""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from impasto.dataset.captions import MAX_CAPTION_BYTES, Caption, lines_of
from impasto.dataset.encodings import as_typed, decode_text
from impasto.dataset.walk import folded

MAX_METADATA_BYTES = 512 * 2**20

_NAME_KEYS = ("file_name", "image_path", "image", "filename", "file", "path")
_CAPTION_KEYS = ("caption", "text", "prompt", "captions", "description", "tags")
_BEFORE_A_ROW = re.compile(r"^(?=[ \t]*\{)", re.MULTILINE)
_LAST_COMMA = re.compile(r",(?=\s*\}[\s,\]]*\Z)")
_VALUE = re.compile(r"[^\s,\[\]]")


class _BadRow(Exception):
    """Its message finishes the sentence "Line 3 ..."."""


@dataclass
class Metadata:
    captions: dict[str, Caption] = field(default_factory=dict)  # By the picture's path.
    notices: list[str] = field(default_factory=list)


def read_metadata(root: Path, files: list[str], pictures: Collection[str]) -> Metadata:
    """All paths are below `root`. Of two files that name a picture, the inner one counts."""
    metadata = Metadata()
    finder = _Finder(root, pictures if files else ())
    for file in sorted(files, key=lambda file: file.count("/")):
        try:
            text, guess = _read_text(root / file)
        except (OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", None) or error
            metadata.notices.append(
                f"The captions in {file} are not used: it cannot be read ({reason}). "
                "Save it again as plain text in UTF-8."
            )
            continue
        lines: dict[str, list[str]] = defaultdict(list)
        bad: list[str] = []
        for number, row in _rows(text):
            try:
                name, caption = _name_and_caption(row)
                lines[finder.find(posixpath.dirname(file), name)] += caption
            except _BadRow as error:
                bad.append(f"line {number} {error}")
        for path, found in lines.items():
            if found:
                metadata.captions[path] = Caption(tuple(dict.fromkeys(found)), guess)
        if bad:
            rest = f"; and {len(bad) - 3:,} more" if len(bad) > 3 else ""
            metadata.notices.append(
                f"Rows of {file} are not used: {'; '.join(bad[:3])}{rest}. "
                'A row looks like {"file_name": "cat.jpg", "text": "a cat"}.'
            )
    return metadata


def _read_text(path: Path) -> tuple[str, str | None]:
    if not path.is_file():
        raise OSError("it is not an ordinary file")
    if path.stat().st_size > MAX_METADATA_BYTES:
        raise OSError(f"it is over the limit of {MAX_METADATA_BYTES // 2**20} MiB")
    return decode_text(path.read_bytes())


def _rows(text: str) -> Iterator[tuple[int, object]]:
    """Each value with its line's number, and None for a line that is not JSON.

    An editor may have spread a row over several lines, or made one list of all the rows.
    """
    decoder = json.JSONDecoder(strict=False)
    number = 1
    # Not splitlines: it also splits at characters that JSON allows within a caption.
    for part in _BEFORE_A_ROW.split(re.sub(r"\r\n?", "\n", text)):
        part = _LAST_COMMA.sub(" ", part)
        counted = end = 0
        while value := _VALUE.search(part, end):
            number += part.count("\n", counted, value.start())
            counted = value.start()
            try:
                row, end = decoder.raw_decode(part, counted)
            except (ValueError, RecursionError):
                row, end = None, len(part)
            yield number, row
        number += part.count("\n", counted)


def _name_and_caption(row: object) -> tuple[str, tuple[str, ...]]:
    if not isinstance(row, dict):
        raise _BadRow("is not a JSON object")
    values = {key.strip().lower(): value for key, value in row.items()}
    name_key = next((key for key in _NAME_KEYS if isinstance(values.get(key), str)), None)
    if name_key is None:
        raise _BadRow("has no file_name or image_path")
    keys = [key for key in _CAPTION_KEYS if key in values]
    if not keys:
        # Hugging Face leaves the column's name free, and marks other files by theirs.
        others = (key for key in values if not key.endswith((*_NAME_KEYS, "id", "url")))
        keys = [key for key in others if isinstance(values[key], str)]
        if len(keys) != 1:
            among = f" (rename one of {', '.join(keys)})" if keys else ""
            raise _BadRow(f"has no text, caption or prompt{among}")
    captions = (_caption(key, values[key]) for key in keys)
    return values[name_key].strip(), next(filter(None, captions), ())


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

    def find(self, folder: str, name: str) -> str:
        written = name.replace("\\", "/")
        if picture := self._at(posixpath.join(folder, written)):
            return picture
        elsewhere = self._root / folder / written
        if _exists(elsewhere):
            real = elsewhere.parent.resolve() / elsewhere.name
            tails = [real.as_posix().removeprefix(f"{self._root.resolve().as_posix()}/")]
        else:
            tails = list(self._tails(folder, written))
        if picture := next(filter(None, map(self._at, tails)), None):
            return picture
        raise _BadRow(f"names {name[-80:]!r}, which is not among the pictures")

    def _tails(self, folder: str, written: str) -> Iterator[str]:
        """kohya's paths are absolute, or start wherever it was run: their ends still hold."""
        parts = written.split("/")
        is_absolute = bool(re.match(r"([a-zA-Z]:|~)?/", written))
        own_name = folded((self._root / folder).name)
        for start in range(1, len(parts)):
            if is_absolute or folded(parts[start - 1]) == own_name:
                yield posixpath.join(folder, *parts[start:])

    def _at(self, path: str) -> str | None:
        path = posixpath.normpath(path)
        return path if path in self._exact else self._loose.get(folded(path))


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except (OSError, ValueError):  # A name that is too long, or holds a null.
        return False
