"""Stores the paths within a project relative to it, so that its folder can be moved or copied."""

import os
from pathlib import Path

PROJECT_FILE, RUNS = "project.json", "runs"
# Stands for the project's folder. A plain relative path would not do: a model's could be a hub
# id, and that of masks starts at their pictures.
_ROOT = "{project}"


def project_of(path: Path) -> Path | None:
    """Return the folder of the project among whose runs `path` lies."""
    roots = (parent.parent for parent in path.absolute().parents if parent.name == RUNS)
    # Unlike pathlib, this raises nothing on a drive that is locked or does not answer.
    return next((root for root in roots if os.path.isfile(root / PROJECT_FILE)), None)  # noqa: PTH113


def portable(path: str, root: Path) -> str:
    """Write an absolute path within `root` relative to it. Any other keeps its meaning."""
    if Path(path).is_absolute() and "\0" not in path:
        for whole in (os.path.normpath, os.path.realpath):
            if (inner := Path(whole(path))).is_relative_to(whole(root)):
                return Path(_ROOT, inner.relative_to(whole(root))).as_posix()
        if Path(path).is_relative_to(root):
            # It leads out again, like ROOT/../photos, and must not depend on ROOT.
            return os.path.normpath(path)
    return path


def anchored(path: str, root: Path) -> str:
    """Undo `portable`, for a project that is now at `root`."""
    first, _, rest = path.partition("/")
    return str(root / rest) if first == _ROOT else path
