"""Lists in a folder that name some of its pictures: left out, held out, or always trained on."""

import json
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Literal, TypeVar

from impasto.dataset.editing.journal import Change, require_writable
from impasto.dataset.editing.locks import file_lock
from impasto.dataset.folders.walk import LEFT_OUT_FILE, SPLIT_FILE
from impasto_system.documents import load_json
from impasto_system.errors import Refused, require_known_format

FORMAT = 1

K = TypeVar("K", bound=str)


@dataclass(frozen=True)
class PictureLists(Generic[K]):
    """One kind of file. It has a list under each of `keys`, and a picture is in at most one."""

    file_name: str
    keys: tuple[K, ...]
    what: str  # The file, in words.
    remedy: str  # For one that cannot be read.

    def read(self, folder: Path) -> dict[str, K]:
        """The names that this very folder lists, in the Unicode form NFC, each with its list."""
        file = folder / self.file_name
        try:
            stored = load_json(file.read_bytes())
            require_known_format(stored["format"], FORMAT, file)
            if not all(isinstance(stored[key], list) for key in self.keys):
                raise TypeError
            return {normal_name(name): key for key in self.keys for name in stored[key]}
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise Refused(f"{file}, {self.what}, cannot be read.", self.remedy) from error

    def read_below(self, root: Path, folders: Iterable[str]) -> dict[str, K]:
        """Likewise by path, for `folders` below `root`, which are empty or end in a slash."""
        return {
            normal_name(folder) + name: key
            for folder in folders
            for name, key in self.read(root / folder).items()
        }

    def move(self, root: Path, paths: Iterable[str], key: K | None, label: str) -> None:
        """Put items of `root` in one list, or in none. `journal.undo` takes it back."""
        names: dict[Path, set[str]] = defaultdict(set)
        for file in (root / path for path in paths):
            names[file.parent].add(normal_name(file.name))
        # All are checked before the first is written.
        for folder in names:
            require_writable(folder / self.file_name)
            self.read(folder)
        with Change(root, label) as change:
            for folder, chosen in names.items():
                file = folder.absolute() / self.file_name
                with file_lock(file):
                    listed = {**self.read(folder), **dict.fromkeys(chosen, key)}
                    lists = {k: sorted(n for n in listed if listed[n] == k) for k in self.keys}
                    content = json.dumps({"format": FORMAT, **lists}, indent=1).encode()
                    change.write(file, content if any(lists.values()) else None)


def normal_name(name: str) -> str:
    """A copy to or from macOS can change the form of a name's accents."""
    return unicodedata.normalize("NFC", name)


LEFT_OUT_LIST = PictureLists(
    LEFT_OUT_FILE,
    ("pictures",),
    "the list of pictures that are left out",
    "Mend it, or delete it to train on all of that folder again.",
)


def leave_out(root: Path, paths: Iterable[str]) -> None:
    """`paths` are those of items of `root`. `journal.undo` takes it back."""
    LEFT_OUT_LIST.move(root, paths, "pictures", "Leave pictures out")


def bring_back(root: Path, paths: Iterable[str]) -> None:
    LEFT_OUT_LIST.move(root, paths, None, "Bring pictures back")


def read_left_out(folder: Path) -> set[str]:
    """The names that this very folder lists, in the Unicode form NFC."""
    return set(LEFT_OUT_LIST.read(folder))


SplitChoice = Literal["hold_out", "always_train"]

SPLIT_LISTS: PictureLists[SplitChoice] = PictureLists(
    SPLIT_FILE,
    ("hold_out", "always_train"),
    "the list of pictures to hold out or always train on",
    "Mend it, or delete it to have them chosen automatically.",
)
_LABELS: dict[SplitChoice | None, str] = {
    "hold_out": "Hold pictures out",
    "always_train": "Always train on pictures",
    None: "Choose held-out pictures automatically",
}


def set_split_choice(root: Path, paths: Iterable[str], choice: SplitChoice | None) -> None:
    """`paths` are those of items of `root`. None is automatic. `journal.undo` takes it back."""
    SPLIT_LISTS.move(root, paths, choice, _LABELS[choice])
