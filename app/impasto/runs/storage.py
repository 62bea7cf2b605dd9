"""The folders that Impasto fills, and ComfyUI's folder that exports go to."""

import contextlib
import os
import shutil
from pathlib import Path

from impasto.runs import history
from impasto_common.errors import ImpastoError, Refused
from impasto_common.home import cache_folder


def folder_bytes(folder: Path) -> int:
    """Links are not followed, so a cached model counts once."""
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                total += Path(parent, name).lstat().st_size
    return total


def clear_cache() -> None:
    if any(run.is_alive() for run in history.known_runs()):
        raise Refused("A run is using the cache.", "Clear it when no run is going or waiting.")
    folder = cache_folder()
    shutil.rmtree(folder, ignore_errors=True)
    try:
        # Once more, now that all else is gone, to learn why anything stayed.
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(folder)
    except OSError as error:
        raise ImpastoError(
            f"Not all of the cache in {folder} could be deleted: {error.strerror or error}.",
            "Close any program that uses it, or delete the rest in your file manager.",
        ) from error


def comfyui_loras(chosen: Path) -> Path:
    """The `loras` folder, from itself or from any folder of ComfyUI's above it."""
    if chosen.name.lower() == "loras" and chosen.is_dir():
        return chosen
    for below in ("loras", "models/loras", "ComfyUI/models/loras"):
        if (chosen / below).is_dir():
            return chosen / below
    raise Refused(
        f"{chosen} has no models/loras folder.", "Choose the folder that ComfyUI is installed in."
    )
