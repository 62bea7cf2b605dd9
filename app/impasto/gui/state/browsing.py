"""Lists folders for the file browser, and validates the path that the user picks."""

import contextlib
import os
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import platformdirs
import psutil

from impasto_system.errors import Refused

_MOUNTED_UNDER = ("/media/", "/run/media/", "/mnt/")
_MOST_RECENT = 4


@dataclass(frozen=True)
class Wanted:
    """What is asked for: a file with one of `suffixes`, a file to write, or else a folder."""

    suffixes: tuple[str, ...] = ()
    new_name: str = ""

    @property
    def is_folder(self) -> bool:
        return not (self.suffixes or self.new_name)

    def offers(self, file_name: str) -> bool:
        suffixes = (Path(self.new_name).suffix,) if self.new_name else self.suffixes
        return file_name.lower().endswith(suffixes)

    def checked(self, path: Path) -> Path:
        """Refuse a path that will not do, and give a new file its suffix if that was left off."""
        folder = path if self.is_folder else path.parent
        if not is_folder(folder):
            raise Refused(f"There is no folder {folder}.", "Choose one from the list.")
        if self.suffixes and not os.path.isfile(path):  # noqa: PTH113
            raise Refused(f"There is no file {path}.", "Choose one from the list.")
        if self.new_name and not self.offers(path.name):
            return path.with_name(path.name + Path(self.new_name).suffix)
        return path


def is_folder(path: Path) -> bool:
    """Test for a folder. Unlike `Path.is_dir`, this never raises on an invalid path."""
    return os.path.isdir(path)  # noqa: PTH112


class Listed(NamedTuple):
    name: str
    is_folder: bool
    is_offered: bool


def listing(folder: Path, wanted: Wanted, with_hidden: bool) -> list[Listed]:
    """List the folders, then the files that can be chosen, then the rest."""
    rows = []
    with os.scandir(folder) as entries:
        for entry in entries:
            if with_hidden or not entry.name.startswith("."):
                with contextlib.suppress(OSError):  # A link that loops, or may not be followed.
                    is_offered = entry.is_dir() or wanted.offers(entry.name)
                    rows.append(Listed(entry.name, entry.is_dir(), is_offered))
    return sorted(rows, key=lambda row: (not row.is_folder, not row.is_offered, row.name.lower()))


def typed_path(text: str, folder: Path) -> Path:
    return Path(os.path.normpath(folder / os.path.expanduser(text)))  # noqa: PTH111


def places(recent: Iterable[Path]) -> list[tuple[str, Path, str]]:
    """List the shortcuts of the file browser, each with its title, its folder and its icon."""
    usual = (
        platformdirs.user_pictures_path(),
        platformdirs.user_downloads_path(),
        platformdirs.user_documents_path(),
        platformdirs.user_desktop_path(),
    )
    own = [folder for folder in usual if folder != Path.home() and is_folder(folder)]
    mounts = sorted({each.mountpoint for each in psutil.disk_partitions(all=True)})
    drives = [Path(mount) for mount in mounts if mount.startswith(_MOUNTED_UNDER)]
    others = (f for f in recent if f.name and f not in (Path.home(), *own, *drives))
    return [
        ("Home", Path.home(), "folder"),
        *((folder.name, folder, "folder") for folder in own + drives),
        ("Computer", Path("/"), "system"),
        *((each.name, each, "clock") for each in islice(filter(is_folder, others), _MOST_RECENT)),
    ]
