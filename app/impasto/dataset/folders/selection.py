"""Resolves the names, folders and glob patterns that a user types to the names of items."""

import fnmatch
import os
import posixpath
from collections.abc import Callable, Iterable
from pathlib import Path

from impasto.dataset.folders.scan import Scan
from impasto.dataset.folders.walk import folded
from impasto_system.errors import Refused


def select(scan: Scan, names: Iterable[str]) -> list[str]:
    """Find the names of items. Each given is a part, file, folder or pattern, and must match."""
    paths = {item.name: item.path for item in scan.items}
    chosen: set[str] = set()
    for name in names:
        matches = (_matching(paths, spelling) for spelling in _spellings(scan.root, name))
        if not (found := next(filter(None, matches), None)):
            raise Refused(
                f"No picture in {scan.root} matches {name!r}.",
                "Give its path below that folder, a subfolder, or a pattern like *.png.",
            )
        chosen.update(found)
    return sorted(chosen)


def _spellings(root: Path, name: str) -> list[str]:
    """List the paths that a name may mean: relative to `root`, or to the working directory."""
    if not name:
        return []
    spellings = [name, posixpath.normpath(name.replace("\\", "/"))]
    typed, root = Path(os.path.normpath(Path(name).absolute())), Path(os.path.normpath(root))
    if typed.is_relative_to(root):
        spellings.append(typed.relative_to(root).as_posix())
    return spellings


def _matching(paths: dict[str, str], typed: str) -> list[str]:
    """List the items that `typed` means, given each one's path by its name."""
    # Brackets in a real name are not a pattern.
    if exact := [name for name, path in paths.items() if typed in (name, path)]:
        return exact
    typed = folded(typed)
    keys = {name: (folded(name), folded(path)) for name, path in paths.items()}

    def those_where(matches: Callable[[str], bool]) -> list[str]:
        return [name for name in paths if any(map(matches, keys[name]))]

    literal = those_where(lambda key: typed == "." or f"{key}/".startswith(f"{typed}/"))
    return literal or those_where(lambda key: fnmatch.fnmatchcase(key, typed))
