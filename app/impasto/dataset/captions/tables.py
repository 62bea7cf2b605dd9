"""Splits a JSONL, JSON or CSV file of captions into rows, however its owner laid it out."""

import ast
import contextlib
import csv
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from impasto.dataset.media.formats import names_media

PICTURE_KEYS = (
    *("file_name", "image_path", "image", "filename", "file", "path"),
    *("file_path", "filepath", "image_name", "image_file", "img", "media_path"),
)
CLIP_KEYS = ("video_path", "video", "video_name", "video_file")
CAPTION_KEYS = ("caption", "text", "prompt", "captions", "description", "tags")

# Columns of the pictures that go with the one that a caption describes.
_COMPANION = re.compile(r"source|src|input|init|before|edit_|control|cond|mask|ref|thumb|url")
_LIST_OF_TEXTS = re.compile(r"""\[["'].*["']\]""", re.DOTALL)
_BEFORE_A_ROW = re.compile(r"^(?=[ \t]*\{)", re.MULTILINE)
_LAST_COMMA = re.compile(r",(?=\s*\}[\s,\]]*\Z)")
_VALUE = re.compile(r"[^\s,\[\]]")
_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 20


class Row(NamedTuple):
    place: str  # Such as "line 3".
    values: dict[str, Any]
    problem: str | None = None  # Goes on from the place.


def json_rows(text: str, *, bare_text: bool) -> Iterator[Row]:
    """With `bare_text`, {"cat.jpg": "a cat"} is a caption, though nothing in it says so."""
    try:
        values = [(1, json_document(text))]
    except ValueError:
        values = list(_json_values(text))
    for number, value in values:
        if isinstance(value, list):
            yield from _entries(value)
        elif isinstance(value, dict) and not _has_name(value) and len(values) == 1:
            yield from _unwrapped(value, bare_text)
        else:
            yield json_row(f"line {number}", value)


def json_document(text: str) -> Any:
    """Parse one value. An object may have a last comma, and a comment or a code fence around it."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text, strict=False)
    before, brace, rest = text.partition("{")
    inside, _, after = rest.rpartition("}")
    if "{" in after or '"' in before + after:
        raise ValueError("it holds more than one value")
    try:
        return json.loads(_LAST_COMMA.sub("", f"{brace}{inside}}}"), strict=False)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def json_row(place: str, value: object) -> Row:
    if not isinstance(value, dict):
        return Row(place, {}, "is not a JSON object")
    return Row(place, {_column(key): cell for key, cell in value.items()})


def names_in(values: dict[str, Any]) -> list[str]:
    """Find a row's picture, its clip, or both. Under an unknown key, one is told by its ending."""
    texts = {_column(key): cell.strip() for key, cell in values.items() if isinstance(cell, str)}
    known = (next(filter(None, map(texts.get, keys)), "") for keys in (PICTURE_KEYS, CLIP_KEYS))
    if (names := list(filter(None, known))) or not _has_caption(values):
        return names
    others = (cell for key, cell in texts.items() if not _COMPANION.search(key))
    names = list({cell for cell in others if names_media(cell)})
    return names if len(names) == 1 else []


def csv_rows(text: str, *, bare_text: bool) -> Iterator[Row]:
    """With `bare_text`, a file with no header has a name and a caption on each line."""
    lines = io.StringIO(text, newline=None).readlines()
    layout = _find_header(lines) or (_without_header(lines) if bare_text else None)
    if layout is None:
        yield Row("line 1", {}, "is not a header with file_name, image or video")
        return
    start, delimiter, columns = layout
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        first = start + reader.line_num
        place, problem = f"line {first + 1}", None
        try:
            cells = _trimmed(next(reader))
        except StopIteration:
            return
        except csv.Error as error:
            cells, problem = [], f"has a stray quotation mark or is too long ({error})"
        if len(cells) > len(columns):
            cells, problem = [], "has more cells than the header"
        if problem and start + reader.line_num == first + 1:
            cells = _with_unquoted_caption(lines[first], delimiter, columns)
        if problem and not cells:
            yield Row(place, {}, problem)
        elif cells and list(map(_column, cells)) != columns:
            pairs = itertools.zip_longest(columns, cells, fillvalue="")
            yield Row(place, {column: _unpacked(cell) for column, cell in pairs})


def _with_unquoted_caption(line: str, delimiter: str, columns: list[str]) -> list[str]:
    """A last caption that was typed without quotation marks around it runs to the line's end."""
    if columns[-1] not in CAPTION_KEYS or line.count('"') % 2:
        return []
    cell = rf' *+("[^"]*+"|[^"{delimiter}]*+)[{delimiter}]'
    match = re.match(cell * (len(columns) - 1) + "(.*)", line.rstrip(f"{delimiter} \n"))
    return [*(each.strip('"') for each in match.groups()[:-1]), match.groups()[-1]] if match else []


def _unpacked(cell: str) -> Any:
    """pandas writes a list of tags or captions as Python shows it."""
    if _LIST_OF_TEXTS.fullmatch(cell):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(cell)
    return cell


def _column(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _has_name(value: dict[str, Any]) -> bool:
    names = (_column(key) for key, cell in value.items() if isinstance(cell, str))
    return any(name in PICTURE_KEYS + CLIP_KEYS for name in names) or bool(names_in(value))


def _has_caption(columns: Iterable[str]) -> bool:
    return any(_column(name) in CAPTION_KEYS for name in columns)


def _json_values(text: str) -> Iterator[tuple[int, object]]:
    """Yield each value with its line's number, and None for a line that is not JSON.

    An editor may have spread a row over several lines, or left a comma after the last.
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


def _entries(values: list[Any]) -> Iterator[Row]:
    return (json_row(f"entry {number}", value) for number, value in enumerate(values, 1))


def _unwrapped(document: dict[str, Any], bare_text: bool) -> Iterator[Row]:
    """Read an object that holds a list of rows, or that has a key for each picture."""
    lists = {
        key: value
        for key, value in document.items()
        if isinstance(value, list) and value and isinstance(value[0], dict) and _has_name(value[0])
    }
    if "images" in lists and isinstance(document.get("annotations"), list):
        yield from _coco_rows(lists["images"], document["annotations"])
    elif lists:
        yield from _entries([row for rows in lists.values() for row in rows])
    else:
        for number, (name, value) in enumerate(document.items(), 1):
            if bare_text and not isinstance(value, dict):
                value = {"caption": value}
            row = json_row(f"entry {number}", value)
            both = row.values.get("caption"), row.values.get("tags")
            if all(part and isinstance(part, str) for part in both):  # As sd-scripts trains them.
                row.values["caption"] = ", ".join(map(str, both))
            yield row._replace(values={"file_name": name} | row.values)


def _coco_rows(images: list[Any], annotations: list[Any]) -> Iterator[Row]:
    names = {str(row.values.get("id")): row.values.get("file_name") for row in _entries(images)}
    for row in _entries(annotations):
        row.values["file_name"] = names.get(str(row.values.get("image_id")))
        yield row


def _find_header(lines: list[str]) -> tuple[int, str, list[str]] | None:
    """Return where the rows start, the delimiter and the columns. A title may come first."""
    headers = [
        (number, delimiter, columns)
        for number, line in enumerate(lines[:_MOST_TITLE_LINES], 1)
        for delimiter in _DELIMITERS
        if len(columns := list(map(_column, _cells(line, delimiter)))) > 1
        and not any(map(names_media, columns))
    ]
    named = (each for each in headers if _has_name(dict.fromkeys(each[2], "")))
    return next(itertools.chain(named, (each for each in headers if _has_caption(each[2]))), None)


def _without_header(lines: list[str]) -> tuple[int, str, list[str]] | None:
    first = next((line for line in lines if line.strip()), "")
    match = re.match(rf'"?[^{_DELIMITERS}]+\.\w{{2,5}}"? *([{_DELIMITERS}])', first)
    return (0, match[1], ["file_name", "caption"]) if match else None


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return _trimmed(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
    except csv.Error:
        return []


def _trimmed(cells: list[str]) -> list[str]:
    while cells and not cells[-1].strip():
        cells.pop()
    return cells
