"""The searchable list of models: the user's own, and the catalog."""

import tkinter as tk
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Literal

from impasto.gui import words
from impasto.gui.jobs import SingleJob
from impasto.gui.state.guidance import in_words
from impasto.gui.state.model_shelf import ModelShelf, look_up, plan_families
from impasto.gui.style import look
from impasto.gui.widgets.controls import Field, Item, MenuButton, MenuItems, Tabs
from impasto.gui.widgets.dialogs import Dialog, ask_file, ask_folder, ask_text, show_lines
from impasto.gui.widgets.drawing import RowList
from impasto.gui.widgets.layout import Box, at_left, at_right, on_key, stack, stretch
from impasto.gui.widgets.text import hint
from impasto.gui.worker import call_in_worker
from impasto.machine.model_list import Fit, ListedModel
from impasto.models import library
from impasto.models.lookup import normalise_source
from impasto.models.names import FILE_ENDINGS
from impasto.models.specs import catalog_models
from impasto_system.errors import ImpastoError, Refused
from impasto_system.text import counted

_FILTERS = {"all": "All", "here": "On this computer", "fits": "Fits my card"}


def ask_for_model(parent: tk.Misc, shelf: ModelShelf, source: str) -> str | None:
    """Return the chosen model's source. What is found out meanwhile is kept in `shelf`."""
    dialog = _ModelDialog(parent, shelf, source)
    return dialog.wait({"Use this model": dialog.take}, dialog.search)


class _ModelList(RowList[ListedModel]):
    def __init__(
        self, parent: tk.Misc, shelf: ModelShelf, clicked: Callable[[ListedModel], None]
    ) -> None:
        super().__init__(parent, clicked)
        self._shelf, self.pitch = shelf, look.px(52)

    def draw_row(self, row: ListedModel, middle: int) -> None:
        colours, fit = look.colours, self._shelf.fits.get(row.family)
        left, right, half = look.m, self.width - look.m, self.width // 2 - look.l
        upper, lower = middle - look.px(10), middle + look.px(10)
        self.write(left, upper, row.title, "strong", half, anchor="w", fill=colours.text)
        self.write(left, lower, row.good_for, room=half, anchor="w")
        if fit:
            ink = {"fits": colours.good, "does_not_fit": colours.bad}.get(
                fit.verdict, colours.muted
            )
            self.write(right, upper, fit.headline, room=half, anchor="e", fill=ink)
        facts = filter(None, [row.whereabouts, row.licence, "gated" if row.is_gated else ""])
        ink = colours.text if row.is_here else colours.muted
        self.write(right, lower, words.DOT.join(facts), room=half, anchor="e", fill=ink)


class _ModelDialog(Dialog):
    def __init__(self, parent: tk.Misc, shelf: ModelShelf, source: str) -> None:
        super().__init__(parent, "Which model?")
        self._shelf, self._source, self._picked = shelf, source, source
        self._looking, self._planning = SingleJob(self), SingleJob(self)
        tools = stack(Box(self.body), look.xs, look.s)
        self._filter = at_right(Tabs(tools, _FILTERS, "all", self._narrow), look.s)
        at_left(hint(tools, "Search", "body", "whole"), after=look.s)
        self.search = stretch(Field(tools, "A name, a use or a licence", self._narrow))
        self._list = stack(_ModelList(self.body, shelf, self._pick))
        window = parent.winfo_toplevel()
        width = min(look.px(800), window.winfo_width() - look.px(100))
        height = max(look.px(104), min(look.px(416), window.winfo_height() - look.px(300)))
        self._list.canvas.configure(width=width, height=height)
        self._list.canvas.bind("<Double-Button-1>", self._take_clicked)
        on_key(self.search, "<Up>", partial(self._move, -1))
        on_key(self.search, "<Down>", partial(self._move, 1))
        self._detail = stack(hint(self.body), look.s)
        # A fixed height keeps the buttons still.
        self._detail.configure(height=2, anchor="nw")
        line = stack(Box(self.body), look.xs)
        at_left(MenuButton(line, "My folders", self._folder_items))
        at_left(MenuButton(line, "Another model", self._other_items), look.s)
        self._news = stretch(hint(line), look.m)
        self._show()
        self._look_up(is_asked_for=False)

    def take(self) -> str | Literal[False]:
        if (model := self._list.current) is None:
            raise Refused("No model is selected.", "Click one in the list.")
        if not model.needs_file:
            return model.source
        file = ask_file(self, f"Choose your file of {model.title}", *FILE_ENDINGS)
        return str(file) if file else False

    def _take_clicked(self, event: tk.Event) -> None:
        if self._list.row_at(event):
            self.answer(self.take)

    def _show(self) -> None:
        rows = self._shelf.found(self.search.get(), self._filter.chosen)
        current = next((row for row in rows if row.source == self._picked), None)
        if self.search.get().strip():
            current = current or next(iter(rows), None)
        is_busy = self._looking.is_running or self._planning.is_running
        self._list.show(rows, current, "Still looking…" if is_busy else "No model matches.")
        self._detail.set(self._shelf.detail(current))

    def _narrow(self, _: object) -> None:
        self._list.scroll_to(0)
        self._show()

    def _pick(self, row: ListedModel) -> None:
        self._picked, pitch = row.source, self._list.pitch
        self._list.keep_in_view(self._list.rows.index(row) * pitch, pitch)
        self._show()

    def _move(self, distance: int) -> None:
        rows, current = self._list.rows, self._list.current
        place = rows.index(current) + distance if current else 0
        if 0 <= place < len(rows):
            self._pick(rows[place])

    def _look_up(self, is_asked_for: bool = True) -> None:
        def done(found: ModelShelf) -> None:
            self._shelf.take_listing(found)
            is_news = is_asked_for or found.problems
            self._news.set(found.news() if is_news else "")
            self._plan()
            self._show()

        self._news.set("Looking for the models on this computer…")
        self._looking.run(partial(call_in_worker, look_up, ()), done, failed=self._failed)

    def _plan(self) -> None:
        def done(fits: dict[str, Fit]) -> None:
            self._shelf.fits |= fits
            self._show()

        if families := self._shelf.unplanned():
            work = partial(call_in_worker, plan_families, (families, self._shelf.device))
            self._planning.run(work, done, failed=self._failed)

    def _failed(self, error: ImpastoError) -> None:
        self._news.set(in_words(error), look.colours.bad)
        self._show()

    def _folder_items(self) -> MenuItems:
        shelf = self._shelf
        add = Item("Add ComfyUI's or another folder of models…", self._ask_library, "folder")
        if not shelf.folders:
            return [add]
        why = f"Why {counted(len(shelf.unusable), 'file')} cannot be trained…"
        return [
            add,
            Item("Search again", self._look_up, "refresh"),
            *([Item(why, self._explain, "help")] if shelf.unusable else []),
            None,
            *(
                Item(f"Forget {words.place(folder)}", partial(self._forget, folder), "close")
                for folder in shelf.folders
            ),
        ]

    def _other_items(self) -> MenuItems:
        return [
            Item("A file on this computer…", self._ask_file, "file"),
            Item("A folder on this computer…", self._ask_folder, "folder"),
            Item("By its name…", self._ask_name),
        ]

    def _ask_library(self) -> None:
        if folder := ask_folder(self, "Choose ComfyUI's, Forge's or another folder"):
            self.answer(partial(self._change_library, library.add_folder, folder))

    def _forget(self, folder: Path) -> None:
        self.answer(partial(self._change_library, library.remove_folder, folder))

    def _change_library(self, change: Callable[[Path], object], folder: Path) -> Literal[False]:
        """This goes through `answer`, which shows any error. False keeps the dialog open."""
        change(folder)
        self._list.scroll_to(0)
        self._look_up()
        return False

    def _explain(self) -> None:
        reasons = (f"{words.place(each.path)}\n{each.title}" for each in self._shelf.unusable)
        show_lines(self, "Files that cannot be trained", "", "\n\n".join(reasons))

    def _ask_file(self) -> None:
        if file := ask_file(self, "Choose a checkpoint or a diffusion model", *FILE_ENDINGS):
            self.answer(partial(str, file))

    def _ask_folder(self) -> None:
        folder = ask_folder(self, "Choose a model's folder")
        if folder and library.holds_models(folder):
            self.answer(partial(self._change_library, library.add_folder, folder))
        elif folder:
            self.answer(partial(str, folder))

    def _ask_name(self) -> None:
        def read(text: str) -> str:
            return text if not text or text in catalog_models() else normalise_source(text)

        how = "A Hugging Face name such as owner/model, or the path of a model on this computer."
        if source := ask_text(self, "Name a model", how, "Use it", read, self._source):
            self.answer(partial(str, source))
