"""The file in a folder that lists the crops and cuts of its pictures and clips."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter

from impasto.dataset.folders.walk import PARTS_FILE
from impasto.dataset.media.parts import Crop, Part
from impasto_system.errors import Refused
from impasto_system.store import DamagedStore, Store
from impasto_system.text import nfc

FORMAT = 1
# By the file's name in Unicode NFC, since copying to or from macOS can change its form.
PartList = dict[str, tuple[Part, ...]]
_LIST = TypeAdapter(PartList, config=ConfigDict(allow_inf_nan=False))


def read_part_list(folder: Path) -> PartList:
    file = folder / PARTS_FILE
    try:
        return Store(file, FORMAT).read(_parse) or {}
    except (DamagedStore, OSError) as error:
        raise Refused(
            f"{file}, the list of crops and cuts, cannot be read.",
            "Mend it, or delete it to train on that folder's whole files again.",
        ) from error


def read_part_lists(root: Path, folders: Iterable[str]) -> PartList:
    """Read several folders' lists, by path below `root`. Each folder is "" or ends in "/"."""
    return {
        nfc(folder) + name: parts
        for folder in folders
        for name, parts in read_part_list(root / folder).items()
    }


def part_list_content(parts: Mapping[str, Sequence[Part]]) -> bytes | None:
    """Return what the file is to hold, or None if there are no parts."""
    listed = {name: tuple(parts[name]) for name in sorted(parts) if parts[name]}
    files = _LIST.dump_python(listed, mode="json", exclude_defaults=True)
    return json.dumps({"format": FORMAT, "files": files}, indent=1).encode() if files else None


def _parse(stored: dict[str, Any]) -> PartList:
    listed = _LIST.validate_python(stored["files"])
    for parts in listed.values():
        if len({part.number for part in parts if part.number > 0}) < len(parts):
            raise ValueError("each part needs a number of its own")
        if any(min(part.source_size) < 1 for part in parts if isinstance(part, Crop)):
            raise ValueError("a picture has no pixels")
    return {nfc(name): parts for name, parts in listed.items() if parts}
