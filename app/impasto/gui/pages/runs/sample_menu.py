"""The right-click menu of a sample."""

from functools import partial
from pathlib import Path

from impasto.gui import desktop
from impasto.gui.jobs import jobs
from impasto.gui.pages.runs.export import offer_export
from impasto.gui.shell import Shell
from impasto.gui.state.run_view import RunView
from impasto.gui.widgets.dialogs import ask_new_file
from impasto.gui.widgets.menus import Item, MenuItems
from impasto.runs.checkpoints import Checkpoint, list_checkpoints
from impasto.runs.events import Sample
from impasto_system.errors import Refused
from impasto_system.files import explaining_paths, write_atomically


def sample_items(shell: Shell, view: RunView, sample: Sample) -> MenuItems:
    file = view.run.samples / (sample.video or sample.file)
    export = partial(_export, shell, view, sample.step)
    return [
        Item(f"Export step {sample.step:,}…", export, "export", is_enabled=sample.step > 0),
        None,
        *file_items(shell, file, sample.prompt),
    ]


def file_items(shell: Shell, file: Path, prompt: str) -> MenuItems:
    """Return what can be done with any picture that a model drew."""
    copy = partial(desktop.copy_text, shell.root, prompt)
    return [
        Item("Copy the prompt", copy, "copy", is_enabled=bool(prompt)),
        Item("Save a copy…", partial(_save_copy, shell, file), "save"),
        Item("Show in the file manager", partial(desktop.show_file, file), "folder"),
    ]


def _export(shell: Shell, view: RunView, step: int) -> None:
    def offer(checkpoints: list[Checkpoint]) -> None:
        if all(each.step != step for each in checkpoints):
            advice = "Export lists the steps that have one."
            raise Refused(f"This run has no checkpoint of step {step:,}.", advice)
        offer_export(shell, view.run, view.best_step, checkpoints, step)

    jobs.run(shell.root, lambda _: list_checkpoints(view.run), offer)


def _save_copy(shell: Shell, file: Path) -> None:
    def write(path: Path, _: object) -> None:
        with explaining_paths():
            write_atomically(path, file.read_bytes())

    if path := ask_new_file(shell.root, "Save a copy of the sample", file.name):
        done = partial(shell.tell, "The sample is saved.", str(path))
        jobs.run(shell.root, partial(write, path), lambda _: done(), must_finish=True)
