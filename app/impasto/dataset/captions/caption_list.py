"""Reads a file that lists the pictures to train, with their captions.

sd-scripts and ai-toolkit have a JSON object with a path for each key; sd-scripts also has one
row on each line.
"""

import sys
from collections.abc import Collection
from pathlib import Path

from impasto.dataset.captions.tables import json_rows
from impasto.dataset.captions.text import Caption, UnusableCaption, lines_of, read_text
from impasto.dataset.folders.walk import folded, stem_of
from impasto_system.errors import Refused
from impasto_system.text import valid_unicode

_EXAMPLE = 'It should look like {"cat.jpg": {"caption": "a cat"}}, in UTF-8.'


def read_caption_list(file: Path, separator: str = ",") -> dict[str, Caption]:
    """Return the captions by their pictures' paths, as written but with forward slashes.

    `separator` goes between a caption and its tags.
    """
    try:
        content, guess = read_text(file, sys.maxsize, "")
    except UnusableCaption as error:
        cause = f"The list of captions {file} {error.problem}."
        raise Refused(cause, "Check data.folders.caption_list.") from error
    captions = {}
    for row in json_rows(content, bare_text=False):
        names = row.names()
        text, tags = (row.values.get(key) or "" for key in ("caption", "tags"))
        if row.problem or not (names and isinstance(text, str) and isinstance(tags, str)):
            problem = row.problem or ("has a caption that is not text" if names else "has no name")
            cause = f"The list of captions {file} cannot be read: {row.place} {problem}."
            raise Refused(cause, _EXAMPLE)
        captions[names[0].replace("\\", "/")] = Caption(_with_tags(text, tags, separator), guess)
    if not captions:
        raise Refused(f"{file} lists no pictures.", _EXAMPLE)
    return captions


def match_names(names: Collection[str], pictures: Collection[str]) -> dict[str, str]:
    """Map each picture to its listed name, which may lack the extension or have more folders."""
    known = {folded(stem_of(path)): path for path in pictures} | {folded(p): p for p in pictures}
    claims = []
    for name in names:
        parts = folded(name).split("/")
        for dropped in range(len(parts)):
            if picture := known.get("/".join(parts[dropped:])):
                claims.append((-dropped, name, picture))
                break
    # If two names match a picture, the one that dropped fewer folders sorts last and wins.
    return {picture: name for _, name, picture in sorted(claims)}


def _with_tags(text: str, tags: str, separator: str) -> tuple[str, ...]:
    """Append the tags to every line. `json_rows` may have appended them to the last already."""
    lines = lines_of(valid_unicode(text.removesuffix(f", {tags}") if tags else text))
    tag_lines = lines_of(valid_unicode(tags))
    joined = (separator.join(filter(None, (line, *tag_lines))) for line in lines or [""])
    return tuple(filter(None, joined))
