"""Lists in a folder that name some of its pictures: left out, held out, or always trained on."""

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

from impasto.dataset.editing.journal import Change, require_writable
from impasto.dataset.editing.locks import file_lock
from impasto.dataset.folders.walk import LEFT_OUT_FILE, SPLIT_FILE
from impasto.dataset.media.parts import file_of
from impasto_system.errors import Refused
from impasto_system.store import DamagedStore, Store
from impasto_system.text import nfc

FORMAT = 1
K = TypeVar("K", bound=str)
SplitChoice = Literal["hold_out", "always_train"]


@dataclass(frozen=True, kw_only=True)
class PictureLists(Generic[K]):
    """A JSON file with a list of pictures under each of `keys`. A picture is in at most one list.

    Names are normalised to Unicode NFC, since copying to or from macOS can change their form.
    """

    file_name: str
    keys: tuple[K, ...]
    what: str  # Describes the file in error messages.
    advice: str  # Shown when the file cannot be read.

    def read(self, folder: Path) -> dict[str, K]:
        """Map each name in this folder's own file to the key of the list that holds it."""
        file = folder / self.file_name
        try:
            return Store(file, FORMAT).read(self._parse) or {}
        except (DamagedStore, OSError) as error:
            raise Refused(f"{file}, {self.what}, cannot be read.", self.advice) from error

    def read_below(self, root: Path, folders: Iterable[str]) -> dict[str, K]:
        """Read several folders' lists, by path below `root`. Each folder is "" or ends in "/"."""
        return {
            nfc(folder) + name: key
            for folder in folders
            for name, key in self.read(root / folder).items()
        }

    def move(
        self, root: Path, paths: Iterable[str], key: K | None, label: str, group: str = ""
    ) -> None:
        """Move pictures to the list `key`, or with None out of all lists. This can be undone."""
        names: dict[Path, set[str]] = defaultdict(set)
        for file in (root / path for path in paths):
            names[file.parent].add(nfc(file.name))
        # Check every folder before writing to any.
        for folder in names:
            require_writable(folder / self.file_name)
            self.read(folder)
        with Change(root, label, group=group) as change:
            for folder, chosen in names.items():
                with file_lock(folder.absolute() / self.file_name):
                    self.write(change, folder, {**self.read(folder), **dict.fromkeys(chosen, key)})

    def write(self, change: Change, folder: Path, listed: Mapping[str, K | None]) -> None:
        """Replace a folder's file. Hold its lock from reading it until now."""
        lists = {key: sorted(name for name in listed if listed[name] == key) for key in self.keys}
        content = json.dumps({"format": FORMAT, **lists}, indent=1).encode()
        change.write(folder.absolute() / self.file_name, content if any(lists.values()) else None)

    def _parse(self, stored: dict[str, Any]) -> dict[str, K]:
        if not all(isinstance(stored[key], list) for key in self.keys):
            raise TypeError("a key holds no list")
        return {nfc(name): key for key in self.keys for name in stored[key]}


LEFT_OUT_LIST = PictureLists(
    file_name=LEFT_OUT_FILE,
    keys=("pictures",),
    what="the list of pictures that are left out",
    advice="Mend it, or delete it to train on all of that folder again.",
)
SPLIT_LISTS: PictureLists[SplitChoice] = PictureLists(
    file_name=SPLIT_FILE,
    keys=("hold_out", "always_train"),
    what="the list of pictures to hold out or always train on",
    advice="Mend it, or delete it to have them chosen automatically.",
)


def leave_out(root: Path, paths: Iterable[str], group: str = "") -> None:
    LEFT_OUT_LIST.move(root, paths, "pictures", "Leave pictures out", group)


def bring_back(root: Path, paths: Iterable[str], group: str = "") -> None:
    LEFT_OUT_LIST.move(root, paths, None, "Bring pictures back", group)


def set_split_choice(
    root: Path, paths: Iterable[str], choice: SplitChoice | None, group: str = ""
) -> None:
    """Hold pictures out, always train on them, or with None have that chosen automatically."""
    labels = {
        "hold_out": "Hold pictures out",
        "always_train": "Always train on pictures",
        None: "Choose held-out pictures automatically",
    }
    # All parts of a file stay on one side.
    files = (path if os.path.lexists(root / path) else file_of(path) for path in paths)
    SPLIT_LISTS.move(root, files, choice, labels[choice], group)
