"""How the window stood when it was last closed: its place, its page and its views."""

import contextlib
import functools
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from impasto.gui.state.screens import Area
from impasto.settings.values import FilePath
from impasto_system.errors import ImpastoError, Refused
from impasto_system.home import data_folder
from impasto_system.store import DamagedStore, Store

Order = Literal["name", "resolution", "shape", "crop", "caption", "loss"]
# A width in pixels at a scale of 100 %, about two rows in the view, or every step in it.
SampleSize = Annotated[int, Field(ge=32, le=2048)] | Literal["large", "all"]

_MOST_PLACES = 20


class WindowState(BaseModel):
    # Of the window while it is not maximised, and the scale that it had.
    frame: Area | None = None
    scale: float = Field(1, allow_inf_nan=False)
    is_maximised: bool = False
    page: str | None = None
    # The folder where each file dialog ended, by its title, the latest last.
    places: dict[str, FilePath] = {}
    thumbnail_size: int = Field(128, ge=64, le=512)
    picture_order: Order = "name"
    lists_captions: bool = False
    sample_size: SampleSize = "large"

    def note_place(self, title: str, folder: Path) -> None:
        others = [(each, place) for each, place in self.places.items() if each != title]
        self.places = dict([*others, (title, folder)][-_MOST_PLACES:])

    def recent_places(self, title: str = "") -> list[Path]:
        """List the latest folders first, but before them the one of the dialog with this title."""
        own = [self.places[title]] if title in self.places else []
        return list(dict.fromkeys([*own, *reversed(self.places.values())]))


def window_state_file() -> Path:
    return data_folder() / "window.json"


def load_window_state() -> WindowState:
    """Return the stored state. It is only a convenience, so any fault gives the defaults."""
    try:
        return Store(window_state_file()).read(WindowState.model_validate) or WindowState()
    except (Refused, OSError):
        return WindowState()


def save_window_state(state: WindowState) -> None:
    """Store the state, unless the file is a later release's or cannot be written."""
    store = Store(window_state_file())
    with contextlib.suppress(ImpastoError, OSError):
        with contextlib.suppress(DamagedStore):
            store.read(dict)
        store.write(state.model_dump(mode="json"))


@functools.cache
def window_state() -> WindowState:
    """Return the state of this process's window, which pages read and change."""
    return load_window_state()
