"""Where the user has moved the folders of models and of the cache to."""

import contextlib
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from impasto_system.errors import Refused
from impasto_system.paths import can_be_path
from impasto_system.store import Store

Movable = Literal["models", "cache"]
MOVABLE: tuple[Movable, ...] = ("models", "cache")


@dataclass(frozen=True)
class Place:
    # None is the usual folder.
    folder: str | None = None
    # Where it has been before, the latest first. Runs may name files there.
    earlier: list[str] = field(default_factory=list)
    # What was moved has yet to be deleted from the first of those.
    is_unfinished: bool = False


@dataclass(frozen=True)
class Places:
    """The record of moves, which lies in the data folder `home`."""

    home: Path

    def read(self, what: Movable) -> Place:
        return self._store(what).read_or_refuse(_parse) or Place()

    def write(self, what: Movable, place: Place) -> None:
        self._store(what).write(asdict(place))

    def followed(self, path: str) -> str:
        """Return where a file is now, if it has gone along with a moved folder."""
        for what in MOVABLE if Path(path).is_absolute() else ():
            with contextlib.suppress(Refused):
                place = self.read(what)
                folders = [*filter(None, [place.folder]), *place.earlier]
                was = next(filter(Path(path).is_relative_to, folders), None)
                if was and not os.path.lexists(path):
                    moved = (Path(now, Path(path).relative_to(was)) for now in folders)
                    return str(next(filter(os.path.lexists, moved), path))
        return path

    def _store(self, what: Movable) -> Store:
        return Store(self.home / f"{what}-folder.json")


def _parse(stored: dict[str, Any]) -> Place:
    place = Place(stored["folder"], list(stored["earlier"]), stored["is_unfinished"] is True)
    folders = place.earlier if place.folder is None else [place.folder, *place.earlier]
    if not all(can_be_path(each) and Path(each).is_absolute() for each in folders):
        raise ValueError("These are not folders.")
    if place.is_unfinished and not place.earlier:
        raise ValueError("It has not been moved.")
    return place
