"""The menu and dialogs for dataset folders, shared by the Data and Train pages."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from impasto.gui import desktop
from impasto.gui.pages.data.zips import add_zip
from impasto.gui.shell import Shell
from impasto.gui.state import browsing
from impasto.gui.style import look
from impasto.gui.widgets.controls import Button, Checkbox, Choice, Field, Item, Lines, MenuItem
from impasto.gui.widgets.dialogs import Dialog, Rows, ask_folder
from impasto.gui.widgets.layout import Box, at_left, stack, stretch
from impasto.runs.starting.relinking import with_moved
from impasto.settings.data import DataFolder
from impasto.settings.fields import FormField, as_text, describe_field, with_labels
from impasto.settings.form import FOLDER_OPTIONS, FolderForm
from impasto.settings.overrides import BadSetting
from impasto_system.errors import Refused

_AS_FOR_THE_RUN = "as on the Train page"
# The text fields of `ask_options`, each with its placeholder.
_TEXTS = {
    "repeats": "1",
    "trigger": _AS_FOR_THE_RUN,
    "caption_extension": ".txt, or another ending such as .tags",
}
_PATHS = {"masks": "beside the pictures", "before": "not an edit or a slider"}


def add_folder(shell: Shell, regularisation: bool = False) -> None:
    last = Path(shell.form.folders[-1].path).parent if shell.form.folders else None
    what = "regularisation pictures" if regularisation else "pictures"
    if folder := ask_folder(shell.root, f"Choose a folder of {what}", last):
        shell.form.add_folder(folder, regularisation)
        shell.form_changed()


def drop_folder(shell: Shell, folder: FolderForm) -> None:
    shell.form.folders.remove(folder)
    shell.form_changed()


def folder_items(shell: Shell) -> list[MenuItem]:
    """Build the folder menu, with a separator above each folder's items."""
    add_prior = partial(add_folder, shell, regularisation=True)
    items: list[MenuItem] = [
        ("Add a zip…", partial(add_zip, shell)),
        ("Add regularisation pictures…", add_prior),
    ]
    for folder in shell.form.folders:
        items += [None, *items_of_folder(shell, folder)]
    return items


def items_of_folder(shell: Shell, folder: FolderForm) -> list[MenuItem]:
    path = Path(folder.path)
    locate = Item(f"Locate {path.name}…", partial(_locate, shell, path))
    return [
        *([] if browsing.is_folder(path) else [locate]),
        Item(f"Options for {path.name}…", partial(ask_options, shell, folder)),
        Item(f"More options for {path.name}…", partial(_ask_more_options, shell, folder)),
        Item(f"Show {path.name} in the file manager", partial(_show, path), "folder"),
        Item(f"Stop using {path.name}", partial(drop_folder, shell, folder), "close"),
    ]


def ask_options(shell: Shell, folder: FolderForm) -> None:
    """Show the dialog for a folder's common options, which accepts only valid values."""
    dialog = Dialog(shell.root, f"Options for {Path(folder.path).name}", folder.path)
    rows = stack(Rows(dialog.body))
    fields = {name: rows.field(_option(name).label, "", usual) for name, usual in _TEXTS.items()}
    for name, usual in _PATHS.items():
        line = rows.add(_option(name).label, Box(rows))
        fields[name] = field = stretch(Field(line, usual))
        at_left(Button(line, "Choose…", partial(_browse, field, Path(folder.path).parent)), look.s)
    for name, field in fields.items():
        field.show(folder.options.get(name, ""))
    rows.explain(
        "Named like the edited pictures, whose captions are the instructions. "
        "For a slider, the pictures that show less."
    )
    line = rows.add(_option("references").label, Box(rows))
    references = stretch(Lines(line, 2, lambda _: None))
    references.show(folder.options.get("references", ""))
    at_left(Button(line, "Add…", partial(_add_line, references, Path(folder.path).parent)), look.s)
    rows.explain("For edits from several pictures: one folder on each line, in order.")
    prior = Checkbox(rows, "These are regularisation (class) pictures")
    rows.add("Regularisation", prior, wide=False).show(folder.is_regularisation)
    rows.explain("Such as other dogs, beside yours. They get no trigger word.")

    def save() -> None:
        typed = {name: field.get() for name, field in fields.items()}
        typed["references"] = references.get()
        _set_options(folder, typed | {"regularisation": "yes" if prior.is_ticked else ""})

    dialog.wait({"Save": save}, fields["repeats"])
    shell.form_changed()


def _ask_more_options(shell: Shell, folder: FolderForm) -> None:
    """Offer every option that `ask_options` lacks."""
    dialog = Dialog(shell.root, f"More options for {Path(folder.path).name}", folder.path)
    rows = stretch(Rows(dialog.scrolling_body(600)), after=look.s)
    common = (*_TEXTS, *_PATHS, "references", "regularisation")
    names = [name for name in FOLDER_OPTIONS if name not in common]
    readers = {name: _add_option(rows, name, folder.options.get(name, "")) for name in names}
    dialog.wait({"Save": lambda: _set_options(folder, {n: read() for n, read in readers.items()})})
    shell.form_changed()


def _add_option(rows: Rows, name: str, text: str) -> Callable[[], str]:
    """Add an option's control, and return a function that reads its text."""
    field = _option(name)
    label, usual = field.label, field.default
    read: Callable[[], str]
    if field.choices:
        titles = {"": usual or _AS_FOR_THE_RUN} | {w: w for w in field.choices if w != usual}
        menu = rows.add(label, Choice(rows, titles, text if text in titles else ""), wide=False)
        read = partial(getattr, menu, "chosen")
    elif name == "default_caption":
        lines = rows.add(label, Lines(rows, 2, lambda _: None))
        lines.show(text)
        read = lines.get
    else:
        read = rows.field(label, text, usual).get
    rows.explain(with_labels(field.explanation))
    return read


def _option(name: str) -> FormField:
    return describe_field(name, DataFolder.model_fields[name])


def _set_options(folder: FolderForm, typed: dict[str, str]) -> None:
    try:
        folder.set_options(typed)
    except BadSetting as error:
        raise Refused(with_labels(error.cause), with_labels(error.advice)) from error


def _browse(field: Field, start: Path) -> None:
    if chosen := ask_folder(field, "Choose a folder", start):
        field.show(str(chosen))


def _add_line(lines: Lines, start: Path) -> None:
    if chosen := ask_folder(lines, "Choose a folder", start):
        lines.show(f"{lines.get().strip()}\n{chosen}".strip())


def _locate(shell: Shell, path: Path) -> None:
    if found := ask_folder(shell.root, f"Where is {path.name}?", path.parent):
        for folder in shell.form.folders:
            moved = with_moved({"data": {"folders": [folder.overrides()]}}, str(path), found)
            (options,) = moved["data"]["folders"]
            folder.options = {name: as_text(value) for name, value in options.items()}
            folder.path = folder.options.pop("path")
        shell.form_changed()


def _show(folder: Path) -> None:
    # `desktop.show_folder` would create a missing folder.
    if not browsing.is_folder(folder):
        advice = "Plug its drive in, locate it, or stop using it."
        raise Refused(f"The folder {folder} does not exist.", advice)
    desktop.show_folder(folder)
