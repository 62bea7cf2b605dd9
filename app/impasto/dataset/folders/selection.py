"""Resolves the names, folders and glob patterns that a user types to picture paths."""

import fnmatch
import os
import posixpath
from collections.abc import Iterable
from pathlib import Path

from impasto.dataset.folders.scan import Scan
from impasto.dataset.folders.walk import folded
from impasto_system.errors import Refused


def select(scan: Scan, names: Iterable[str]) -> list[str]:
    """Find the paths of items. Each name is a picture, a folder or a pattern, and must match."""
    paths = dict.fromkeys(item.path for item in scan.items)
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


def _matching(paths: dict[str, None], name: str) -> list[str]:
    if name in paths:  # Brackets in a real name are not a pattern.
        return [name]
    name = folded(name)
    literal = [path for path in paths if name == "." or f"{folded(path)}/".startswith(f"{name}/")]
    return literal or [path for path in paths if fnmatch.fnmatchcase(folded(path), name)]
