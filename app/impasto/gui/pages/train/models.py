"""The chosen model on the Train page, and the catalog as a menu."""

import os
import tkinter as tk
import webbrowser
from collections.abc import Callable
from functools import partial
from pathlib import Path

from impasto.gui import words
from impasto.gui.jobs import jobs
from impasto.gui.pages.train.explained import Explained
from impasto.gui.pages.train.model_dialog import ask_for_model
from impasto.gui.shell import Shell
from impasto.gui.state.estimate import Estimate
from impasto.gui.state.model_shelf import ModelShelf
from impasto.gui.style import look
from impasto.gui.widgets.controls import Button, MenuItem, Submenu
from impasto.gui.widgets.layout import Box, at_left, show_if, stack
from impasto.models.specs import CatalogModel, catalog_models, family_spec, family_specs
from impasto.runs.phrases import size


def listed_model(source: str) -> CatalogModel | None:
    """Find a catalog model by its name, or by the hub id that a run's settings store."""
    return next((m for m in catalog_models().values() if source in (m.name, m.hub_id)), None)


def catalog_items(choose: Callable[[str], None]) -> list[MenuItem]:
    """List the catalog with a line for each family, so that the menu fits a small screen."""
    lines: dict[str, MenuItem] = {}
    for spec in family_specs().values():
        items = [(_catalog_label(model), partial(choose, model.name)) for model in spec.models]
        titles = [model.title for model in spec.models]
        if len(items) == 1:
            lines[titles[0]] = items[0]
        elif items:
            title = _shared_words(titles) or spec.title
            kind = "video models" if spec.frame_step else "models"
            lines[title] = Submenu(f"{title}{words.DOT}{len(items)} {kind}", items)
    return [lines[title] for title in sorted(lines, key=str.casefold)]


class ModelPicker(Box):
    def __init__(self, parent: tk.Misc, shell: Shell, choose: Callable[[str], None]) -> None:
        super().__init__(parent)
        self._shell, self._choose, self._source = shell, choose, ""
        self._shelf = ModelShelf()
        line = stack(Explained(self))
        self._button = line.hold(Button(line, "Choose a model", self._ask, icon="down"))
        self._about = line.about
        self._access = stack(Box(self), look.s)
        at_left(Button(self._access, "Open its licence page", self._open_licence))
        at_left(Button(self._access, "Enter my token", partial(shell.show, "system")), look.s)

    def show(self, source: str, expected: Estimate | None) -> None:
        model = listed_model(source)
        self._source = model.name if model else source
        is_here = next((m.is_here for m in self._shelf.models if m.source == self._source), None)
        is_here = expected.is_downloaded if expected else is_here
        about = source or self._shelf.detail(None)
        if model:
            download = f"{size(model.download_gib * 2**30)} download. "
            place = {True: "On this computer. ", False: download, None: ""}[is_here]
            about = f"{model.good_for} {place}Licence: {model.licence}."
        elif expected:
            about = f"{family_spec(expected.family).title}, from {source}"
        if needs_access := model and model.gated and not is_here:
            about += " It is gated: accept its licence on Hugging Face, and enter your token."
        show_if(self._access, needs_access)
        title = model.title if model else Path(source).name or "Choose a model"
        self._button.set(look.shortened(title, "strong", look.px(360)))
        self._about.set(about)

    def _ask(self) -> None:
        form = self._shell.form
        self._shelf.plan_for(form.overrides(form.problems()).get("device", {}))
        if source := ask_for_model(self, self._shelf, self._source):
            self._choose(source)

    def _open_licence(self) -> None:
        model = listed_model(self._source)
        page = f"https://huggingface.co/{model.hub_id if model else ''}"

        def opened(did: bool) -> None:
            if not did:
                self._shell.tell("No web browser was found.", f"The page is {page}", "note")

        jobs.run(self, lambda _: webbrowser.open(page), opened)


def _catalog_label(model: CatalogModel) -> str:
    facts = [model.title, size(model.download_gib * 2**30), model.licence]
    return words.DOT.join([*facts, "gated"] if model.gated else facts)


def _shared_words(titles: list[str]) -> str:
    """Return the titles' common leading words, such as "Wan" for "Wan 2.1" and "Wan 2.2"."""
    shared = os.path.commonprefix(titles)  # noqa: RUF071 (these are not paths)
    return shared if shared in titles else shared.rpartition(" ")[0]
