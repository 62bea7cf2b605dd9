"""Reads a file that lists the pictures to train, with their captions.

sd-scripts and ai-toolkit have a JSON object with a path for each key; sd-scripts also has one
row on each line.
"""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from impasto.dataset.captions.encodings import decode_text
from impasto.dataset.captions.tables import Row, json_rows, names_in
from impasto.dataset.captions.text import Caption, lines_of
from impasto.dataset.folders.walk import folded, stem_of
from impasto_system.errors import Refused

_FORM = 'It should look like {"cat.jpg": {"caption": "a cat"}}, in UTF-8.'


def read_caption_list(file: Path, separator: str = ",") -> dict[str, Caption]:
    """Returns the captions by their pictures' paths, as written but with forward slashes.

    `separator` goes between a caption and its tags.
    """
    try:
        text, guess = decode_text(file.read_bytes())
        rows = json_rows(text, bare_text=False)
        captions = {_name(row): Caption(_lines(row.values, separator), guess) for row in rows}
    except OSError as error:
        cause = f"The list of captions {file} cannot be opened: {error.strerror}."
        raise Refused(cause, "Check data.folders.caption_list.") from error
    except ValueError as error:
        raise Refused(f"The list of captions {file} cannot be read: {error}.", _FORM) from error
    if not captions:
        raise Refused(f"{file} lists no pictures.", _FORM)
    return captions


def picture_names(names: Collection[str], pictures: Collection[str]) -> dict[str, str]:
    """Returns each name's picture. A name may lack its extension, or be of another machine."""
    known = {folded(stem_of(path)): path for path in pictures} | {folded(p): p for p in pictures}
    claims = []
    for name in names:
        parts = folded(name).split("/")
        tails = ("/".join(parts[start:]) for start in range(len(parts)))
        claims += [(-start, name, known[t]) for start, t in enumerate(tails) if t in known][:1]
    # Of two names that end alike, the one that loses fewer folders has the picture.
    return {name: picture for picture, name in {p: n for _, n, p in sorted(claims)}.items()}


def _name(row: Row) -> str:
    names = names_in(row.values)
    if row.problem or not names:
        raise ValueError(f"{row.place} {row.problem or 'names no picture'}")
    if not all(isinstance(row.values.get(key) or "", str) for key in ("caption", "tags")):
        raise ValueError(f"{row.place} has a caption that is not text")
    return names[0].replace("\\", "/")


def _lines(row: dict[str, Any], separator: str) -> tuple[str, ...]:
    text, tag_text = (row.get(key) or "" for key in ("caption", "tags"))
    # A row may come with its tags after the caption already. Here every line gets them.
    text = text.removesuffix(f", {tag_text}") if tag_text else text
    # Half of an escaped emoji is not valid Unicode, and must not reach a tokenizer.
    caption, tags = (lines_of(each.encode(errors="replace").decode()) for each in (text, tag_text))
    lines = (separator.join(filter(None, (line, *tags))) for line in caption or [""])
    return tuple(filter(None, lines))
