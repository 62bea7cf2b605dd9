"""Dialogs about what a run holds on to: its checkpoints, its pictures, and where its files are."""

from __future__ import annotations

from pathlib import PureWindowsPath
from typing import TYPE_CHECKING

from impasto.dataset.folders.notices import counted
from impasto.dataset.media.formats import has_picture_extension, is_clip
from impasto.gui import words
from impasto.gui.style import look
from impasto.gui.widgets import dialogs
from impasto.gui.widgets.forms import Choice
from impasto.gui.widgets.text import hint
from impasto.runs import checkpoints
from impasto.runs.checkpoints import Checkpoint
from impasto.runs.folder import RunFolder
from impasto.runs.outputs.results import keep_earlier_results
from impasto.runs.starting.provenance import Picture
from impasto.runs.starting.relinking import relink_with_neighbours
from impasto_system.errors import Refused

if TYPE_CHECKING:
    from impasto.gui.window import Window

_KEEP, _RELEASE = "Keep", "Stop keeping"
_MOST_LISTED = 2000
_FILE_ENDINGS = (".safetensors", ".sft", ".json")


def choose_kept(window: Window, run: RunFolder, saved: list[Checkpoint]) -> None:
    if not saved:
        raise Refused("This run has no checkpoint.", "Let it train until its first save.")
    keep_earlier_results(run)
    about = "Old checkpoints make way for new ones, unless they are kept. Finished results are."
    dialog = dialogs.Dialog(window, "Keep checkpoints", about)
    titles = {each.step: f"Step {each.step:,}" for each in reversed(saved)}
    choice, listing = Choice(dialog.body, titles, saved[-1].step), hint(dialog.body)
    choice.pack(anchor="w", pady=look.s)
    listing.pack(fill="x")

    def show() -> None:
        steps = (f"step {step:,}" for step in sorted(checkpoints.kept_steps(run)))
        listing.set(f"Kept for good: {', '.join(steps) or 'none'}.")

    def act(answer: str) -> bool:
        (checkpoints.keep if answer == _KEEP else checkpoints.release)(run, choice.chosen)
        show()
        return False

    show()
    dialog.wait([_KEEP, _RELEASE], act, dismiss="Close")


def show_pictures(window: Window, pictures: list[Picture] | None) -> None:
    if pictures is None:
        raise Refused("This run has no list of its pictures.", "It gets one when it is resumed.")
    lines = [
        f"{each.path}{' (held out)' * each.held_out}{' (regularisation)' * each.regularisation}"
        + (f": {each.caption}" if each.caption else "")
        for each in pictures[:_MOST_LISTED]
    ]
    if len(pictures) > _MOST_LISTED:
        lines.append("The rest are in the run's pictures.json.")
    title = f"Trained on {counted(len(pictures), 'picture')}"
    dialogs.show_lines(window, title, "As they were when the run last began.", "\n".join(lines))


def locate(window: Window, run: RunFolder, path: str) -> bool:
    """Ask where a run's file or folder has gone. Returns whether the run now knows."""
    # It reads both kinds of separator, and the run may have come from another system.
    old = PureWindowsPath(path)
    text = f"{words.showable(path)} is no longer there. Every option of the run stays as it is."
    dialog = dialogs.Dialog(window, f"Where is {words.showable(old.name)}?", text)

    def ask(_: str) -> bool:
        title = f"Locate {words.showable(old.name)}"
        if old.suffix.lower() in _FILE_ENDINGS or has_picture_extension(path) or is_clip(path):
            new = dialogs.ask_file(dialog, title, old.suffix.lower())
        else:
            new = dialogs.ask_folder(dialog, title)
        if new:
            relink_with_neighbours(run, path, new)
        return new is not None

    return dialog.wait(["Locate…"], ask) is not None
