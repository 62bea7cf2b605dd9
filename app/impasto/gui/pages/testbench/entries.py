"""The list of what the bench tries: runs with their checkpoints, and LoRA files."""

import tkinter as tk
from collections.abc import Callable
from functools import partial
from pathlib import Path

from impasto.adapters.block_strengths import Block
from impasto.adapters.shapes import ADAPTER_METHODS
from impasto.gui.jobs import SingleJob
from impasto.gui.pages.testbench.blocks import ask_for_blocks
from impasto.gui.pages.tools.pickers import model_items, model_title
from impasto.gui.shell import Shell
from impasto.gui.style import look
from impasto.gui.widgets.controls import Button, Item, Kind, MenuButton, MenuItems
from impasto.gui.widgets.dialogs import ask_file
from impasto.gui.widgets.layout import Box, Slot, at_left, at_right, stack, stretch
from impasto.gui.widgets.text import Text, hint
from impasto.runs.checkpoints import list_checkpoints
from impasto.runs.folder import RunFolder
from impasto.runs.testbench.form import Entry
from impasto.runs.testbench.variants import blocks_of_entry

_NAMED_STEPS = {"last": "Latest", "best": "Best", "all": "All"}


def trained_runs(shell: Shell) -> list[RunFolder]:
    # A summary knows only a run's last events, among which there may be no save.
    return [run for run, summary in (shell.runs or {}).items() if summary.state.step]


class Entries(Slot):
    def __init__(self, parent: tk.Misc, shell: Shell, changed: Callable[[], None]) -> None:
        super().__init__(parent)
        self._shell, self._form, self._changed = shell, shell.bench, changed
        self._reading, self._finding_blocks = SingleJob(self), SingleJob(self)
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
            line = stack(Box(self), look.xs)
            at_left(Text(line, "Base model"), after=look.s)
            title = look.shortened(model_title(form.model) or "Choose", "strong", look.px(150))
            models = partial(model_items, self, "base model", self._choose_model)
            at_right(MenuButton(line, title, models))
        stack(MenuButton(self, "Add", self._additions), look.xs, wide=False)

    def _add_line(self, entry: Entry) -> None:
        line = stack(Box(self), look.xs)
        at_right(Button(line, "", partial(self._remove, entry), "quiet", "close", "Take it off"))
        summary = (self._shell.runs or {}).get(RunFolder(entry.path))
        if not (summary and summary.settings) or summary.settings.train.kind in ADAPTER_METHODS:
            kind: Kind = "chosen" if entry.blocks else "quiet"
            ask = partial(self._ask_blocks, entry)
            at_right(Button(line, "", ask, kind, "sliders", "Strengths by block"))
        if not entry.is_file:
            names = ", ".join(_NAMED_STEPS.get(step, step) for step in entry.steps)
            title = look.shortened(names, "strong", look.px(84))
            at_right(MenuButton(line, title, partial(self._checkpoints, entry)), look.s, look.xs)
        stretch(Text(line, entry.path.stem if entry.is_file else entry.path.name, fit="shorten"))
        if entry.blocks:
            stack(hint(self, entry.blocks, fit="shorten"))

    def _ask_blocks(self, entry: Entry) -> None:
        def ask(blocks: tuple[Block, ...]) -> None:
            name = entry.path.stem if entry.is_file else entry.path.name
            if (rules := ask_for_blocks(self, name, blocks, entry.blocks)) is not None:
                entry.blocks = rules
                self._changed()

        form = self._form.model_copy(deep=True)
        self._finding_blocks.run(lambda _: blocks_of_entry(form, entry), ask)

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
