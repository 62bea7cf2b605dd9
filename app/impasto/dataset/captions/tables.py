"""Splits a JSONL, JSON or CSV file of captions into rows, accepting the common layouts."""

import ast
import csv
import io
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from impasto.dataset.media.formats import names_media

PICTURE_KEYS = (
    *("file_name", "image_path", "image", "filename", "file", "path"),
    *("file_path", "filepath", "image_name", "image_file", "img", "media_path"),
)
CLIP_KEYS = ("video_path", "video", "video_name", "video_file")
CAPTION_KEYS = ("caption", "text", "prompt", "captions", "description", "tags")

_NAME_KEYS = {*PICTURE_KEYS, *CLIP_KEYS}
# Columns that name a control picture, mask or thumbnail, not the captioned picture.
_COMPANION = re.compile(r"source|src|input|init|before|edit_|control|cond|mask|ref|thumb|url")
_LIST_OF_TEXTS = re.compile(r"""\[["'].*["']\]""", re.DOTALL)
# Matches where a JSONL row starts. That is not every line: jq indents a row over several.
_BEFORE_A_ROW = re.compile(r"^(?=[^\s}]| *\{.*\}$)", re.MULTILINE)
_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 20


class Row(NamedTuple):
    place: str  # Such as "line 3".
    values: dict[str, Any]  # By column, in lower case and with underscores.
    problem: str | None = None  # Follows `place` in a sentence: "is not a JSON object".

    def names(self) -> list[str]:
        """Return the row's picture and clip names. With no known key, go by file extension."""
        texts = {key: cell.strip() for key, cell in self.values.items() if isinstance(cell, str)}
        known = (next(filter(None, map(texts.get, keys)), "") for keys in (PICTURE_KEYS, CLIP_KEYS))
        if (names := list(filter(None, known))) or self.values.keys().isdisjoint(CAPTION_KEYS):
            return names
        others = {cell for key, cell in texts.items() if not _COMPANION.search(key)}
        names = list(filter(names_media, others))
        return names if len(names) == 1 else []


def parse_json(text: str) -> Any:
    """Parse the text as a single JSON value, or return None if it is not one."""
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None


def json_row(place: str, value: object) -> Row:
    if not isinstance(value, dict):
        return Row(place, {}, "is not a JSON object")
    return Row(place, {_column(key): cell for key, cell in value.items()})


def json_rows(text: str, *, bare_text: bool) -> Iterator[Row]:
    """Read JSON or JSONL. With `bare_text`, {"cat.jpg": "a cat"} is taken for a caption."""
    document = parse_json(text)
    if isinstance(document, list):
        yield from _entries(document)
    elif isinstance(document, dict) and not _is_row(document):
        yield from _unwrapped(document, bare_text)
    else:
        number = 1
        for lines in _BEFORE_A_ROW.split(re.sub(r"\r\n?", "\n", text)):
            if lines.strip():
                yield json_row(f"line {number}", parse_json(lines))
            number += lines.count("\n")


def csv_rows(text: str, *, bare_text: bool) -> Iterator[Row]:
    """Read CSV or TSV. With `bare_text`, a headerless file has a name and a caption per line."""
    lines = io.StringIO(text, newline=None).readlines()
    layout = _find_header(lines) or (_without_header(text) if bare_text else None)
    if layout is None:
        yield Row("line 1", {}, "is not a header with file_name, image or video")
        return
    start, delimiter, columns = layout
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    while (first := start + reader.line_num) < len(lines):
        try:
            cells = _trimmed(next(reader))
            problem = "has more cells than the header" if len(cells) > len(columns) else None
        except csv.Error as error:
            cells, problem = [], f"has a stray quotation mark or is too long ({error})"
        is_one_line = start + reader.line_num == first + 1
        if problem and is_one_line and (unquoted := _unquoted(lines[first], delimiter, columns)):
            cells, problem = unquoted, None
        if problem:
            yield Row(f"line {first + 1}", {}, problem)
        elif cells and list(map(_column, cells)) != columns:
            pairs = itertools.zip_longest(columns, cells, fillvalue="")
            yield Row(f"line {first + 1}", {column: _unpacked(cell) for column, cell in pairs})


def _column(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _is_row(value: object) -> bool:
    row = json_row("", value)
    return any(isinstance(row.values.get(key), str) for key in _NAME_KEYS) or bool(row.names())


def _entries(values: list[Any]) -> Iterator[Row]:
    return (json_row(f"entry {number}", value) for number, value in enumerate(values, 1))


def _unwrapped(document: dict[str, Any], bare_text: bool) -> Iterator[Row]:
    """Read an object that holds COCO captions, a list of rows, or a key for each picture."""
    lists = {k: v for k, v in document.items() if isinstance(v, list) and v and _is_row(v[0])}
    if "images" in lists and isinstance(document.get("annotations"), list):
        images = [row.values for row in _entries(lists["images"])]
        names = {str(image.get("id")): image.get("file_name") for image in images}
        for row in _entries(document["annotations"]):
            row.values["file_name"] = names.get(str(row.values.get("image_id")))
            yield row
    elif lists:
        yield from _entries([row for rows in lists.values() for row in rows])
    else:
        for number, (name, value) in enumerate(document.items(), 1):
            is_text = bare_text and not isinstance(value, dict)
            row = json_row(f"entry {number}", {"caption": value} if is_text else value)
            both = row.values.get("caption"), row.values.get("tags")
            if all(part and isinstance(part, str) for part in both):  # As sd-scripts trains them.
                row.values["caption"] = ", ".join(map(str, both))
            yield row._replace(values={"file_name": name} | row.values)


def _find_header(lines: list[str]) -> tuple[int, str, list[str]] | None:
    """Return where the rows start, the delimiter and the columns. A title may come first."""
    for keys in (_NAME_KEYS, {*CAPTION_KEYS}):
        for number, line in enumerate(lines[:_MOST_TITLE_LINES], 1):
            for delimiter in _DELIMITERS:
                # A longer line is no header, and would be over the csv module's limit.
                reader = csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True)
                columns = list(map(_column, _trimmed(next(reader))))
                if len(columns) > 1 and keys & {*columns} and not any(map(names_media, columns)):
                    return number, delimiter, columns
    return None


def _without_header(text: str) -> tuple[int, str, list[str]] | None:
    match = re.match(rf'"?[^{_DELIMITERS}\r\n]+\.\w{{2,5}}"? *([{_DELIMITERS}])', text.lstrip())
    return (0, match[1], ["file_name", "caption"]) if match else None


def _unquoted(line: str, delimiter: str, columns: list[str]) -> list[str] | None:
    """Split a line whose last cell, a caption, was written with no quotation marks around it."""
    if columns[-1] not in CAPTION_KEYS or line.count('"') % 2:
        return None
    cell = rf' *+("[^"]*+"|[^"{delimiter}]*+)[{delimiter}]'
    match = re.match(cell * (len(columns) - 1) + "(.*)", line.rstrip(f"{delimiter} \n"))
    if match is None:
        return None
    *cells, caption = match.groups()
    return [*(each.strip('"') for each in cells), caption]


def _unpacked(cell: str) -> Any:
    """Parse a cell like "['a', 'b']", as pandas writes lists. Return any other unchanged."""
    try:
        return ast.literal_eval(cell) if _LIST_OF_TEXTS.fullmatch(cell) else cell
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return cell


def _trimmed(cells: list[str]) -> list[str]:
    while cells and not cells[-1].strip():
        cells.pop()
    return cells
