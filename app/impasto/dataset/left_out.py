"""Pictures that stay in their folder but out of training.

Each folder lists its own, so the choice moves with it and holds whichever folder above is trained.
"""

import json
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from impasto.dataset.edit_locks import file_lock
from impasto.dataset.journal import Change, require_writable
from impasto.dataset.walk import LEFT_OUT_FILE
from impasto_common.documents import load_json
from impasto_common.errors import Refused, require_known_format

FORMAT = 1


def leave_out(root: Path, paths: Iterable[str]) -> None:
    """`paths` are those of items of `root`. `journal.undo` takes it back."""
    _mark(root, paths, left_out=True)


def bring_back(root: Path, paths: Iterable[str]) -> None:
    _mark(root, paths, left_out=False)


def read_left_out(folder: Path) -> set[str]:
    """The names that this very folder lists, in the Unicode form NFC."""
    file = folder / LEFT_OUT_FILE
    try:
        stored = load_json(file.read_bytes())
        require_known_format(stored["format"], FORMAT, file)
        if not isinstance(stored["pictures"], list):
            raise TypeError
        return set(map(normal_name, stored["pictures"]))
    except FileNotFoundError:
        return set()
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise Refused(
            f"{file}, the list of pictures that are left out, cannot be read.",
            "Mend it, or delete it to train on all of that folder again.",
        ) from error


def normal_name(name: str) -> str:
    """A copy to or from macOS can change the form of a name's accents."""
    return unicodedata.normalize("NFC", name)


def _mark(root: Path, paths: Iterable[str], left_out: bool) -> None:
    names: dict[Path, set[str]] = defaultdict(set)
    for file in (root / path for path in paths):
        names[file.parent].add(normal_name(file.name))
    # All are checked before the first is written.
    for folder in names:
        require_writable(folder / LEFT_OUT_FILE)
        read_left_out(folder)
    with Change(root, "Leave pictures out" if left_out else "Bring pictures back") as change:
        for folder, chosen in names.items():
            file = folder.absolute() / LEFT_OUT_FILE
            with file_lock(file):
                listed = read_left_out(folder)
                pictures = sorted(listed | chosen if left_out else listed - chosen)
                content = json.dumps({"format": FORMAT, "pictures": pictures}, indent=1).encode()
                change.write(file, content if pictures else None)
