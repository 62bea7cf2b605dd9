"""The choice of a model: from the catalog, from the user's library, or by its path or name."""

import os
import tkinter as tk
import webbrowser
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

from impasto.gui import words
from impasto.gui.jobs import jobs
from impasto.gui.shell import Shell
from impasto.gui.style import look
from impasto.gui.widgets.controls import Button, MenuButton, MenuItem, MenuItems, Submenu
from impasto.gui.widgets.dialogs import ask_file, ask_folder, ask_text, show_lines
from impasto.gui.widgets.layout import Box, at_left, show_if, stack
from impasto.gui.widgets.text import footnote
from impasto.gui.worker import call_in_worker
from impasto.models import library
from impasto.models.inventory import LibraryModel, take_inventory
from impasto.models.lookup import normalise_source
from impasto.models.specs import CatalogModel, catalog_models, family_specs
from impasto.runs.phrases import size
from impasto_system.errors import ImpastoError
from impasto_system.progress import Reporter
from impasto_system.text import counted

# Longer menus are split into submenus, so that they fit a small screen.
_MOST_LINES = 14
_MY_MODELS = "My models"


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
        line = stack(Box(self))
        self._menu = at_left(MenuButton(line, "Choose a model", self._items))
        self._library = at_left(LibraryMenu(line, shell, choose), look.s)
        self._about = footnote(self)
        self._access = stack(Box(self), look.s)
        at_left(Button(self._access, "Open its licence page", self._open_licence))
        at_left(Button(self._access, "Enter my token", partial(shell.show, "system")), look.s)

    def show(self, source: str, is_downloaded: bool) -> None:
        self._source, model = source, listed_model(source)
        about = source or "Pick the one that you make pictures with: a LoRA fits only its own kind."
        if model:
            download = f"A download of {size(model.download_gib * 2**30)}, once."
            about = "It is on this computer." if is_downloaded else download
            about += f" Licence: {model.licence}."
        if needs_access := model and model.gated and not is_downloaded:
            about += " It is gated: accept its licence on Hugging Face, and enter your token."
        show_if(self._access, needs_access)
        title = model.title if model else Path(source).name or "Choose a model"
        self._menu.set(look.shortened(title, "strong", look.px(300)))
        self._about.set(about)

    def _items(self) -> MenuItems:
        return [
            *catalog_items(self._choose),
            None,
            ("A file on this computer…", self._ask_file),
            ("A folder on this computer…", self._ask_folder),
            ("By its name…", self._ask_name),
        ]

    def _ask_file(self) -> None:
        if file := ask_file(self, "Choose a checkpoint or a diffusion model", ".safetensors"):
            self._choose(str(file))

    def _ask_folder(self) -> None:
        folder = ask_folder(self, "Choose a model's folder")
        if folder and library.holds_models(folder):
            self._library.add_folder(folder)
        elif folder:
            self._choose(str(folder))

    def _ask_name(self) -> None:
        def take(text: str) -> None:
            self._choose(text if not text or text in catalog_models() else normalise_source(text))

        how = "A Hugging Face name such as owner/model, or the path of a model on this computer."
        ask_text(self, "Name a model", how, "Use it", take, self._source)

    def _open_licence(self) -> None:
        model = listed_model(self._source)
        page = f"https://huggingface.co/{model.hub_id if model else ''}"

        def opened(did: bool) -> None:
            if not did:
                self._shell.tell("No web browser was found.", f"The page is {page}", "note")

        jobs.run(self, lambda _: webbrowser.open(page), opened)


class LibraryMenu(MenuButton):
    """The menu of the models that are found in the user's library folders."""

    def __init__(self, parent: tk.Misc, shell: Shell, choose: Callable[[str], None]) -> None:
        super().__init__(parent, _MY_MODELS, self._items)
        self._shell, self._choose = shell, choose
        self._models: list[LibraryModel] = []
        self._unusable: list[LibraryModel] = []
        self._search(is_asked_for=False)

    def add_folder(self, folder: Path) -> None:
        library.add_folder(folder)
        self._search()

    def _items(self) -> MenuItems:
        add = ("Add ComfyUI's or another folder of models…", self._ask_folder)
        if not (folders := library.library_folders()):
            return [add]
        items = [*self._by_family(), None] if self._models else []
        if files := len(self._unusable):
            items.append((f"Why {counted(files, 'file')} cannot be trained…", self._explain))
        forget = [(words.place(folder), partial(self._forget, folder)) for folder in folders]
        return [*items, ("Search again", self._search), add, Submenu("Forget a folder", forget)]

    def _by_family(self) -> MenuItems:
        if len(self._models) <= _MOST_LINES:
            return self._lines(self._models)
        by_title: dict[str, list[LibraryModel]] = defaultdict(list)
        for model in self._models:
            by_title[model.title].append(model)
        return [Submenu(title, self._lines(by_title[title])) for title in sorted(by_title)]

    def _lines(self, models: list[LibraryModel]) -> MenuItems:
        if len(models) <= _MOST_LINES:
            return [(_library_label(m), partial(self._choose, str(m.path))) for m in models]
        parts = [models[at : at + _MOST_LINES] for at in range(0, len(models), _MOST_LINES)]
        return [Submenu(f"From {part[0].path.name}", self._lines(part)) for part in parts]

    def _ask_folder(self) -> None:
        if folder := ask_folder(self, "Choose ComfyUI's, Forge's or another folder"):
            self.add_folder(folder)

    def _forget(self, folder: Path) -> None:
        library.remove_folder(folder)
        self._search(is_asked_for=False)

    def _explain(self) -> None:
        reasons = "\n\n".join(f"{words.place(each.path)}\n{each.title}" for each in self._unusable)
        show_lines(self, "Files that cannot be trained", "", reasons)

    def _search(self, is_asked_for: bool = True) -> None:
        def search(reporter: Reporter) -> tuple[list[LibraryModel], list[str]]:
            found = call_in_worker(_inventory, (), reporter) if library.library_folders() else []
            return found, list(map(words.message, library.problems()))

        def done(result: tuple[list[LibraryModel], list[str]]) -> None:
            found, problems = result
            self._keep(found)
            if is_asked_for:
                self._tell(problems)

        def failed(error: ImpastoError) -> None:
            self._keep([*self._models, *self._unusable])
            self._shell.show_error(error)

        self.set("Searching my models…", enabled=False)
        jobs.run(self, search, done, failed=failed)

    def _keep(self, found: list[LibraryModel]) -> None:
        entries = sorted(found, key=lambda entry: entry.path.name.casefold())
        self._models = [entry for entry in entries if entry.kind == "model"]
        self._unusable = [entry for entry in entries if entry.kind == "unusable"]
        count = f" ({len(self._models):,})" if self._models else ""
        self.set(f"{_MY_MODELS}{count}", enabled=True)

    def _tell(self, problems: list[str]) -> None:
        if self._unusable:
            problems.append(f"{counted(len(self._unusable), 'file')} cannot be trained.")
        more, why = " ".join(problems), {"Why?": self._explain} if self._unusable else None
        if self._models:
            found = f"{counted(len(self._models), 'model')} found, and listed under {_MY_MODELS}."
            self._shell.tell(found, more, "good", why)
        else:
            self._shell.tell("No model that Impasto can train was found.", more, "note", why)


def _inventory(_: Reporter) -> list[LibraryModel]:
    return take_inventory()


def _catalog_label(model: CatalogModel) -> str:
    facts = [model.title, size(model.download_gib * 2**30), model.licence]
    return words.DOT.join([*facts, "gated"] if model.gated else facts)


def _library_label(model: LibraryModel) -> str:
    downloads = [f"downloads: {', '.join(model.missing)}"] if model.missing else []
    return words.DOT.join([model.path.name, model.title, *downloads])


def _shared_words(titles: list[str]) -> str:
    """Return the titles' common leading words, such as "Wan" for "Wan 2.1" and "Wan 2.2"."""
    shared = os.path.commonprefix(titles)  # noqa: RUF071 (these are not paths)
    return shared if shared in titles else shared.rpartition(" ")[0]
