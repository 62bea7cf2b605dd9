"""A copy of the project, as someone who has just downloaded it has it."""

import shutil
from pathlib import Path

ROOT = Path(__file__).parents[2]
_FOLDERS = ("app", "backends", "docs", "installers", "resources")
_FILES = ("LICENSE", "README.md", "pyproject.toml", "start.bat", "start.sh")


def copy_checkout(target):
    for name in _FOLDERS:
        shutil.copytree(ROOT / name, target / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in _FILES:
        shutil.copy(ROOT / name, target / name)
    return target
