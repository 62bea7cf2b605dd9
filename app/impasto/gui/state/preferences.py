"""What the window remembers between its launches."""

import contextlib
import json
import time
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from impasto.gui.state.form import SettingsForm
from impasto.settings.values import FilePath
from impasto_system.documents import load_json
from impasto_system.errors import Refused, require_known_format
from impasto_system.files import write_atomically
from impasto_system.home import data_folder

FORMAT = 1
Theme = Literal["system", "dark", "light"]


class Preferences(BaseModel):
    # What a later release added survives a visit to this one.
    model_config = ConfigDict(extra="allow")

    theme: Theme = "system"
    # None follows the desktop.
    scale_percent: int | None = Field(None, ge=50, le=400)
    welcomed: bool = False
    runs_folder: FilePath | None = None
    export_folder: FilePath | None = None
    comfyui_folder: FilePath | None = None
    draft: SettingsForm = Field(default_factory=SettingsForm)

    def folder_for_runs(self) -> Path:
        return self.runs_folder or data_folder() / "runs"


def preferences_file() -> Path:
    return data_folder() / "preferences.json"


def save_preferences(preferences: Preferences) -> None:
    content = json.dumps({"format": FORMAT} | preferences.model_dump(), indent=1, default=str)
    for path in (preferences_file(), _last_good()):
        write_atomically(path, content)


def load_preferences() -> tuple[Preferences, str | None]:
    """The preferences, and what to tell the user if their file could not be used."""
    path = preferences_file()
    try:
        return _read(path), None
    except FileNotFoundError:
        return Preferences(), None
    except Refused:
        problem = "was written by a newer Impasto"
    except (OSError, ValueError):
        problem = "was damaged"
    try:
        preferences, instead = _read(_last_good()), "the last good one was loaded"
    except (OSError, ValueError, Refused):
        preferences, instead = Preferences(), "Impasto starts with its defaults"
    message = f"Your settings file {problem}, so {instead}."
    with contextlib.suppress(OSError):
        aside = path.replace(path.with_name(f"preferences.bad-{time.time_ns()}.json"))
        message += f" It is kept as {aside}."
        path.write_bytes(_last_good().read_bytes())
    return preferences, message


def _last_good() -> Path:
    return data_folder() / "preferences.good.json"


def _read(path: Path) -> Preferences:
    stored = load_json(path.read_bytes())
    if not isinstance(stored, dict) or not isinstance(found := stored.pop("format", None), int):
        raise ValueError("It has no format.")
    require_known_format(found, FORMAT, path)
    return Preferences.model_validate(stored)
