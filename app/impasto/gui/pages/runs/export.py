"""The dialog that exports a checkpoint to a file or to ComfyUI."""

import tkinter as tk
from functools import partial
from pathlib import Path
from typing import NamedTuple

from impasto.adapters.writing import exported_files
from impasto.gui import desktop, words
from impasto.gui.jobs import jobs
from impasto.gui.shell import Shell
from impasto.gui.style import look
from impasto.gui.widgets.controls import Checkbox, Choice
from impasto.gui.widgets.dialogs import Dialog, ask_folder, ask_new_file, confirm
from impasto.gui.widgets.layout import stack
from impasto.gui.widgets.questions import Questions
from impasto.gui.widgets.text import hint
from impasto.models.library import comfyui_loras
from impasto.runs.checkpoints import Checkpoint
from impasto.runs.folder import RunFolder
from impasto.runs.outputs.choosing import best_of
from impasto.runs.outputs.comfyui import (
    folder_in_comfyui,
    known_loras,
    typed_file_name,
    typed_subfolder,
)
from impasto.runs.outputs.export import (
    diffusers_warning,
    export_checkpoint,
    export_path,
    export_warning,
)
from impasto.settings.overrides import BadSetting

_ADVICE = "Look at the samples too: your eyes have the last word."


class _Wish(NamedTuple):
    name: str | None
    # The subfolder in ComfyUI, or None to save it as a file.
    subfolder: Path | None


def offer_export(
    shell: Shell,
    run: RunFolder,
    best: int | None,
    checkpoints: list[Checkpoint],
    chosen: int | None = None,
) -> None:
    """Ask which checkpoint to export and where to. The step `chosen` or `best` is preselected."""
    metadata = checkpoints[-1].metadata
    noun = words.result_of(metadata.method)
    advice = " ".join(filter(None, (_ADVICE, diffusers_warning(metadata))))
    dialog = Dialog(shell.root, f"Export {'an' if noun == 'embedding' else 'a'} {noun}", advice)
    rows = stack(Questions(dialog.body), look.s)
    choice = rows.add("Checkpoint", checkpoint_choice(rows, checkpoints, best, chosen), wide=False)
    name_field = rows.ask_text("name", "Name", placeholder="The run's name and the step")
    loras = None if noun == "model" else known_loras(shell.preferences.comfyui_folder)
    elsewhere = Checkbox(dialog.body, "Ask again where ComfyUI is")

    def to_file() -> _Wish:
        if noun != "model" and subfolder.get().strip():
            advice = "Press Send to ComfyUI, or empty this field."
            raise BadSetting("subfolder", "A subfolder is only for ComfyUI.", advice)
        return _Wish(typed_file_name(name_field.get()), None)

    def to_comfyui() -> _Wish:
        return _Wish(typed_file_name(name_field.get()), typed_subfolder(subfolder.get()))

    answers = {"Save as a file": partial(rows.checked, to_file)}
    if noun != "model":
        subfolder = rows.ask_text(
            "subfolder", "Subfolder", placeholder="Optional, for ComfyUI: such as styles"
        )
        answers["Send to ComfyUI"] = partial(rows.checked, to_comfyui)
    if loras:
        stack(hint(dialog.body, f"ComfyUI's models are in {words.place(loras.parent)}."), look.m)
        stack(elsewhere, look.s, wide=False)
    if (wish := dialog.wait(answers)) is None:
        return
    checkpoint = checkpoints[choice.chosen]
    name = wish.name or export_path(run, run.settings(), checkpoint, None).name
    if wish.subfolder is None:
        path = _ask_for_file(shell, noun, name)
    else:
        loras = _ask_for_comfyui(shell) if loras is None or elsewhere.is_ticked else loras
        path = loras and folder_in_comfyui(loras, metadata.method) / wish.subfolder / name
    if path is None:
        return
    files = exported_files(path, checkpoint.metadata.experts).values()
    # The file dialog confirmed replacing `path`, but not the per-expert files beside it.
    agreed = path if wish.subfolder is None else None
    there = " ".join(
        f"{each} exists already." for each in files if each != agreed and each.exists()
    )
    if not there or confirm(shell.root, f"Replace that {noun}?", there, "Replace"):
        _write(shell, run, checkpoint, path)


def checkpoint_choice(
    parent: tk.Misc, checkpoints: list[Checkpoint], best: int | None, chosen: int | None
) -> Choice[int]:
    """Make a menu of the checkpoints' indices, set to the step `chosen`, `best` or the last."""
    first = checkpoints.index(best_of(checkpoints, chosen or best))
    return Choice(parent, _titles(checkpoints, best), first)


def _titles(checkpoints: list[Checkpoint], best: int | None) -> dict[int, str]:
    """Map each checkpoint's index to its menu title, newest first."""
    marked, titles = {"latest": checkpoints[-1].step, "best": best}, {}
    for index, each in reversed(list(enumerate(checkpoints))):
        marks = " and ".join(mark for mark, step in marked.items() if step == each.step)
        titles[index] = f"Step {each.step:,} ({marks})" if marks else f"Step {each.step:,}"
    return titles


def _ask_for_file(shell: Shell, noun: str, name: str) -> Path | None:
    if path := ask_new_file(shell.root, f"Save the {noun}", name, shell.preferences.export_folder):
        shell.preferences.export_folder = path.parent
        shell.remember()
    return path


def _ask_for_comfyui(shell: Shell) -> Path | None:
    if not (folder := ask_folder(shell.root, "Where is ComfyUI?")):
        return None
    shell.preferences.comfyui_folder = loras = comfyui_loras(folder)
    shell.remember()
    return loras


def _write(shell: Shell, run: RunFolder, checkpoint: Checkpoint, path: Path) -> None:
    metadata = checkpoint.metadata
    more = ", ".join(map(str, exported_files(path, metadata.experts).values()))
    if metadata.triggers and metadata.method != "embedding":
        more += f"\nPut {' or '.join(metadata.triggers)} in your prompts."

    def write(_: object) -> str | None:
        settings = run.settings()
        export_checkpoint(checkpoint, settings, path, overwrite=True)
        return export_warning(checkpoint, settings, path)

    def done(warning: str | None) -> None:
        headline = f"Your {words.result_of(metadata.method)} is exported."
        show = {"Open folder": partial(desktop.show_folder, path.parent)}
        shell.tell(headline, f"{more}\n{warning}" if warning else more, buttons=show)

    jobs.run(shell.root, write, done, must_finish=True)
