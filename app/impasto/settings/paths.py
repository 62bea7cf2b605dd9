"""Finds and rewrites the paths among settings."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from impasto.settings.data import DataFolder
from impasto.settings.fields import describe_field, form_fields
from impasto.settings.overrides import Overrides

PATH_KEYS = {"data.folders", *(key for key, field in form_fields().items() if field.has_paths)}
FOLDER_PATH_OPTIONS = {
    name
    for name, info in DataFolder.model_fields.items()
    if name != "path" and describe_field(name, info).has_paths
}
_FOLDER_PATH_KEYS = {f"data.folders.{name}" for name in ("path", *FOLDER_PATH_OPTIONS)}


def map_paths(overrides: Overrides, change: Callable[[str, str], str]) -> Overrides:
    """Return a copy in which every path is replaced by `change(path, key)`."""

    def mapped(value: Any, key: str) -> Any:
        if isinstance(value, Mapping):
            return {name: mapped(each, f"{key}.{name}") for name, each in value.items()}
        if isinstance(value, list | tuple):
            return [mapped(each, key) for each in value]
        is_path = isinstance(value, str | Path) and (key in PATH_KEYS or key in _FOLDER_PATH_KEYS)
        return change(str(value), key) if is_path else value

    return {table: mapped(values, table) for table, values in overrides.items()}


def with_absolute_paths(overrides: Overrides, start: Path) -> Overrides:
    """Return a copy whose relative paths begin at `start`."""

    def absolute(path: str, key: str) -> str:
        whole = (start / Path(path).expanduser()).absolute()
        if key in ("data.folders", "data.folders.path"):
            return str(whole)
        # Stay relative: a folder's masks and lists start at that folder; a model may be a hub id.
        stays = key in _FOLDER_PATH_KEYS or (key.startswith("model.") and not whole.exists())
        return path if stays or path == "auto" else str(whole)

    return map_paths(overrides, absolute)
