"""Asks which checkpoint to export and where to, and writes it."""

from __future__ import annotations

import contextlib
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from impasto.adapters.writing import exported_files
from impasto.gui import desktop, words
from impasto.gui.style import look
from impasto.gui.widgets import dialogs
from impasto.gui.widgets.controls import checkbox
from impasto.gui.widgets.forms import Choice
from impasto.gui.widgets.text import hint
from impasto.models.library import comfyui_loras, library_folders
from impasto.runs.checkpoints import Checkpoint
from impasto.runs.folder import RunFolder
from impasto.runs.outputs.choosing import best_of
from impasto.runs.outputs.export import (
    diffusers_warning,
    export_checkpoint,
    export_path,
    export_warning,
)
from impasto_system.errors import Refused

if TYPE_CHECKING:
    from impasto.gui.window import Window

_TO_COMFYUI, _TO_FILE = "Send to ComfyUI", "Save as a file"
_ADVICE = "Look at the samples too: your eyes have the last word."


def offer_export(
    window: Window, run: RunFolder, best: int | None, checkpoints: list[Checkpoint]
) -> None:
    """It offers the step `best` first, if the run has been judged."""
    if not checkpoints:
        raise Refused("This run has no checkpoint.", "Let it train until its first save.")
    about = checkpoints[-1].about
    noun = words.result_of(about.method)
    advice = " ".join(filter(None, (_ADVICE, diffusers_warning(about))))
    dialog = dialogs.Dialog(window, f"Export {'an' if noun == 'embedding' else 'a'} {noun}", advice)
    first = checkpoints.index(best_of(checkpoints, best))
    choice = Choice(dialog.body, _titles(checkpoints, best), first)
    choice.pack(anchor="w", pady=(look.s, 0))
    loras = None if noun == "model" else _known_loras(window)
    elsewhere = checkbox(dialog.body, "Ask again where ComfyUI is", lambda: None)
    if loras:
        where = hint(dialog.body, f"ComfyUI's models are in {words.place(loras.parent)}.")
        where.pack(fill="x", pady=(look.m, look.s))
        elsewhere.pack(anchor="w")
    answer = dialog.wait([_TO_FILE] if noun == "model" else [_TO_FILE, _TO_COMFYUI])
    if answer is None:
        return
    saved = checkpoints[choice.chosen]
    name = export_path(run, run.settings(), saved, None).name
    if answer == _TO_FILE:
        path = _ask_for_file(window, saved, name)
    else:
        path = _in_comfyui(window, saved, name, None if elsewhere.get() else loras)
    if path:
        _write(window, run, saved, path)


def _titles(checkpoints: list[Checkpoint], best: int | None) -> dict[int, str]:
    """By index, the newest first."""
    marked, titles = (("latest", checkpoints[-1].step), ("best", best)), {}
    for index, saved in reversed(list(enumerate(checkpoints))):
        marks = " and ".join(mark for mark, each in marked if each == saved.step)
        titles[index] = f"Step {saved.step:,}" + f" ({marks})" * bool(marks)
    return titles


def _known_loras(window: Window) -> Path | None:
    """The one that was asked for, or else that of a ComfyUI in the library."""
    if (last := window.preferences.comfyui_folder) and last.is_dir():
        return last
    # A damaged library must not stand in the way of an export.
    with contextlib.suppress(Refused):
        for folder in library_folders():
            with contextlib.suppress(Refused):
                return comfyui_loras(folder)
    return None


def _ask_for_file(window: Window, saved: Checkpoint, name: str) -> Path | None:
    title, preferences = f"Save the {words.result_of(saved.about.method)}", window.preferences
    if not (path := dialogs.ask_new_file(window, title, name, preferences.export_folder)):
        return None
    preferences.export_folder = path.parent
    window.remember()
    # The file dialog has asked about this name, but not about those of the experts' files.
    return path if not saved.about.experts or _may_write(window, saved, path) else None


def _in_comfyui(window: Window, saved: Checkpoint, name: str, loras: Path | None) -> Path | None:
    if loras is None:
        if not (folder := dialogs.ask_folder(window, "Where is ComfyUI?")):
            return None
        window.preferences.comfyui_folder = loras = comfyui_loras(folder)
        window.remember()
    path = (loras.with_name("embeddings") if saved.about.method == "embedding" else loras) / name
    return path if _may_write(window, saved, path) else None


def _may_write(window: Window, saved: Checkpoint, path: Path) -> bool:
    files = exported_files(path, saved.about.experts).values()
    there = " ".join(f"{file} exists already." for file in files if file.exists())
    question = f"Replace that {words.result_of(saved.about.method)}?"
    return not there or dialogs.confirm(window, question, there, "Replace")


def _write(window: Window, run: RunFolder, saved: Checkpoint, path: Path) -> None:
    about, show = saved.about, ("Open folder", partial(desktop.show_folder, path.parent))
    more = ", ".join(map(str, exported_files(path, about.experts).values()))
    if about.triggers and about.method != "embedding":
        more += f"\nPut {' or '.join(about.triggers)} in your prompts."

    def work(_: object) -> str | None:
        settings = run.settings()
        export_checkpoint(saved, settings, path, overwrite=True)
        return export_warning(saved, settings, path)

    def done(warning: str | None) -> None:
        headline = f"Your {words.result_of(about.method)} is exported."
        window.tell(headline, f"{more}\n{warning}" if warning else more, action=show)

    window.jobs.run(window, work, done, must_finish=True)
