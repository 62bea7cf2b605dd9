"""Reads a file that lists the pictures to train, with their captions.

sd-scripts and ai-toolkit have a JSON object with a path for each key; sd-scripts also has one
row on each line.
"""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from impasto.dataset.captions import Caption, lines_of
from impasto.dataset.encodings import decode_text
from impasto.dataset.walk import folded, stem_of
from impasto_common.documents import load_json
from impasto_common.errors import Refused

_FORM = 'It should look like {"cat.jpg": {"caption": "a cat"}}, in UTF-8.'


def read_caption_list(file: Path) -> dict[str, Caption]:
    """Returns the captions by their pictures' paths, as written but with forward slashes."""
    try:
        text, guess = decode_text(file.read_bytes())
        if file.suffix.lower() == ".jsonl":
            rows = [load_json(line) for line in text.split("\n") if line.strip()]
            listed = {row["image_path"]: row for row in rows}
        else:
            listed = load_json(text)
        return {
            path.replace("\\", "/"): Caption(_lines(row), guess) for path, row in listed.items()
        }
    except OSError as error:
        cause = f"The list of captions {file} cannot be opened: {error.strerror}."
        raise Refused(cause, "Check data.folders.caption_list.") from error
    except ValueError as error:
        raise Refused(f"The list of captions {file} cannot be read: {error}.", _FORM) from error
    except (KeyError, TypeError, AttributeError) as error:
        raise Refused(f"{file} is not a list of pictures and captions.", _FORM) from error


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


def _lines(row: Any) -> tuple[str, ...]:
    # Half of an escaped emoji is not valid Unicode, and must not reach a tokenizer.
    caption, tags = (
        lines_of((row.get(key) or "").encode(errors="replace").decode())
        for key in ("caption", "tags")
    )
    return tuple(filter(None, (",".join(filter(None, (line, *tags))) for line in caption or [""])))
