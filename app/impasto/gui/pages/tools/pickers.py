"""Choosing what a tool reads and where it writes."""

import tkinter as tk
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

from impasto.adapters.shapes import ADAPTER_METHODS
from impasto.adapters.writing import file_to_write
from impasto.gui.jobs import SingleJob
from impasto.gui.pages.train.models import catalog_items, listed_model
from impasto.gui.shell import Shell
from impasto.gui.state.tools import Facts, Work, facts_of
from impasto.gui.style import look
from impasto.gui.widgets.controls import Command, Item, MenuButton, MenuItems
from impasto.gui.widgets.dialogs import ask_file, ask_folder, ask_new_file, confirm
from impasto.gui.widgets.layout import Box, at_left, show_if, stack
from impasto.gui.widgets.text import hint
from impasto.models.names import FILE_ENDINGS
from impasto.runs.outputs.reworking import Order, Source, targets_of
from impasto_system.errors import ImpastoError

_NAMED_STEPS = {"best": "Best", "last": "Latest"}


def model_items(parent: tk.Misc, noun: str, choose: Callable[[str], None]) -> MenuItems:
    """List the catalog, and the ways to a model on this computer."""

    def ask(answer: Callable[[], Path | None]) -> None:
        if path := answer():
            choose(str(path))

    file = partial(ask_file, parent, f"Choose the {noun}", *FILE_ENDINGS)
    folder = partial(ask_folder, parent, f"Choose the {noun}'s folder")
    return [
        *catalog_items(choose),
        None,
        Item("A file on this computer…", partial(ask, file), "file"),
        Item("A folder on this computer…", partial(ask, folder), "folder"),
    ]


def model_title(source: str) -> str:
    model = listed_model(source)
    return model.title if model else Path(source).name


def ask_where(
    shell: Shell, name: str, targets: Callable[[Path], Iterable[Path]] = lambda path: [path]
) -> Path | None:
    """Ask where a result goes. The user has agreed to replace any of its `targets` that exist."""
    preferences = shell.preferences
    if not (chosen := ask_new_file(shell.root, "Save the result", name, preferences.export_folder)):
        return None
    path, preferences.export_folder = file_to_write(chosen, name), chosen.parent
    shell.remember()
    others = (each for each in targets(path) if each != chosen and each.exists())
    there = " ".join(f"{each} exists already." for each in others)
    return path if not there or confirm(shell.root, "Replace it?", there, "Replace") else None


def ask_to_place(shell: Shell, order: Order) -> Work | None:
    """Turn an order whose `to` is only a suggested name into work."""
    to = ask_where(shell, order.to.name, lambda path: targets_of(replace(order, to=path)).values())
    return Work.of(replace(order, to=to, overwrite=True)) if to else None


class ModelButton(MenuButton):
    def __init__(self, parent: tk.Misc, noun: str) -> None:
        super().__init__(parent, f"Choose the {noun}", lambda: model_items(self, noun, self._take))
        self.source = ""

    def _take(self, source: str) -> None:
        self.source = source
        self.set(look.shortened(model_title(source), "strong", look.px(280)))


class LoraPicker(Box):
    """A LoRA file or a run's checkpoint, with a line on what it is. More can go into `row`."""

    def __init__(self, parent: tk.Misc, shell: Shell, changed: Command) -> None:
        super().__init__(parent)
        self._shell, self._changed, self._reading = shell, changed, SingleJob(self)
        self.source: Source | None = None
        self.facts: Facts | None = None
        self.is_unusable = False
        self.row = stack(Box(self))
        self._button = at_left(MenuButton(self.row, "Choose a LoRA", self._sources))
        self._step = at_left(MenuButton(self.row, "Best", self._steps), look.s)
        self._about = stack(hint(self), look.xs)
        show_if(self._step, False)
        show_if(self._about, False)

    def choose(self, source: Source) -> None:
        self.source, self.facts, self.is_unusable = source, None, False
        self._button.set(
            look.shortened(source.name, "strong", look.px(130 if source.step else 220))
        )
        if step := source.step:
            self._step.set(_NAMED_STEPS.get(step, f"Step {step}"))
        show_if(self._step, step)
        show_if(self._about, True)
        self._about.set("Reading…")
        self._reading.run(lambda _: facts_of(source), self._show, failed=self._complain)
        self._changed()

    def _show(self, facts: Facts) -> None:
        self.facts = facts
        self._about.set(facts.line)
        self._changed()

    def _complain(self, error: ImpastoError) -> None:
        self.is_unusable = True
        self._about.set(error, look.colours.bad)

    def _sources(self) -> MenuItems:
        runs = [
            Item(run.path.name, partial(self.choose, Source(run.path, "best")), "runs")
            for run, each in (self._shell.runs or {}).items()
            if each.state.step and each.settings and each.settings.train.kind in ADAPTER_METHODS
        ]
        return [Item("A LoRA file…", self._ask_file, "file"), None, *runs]

    def _steps(self) -> MenuItems:
        if not (source := self.source):
            return []
        steps = reversed(self.facts.steps if self.facts else ())
        titles = _NAMED_STEPS | {str(step): f"Step {step:,}" for step in steps}
        return [
            Item(title, partial(self.choose, Source(source.path, n)), is_checked=n == source.step)
            for n, title in titles.items()
        ]

    def _ask_file(self) -> None:
        if file := ask_file(self, "Choose a LoRA", ".safetensors"):
            self.choose(Source(file))
