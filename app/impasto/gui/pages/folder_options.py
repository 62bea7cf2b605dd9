"""What can be done with the folders of pictures, which the Data and Train pages both offer."""

from __future__ import annotations

import tkinter as tk
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args, get_origin

from impasto.gui import desktop
from impasto.gui.state import browsing
from impasto.gui.state.form import FOLDER_OPTIONS, FolderForm
from impasto.gui.style import look
from impasto.gui.widgets import dialogs
from impasto.gui.widgets.controls import Button, Field, Lines, MenuItems, checkbox
from impasto.gui.widgets.forms import Choice, Rows
from impasto.gui.widgets.scrolling import ScrollArea
from impasto.gui.widgets.text import Box, hint
from impasto.runs.starting.relinking import with_moved
from impasto.settings.data import DataFolder
from impasto.settings.fields import as_text
from impasto_system.errors import Refused

if TYPE_CHECKING:
    from impasto.gui.window import Window

_IN_FIRST_DIALOG = ("repeats", "trigger", "caption_extension", "masks", "before", "regularisation")
_AS_FOR_THE_RUN = "as on the Train page"


def folder_items(window: Window) -> MenuItems:
    """For each folder, below a line."""
    items: MenuItems = []
    for folder in window.draft.folders:
        path = Path(folder.path)
        items = [
            *items,
            None,
            *([] if browsing.is_folder(path) else [_locate_item(window, path)]),
            (f"Options for {path.name}…", partial(_change, window, folder, ask_folder_options)),
            (f"More options for {path.name}…", partial(_change, window, folder, _ask_for_more)),
            (f"Show {path.name} in the file manager", partial(_show, path)),
            (f"Stop using {path.name}", partial(_drop, window, folder)),
        ]
    return items


def _locate_item(window: Window, path: Path) -> tuple[str, Callable[[], None]]:
    def locate() -> None:
        if found := dialogs.ask_folder(window, f"Where is {path.name}?", path.parent):
            for folder in window.draft.folders:
                layer = with_moved({"data": {"folders": [folder.layer()]}}, str(path), found)
                (folder.options,) = layer["data"]["folders"]
                folder.path = folder.options.pop("path")
            window.draft_changed()

    return f"Locate {path.name}…", locate


def _change(window: Window, folder: FolderForm, ask: Callable[[tk.Misc, FolderForm], None]) -> None:
    ask(window, folder)
    window.draft_changed()


def _show(folder: Path) -> None:
    # The desktop's way would make it anew, and empty.
    if not browsing.is_folder(folder):
        raise Refused(
            f"The folder {folder} does not exist.",
            "Plug its drive in, locate it, or stop using it.",
        )
    desktop.show_folder(folder)


def _drop(window: Window, folder: FolderForm) -> None:
    window.draft.folders.remove(folder)
    window.draft_changed()


def ask_folder_options(parent: tk.Misc, folder: FolderForm) -> None:
    """Changes `folder` if the user agrees, and only to values that are valid."""
    dialog = dialogs.Dialog(parent, f"Options for {Path(folder.path).name}", folder.path)
    rows = Rows(dialog.body)
    rows.pack(fill="x")
    given, start = folder.options, Path(folder.path)
    fields = {
        "repeats": rows.field("Repeats", given.get("repeats", ""), "1"),
        "trigger": rows.field("Trigger word", given.get("trigger", ""), _AS_FOR_THE_RUN),
        "caption_extension": rows.field(
            "Caption files",
            given.get("caption_extension", ""),
            ".txt, or another ending such as .tags",
        ),
        "masks": _folder_field(rows, "Masks", "beside the pictures", start),
        "before": _folder_field(rows, "Before the edit", "not edit training", start),
    }
    for name in ("masks", "before"):
        fields[name].show(given.get(name, ""))
    _explain(rows, "Named like the edited pictures, whose captions are the instructions.")
    old = checkbox(rows, "What the model should go on knowing", lambda: None)
    rows.add("Regularisation", old, wide=False)
    if folder.is_regularisation:
        old.select()
    _explain(rows, "Such as other dogs, beside yours. They get no trigger word.")

    def take(_: str) -> None:
        typed = {name: field.get() for name, field in fields.items()}
        folder.set_options(typed | {"regularisation": "yes" if old.get() else ""})

    dialog.wait(["Save"], take, fields["repeats"])


def _ask_for_more(parent: tk.Misc, folder: FolderForm) -> None:
    """Offers every option that the first dialog lacks."""
    dialog = dialogs.Dialog(parent, f"More options for {Path(folder.path).name}", folder.path)
    area = ScrollArea(dialog.body)
    area.configure(width=look.px(600), height=min(look.px(440), parent.winfo_height() * 3 // 5))
    area.pack_propagate(False)
    area.pack(fill="x")
    rows = Rows(area.body)
    rows.pack(fill="x", padx=(0, look.s))
    names = [name for name in FOLDER_OPTIONS if name not in _IN_FIRST_DIALOG]
    readers = {name: _add_option(rows, name, folder.options.get(name, "")) for name in names}
    dialog.wait(["Save"], lambda _: folder.set_options({n: read() for n, read in readers.items()}))


def _add_option(rows: Rows, name: str, text: str) -> Callable[[], str]:
    """Returns what reads the option's text from its control."""
    info, label = DataFolder.model_fields[name], name.replace("_", " ").capitalize()
    usual, kinds = as_text(info.default), (info.annotation, *get_args(info.annotation))
    choices = [word for kind in kinds if get_origin(kind) is Literal for word in get_args(kind)]
    read: Callable[[], str]
    if choices := ["yes", "no"] if bool in kinds else choices:
        titles = {"": usual or _AS_FOR_THE_RUN} | {word: word for word in choices if word != usual}
        menu = rows.add(label, Choice(rows, titles, text if text in titles else ""), wide=False)
        read = partial(getattr, menu, "chosen")
    elif name == "default_caption":
        lines = rows.add(label, Lines(rows, 2, lambda _: None))
        lines.show(text)
        read = lines.get
    else:
        read = rows.field(label, text, usual).get
    _explain(rows, info.description or "")
    return read


def _folder_field(rows: Rows, label: str, placeholder: str, start: Path) -> Field:
    line = rows.add(label, Box(rows))
    field = Field(line, placeholder)
    field.pack(side="left", fill="x", expand=True)
    Button(line, "Choose…", partial(_browse, field, start)).pack(side="left", padx=(look.s, 0))
    return field


def _browse(field: Field, start: Path) -> None:
    if chosen := dialogs.ask_folder(field, "Choose a folder", start.parent):
        field.show(str(chosen))


def _explain(rows: Rows, text: str) -> None:
    label = hint(rows, text, fit="whole")
    label.configure(wraplength=look.px(380))
    label.grid(row=rows.grid_size()[1], column=1, sticky="w", pady=(0, look.s))
