"""What the window remembers between its launches."""

import contextlib
import time
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from impasto.projects.work import Work
from impasto.runs.testbench.form import BenchForm
from impasto.settings.form import SettingsForm
from impasto.settings.values import FilePath
from impasto_system.errors import Refused
from impasto_system.home import data_folder, places
from impasto_system.store import DamagedStore, Store

Theme = Literal["system", "dark", "light"]


class Preferences(BaseModel):
    # Unknown keys are kept, so that opening an older release does not lose a newer one's.
    model_config = ConfigDict(extra="allow")

    theme: Theme = "system"
    # None follows the desktop.
    scale_percent: int | None = Field(None, ge=50, le=400)
    welcomed: bool = False
    runs_folder: FilePath | None = None
    export_folder: FilePath | None = None
    comfyui_folder: FilePath | None = None
    # The project that was open. Without one, `draft`, `bench` and `runs_folder` are the default's.
    project: FilePath | None = None
    draft: SettingsForm = Field(default_factory=SettingsForm)
    bench: BenchForm = Field(default_factory=BenchForm)

    def default_work(self) -> Work:
        return Work(train=self.draft, bench=self.bench).with_paths(places().followed)

    def folder_for_runs(self) -> Path:
        return self.runs_folder or data_folder() / "runs"


def preferences_file() -> Path:
    return data_folder() / "preferences.json"


def save_preferences(preferences: Preferences) -> None:
    Store(preferences_file()).write(preferences.model_dump(mode="json"))


def load_preferences() -> tuple[Preferences, str | None]:
    """Return the preferences, and what to tell the user if their file could not be used."""
    path = preferences_file()
    try:
        return Store(path).read(Preferences.model_validate) or Preferences(), None
    except (DamagedStore, OSError):
        problem = "was damaged"
    except Refused:
        problem = "was written by a newer Impasto"
    message = f"Your settings file {problem}, so Impasto starts with its defaults."
    with contextlib.suppress(OSError):
        aside = path.replace(path.with_name(f"preferences.bad-{time.time_ns()}.json"))
        message += f" It is kept as {aside}."
    return Preferences(), message
