"""The list of what the bench tries: runs with their checkpoints, and LoRA files."""

import tkinter as tk
from collections.abc import Callable
from functools import partial
from pathlib import Path

from impasto.gui.jobs import SingleJob
from impasto.gui.pages.train.models import catalog_items, listed_model
from impasto.gui.shell import Shell
from impasto.gui.style import look
from impasto.gui.widgets.controls import Button, Item, MenuButton, MenuItems
from impasto.gui.widgets.dialogs import ask_file, ask_folder
from impasto.gui.widgets.layout import Box, Slot, at_left, at_right, stack, stretch
from impasto.gui.widgets.text import Text
from impasto.models.names import FILE_ENDINGS
from impasto.runs.checkpoints import list_checkpoints
from impasto.runs.folder import RunFolder
from impasto.runs.testbench.form import Entry

_NAMED_STEPS = {"last": "Latest", "best": "Best", "all": "All"}


def trained_runs(shell: Shell) -> list[RunFolder]:
    # A summary knows only a run's last events, among which there may be no save.
    return [run for run, summary in (shell.runs or {}).items() if summary.state.step]


class Entries(Slot):
    def __init__(self, parent: tk.Misc, shell: Shell, changed: Callable[[], None]) -> None:
        super().__init__(parent)
        self._shell, self._form, self._changed = shell, shell.bench, changed
        self._reading = SingleJob(self)
        self._steps: dict[Path, list[int]] = {}
        self._read_for: object = None

    def refresh(self) -> None:
        form, summaries = self._form, self._shell.runs or {}
        runs = [RunFolder(entry.path) for entry in form.entries if not entry.is_file]
        saved = [(run, run in summaries and summaries[run].state.saved_step) for run in runs]
        if saved != self._read_for:
            self._read_for = saved
            self._reading.run(
                lambda _: {run.path: [c.step for c in list_checkpoints(run)] for run in runs},
                self._steps.update,
            )
        if not self.renew((form.model, [entry.model_dump() for entry in form.entries])):
            return
        for entry in form.entries:
            self._add_line(entry)
        if form.entries and not runs:
            line, model = stack(Box(self), look.xs), listed_model(form.model)
            at_left(Text(line, "Base model"), after=look.s)
            title = model.title if model else Path(form.model).name or "Choose"
            at_right(MenuButton(line, look.shortened(title, "strong", look.px(150)), self._models))
        stack(MenuButton(self, "Add", self._additions), look.xs, wide=False)

    def _add_line(self, entry: Entry) -> None:
        line = stack(Box(self), look.xs)
        at_right(Button(line, "", partial(self._remove, entry), "quiet", "close", "Take it off"))
        if not entry.is_file:
            names = ", ".join(_NAMED_STEPS.get(step, step) for step in entry.steps)
            title = look.shortened(names, "strong", look.px(84))
            at_right(MenuButton(line, title, partial(self._checkpoints, entry)), look.s, look.xs)
        stretch(Text(line, entry.path.stem if entry.is_file else entry.path.name, fit="shorten"))

    def _checkpoints(self, entry: Entry) -> MenuItems:
        def item(name: str, title: str) -> Item:
            return Item(title, partial(self._toggle, entry, name), is_checked=name in entry.steps)

        # A step that was deleted since must still be there to be taken off.
        steps = {*self._steps.get(entry.path, ()), *map(int, filter(str.isdecimal, entry.steps))}
        numbered = [item(str(step), f"Step {step:,}") for step in sorted(steps, reverse=True)]
        return [*(item(*named) for named in _NAMED_STEPS.items()), None, *numbered]

    def _toggle(self, entry: Entry, name: str) -> None:
        others = [step for step in entry.steps if step not in (name, "all")]
        if name in entry.steps:
            entry.steps = others or ["last"]
        else:
            entry.steps = [name] if name == "all" else [*others, name]
        self._changed()

    def _additions(self) -> MenuItems:
        there = {entry.path for entry in self._form.entries}
        runs = [
            Item(run.path.name, partial(self._add, run.path), "runs")
            for run in trained_runs(self._shell)
            if run.path not in there
        ]
        return [Item("A LoRA file…", self._ask_file, "file"), None, *runs]

    def _models(self) -> MenuItems:
        def ask(answer: Callable[[], Path | None]) -> None:
            if path := answer():
                self._choose_model(str(path))

        file = partial(ask_file, self, "Choose the base model", *FILE_ENDINGS)
        folder = partial(ask_folder, self, "Choose the base model's folder")
        return [
            *catalog_items(self._choose_model),
            None,
            Item("A file on this computer…", partial(ask, file), "file"),
            Item("A folder on this computer…", partial(ask, folder), "folder"),
        ]

    def _choose_model(self, source: str) -> None:
        self._form.model = source
        self._changed()

    def _ask_file(self) -> None:
        if file := ask_file(self, "Choose a LoRA", ".safetensors"):
            self._add(file)

    def _add(self, path: Path) -> None:
        self._form.add(path)
        self._changed()

    def _remove(self, entry: Entry) -> None:
        self._form.entries = [each for each in self._form.entries if each.path != entry.path]
        self._changed()
