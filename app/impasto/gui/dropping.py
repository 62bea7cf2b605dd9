"""Opens the files and folders that are dropped onto the window."""

import contextlib
from functools import partial
from pathlib import Path

import tkinterdnd2

from impasto.gui import desktop
from impasto.gui.jobs import jobs
from impasto.gui.pages.data.news import DataNews
from impasto.gui.pages.data.zips import unpack
from impasto.gui.pages.train.presets import import_file, load_settings
from impasto.gui.shell import Shell
from impasto.gui.state.drops import Drop, sort_drop
from impasto.gui.widgets.dialogs import Dialog
from impasto_system.text import listed


def accept_drops(shell: Shell) -> None:
    def dropped(names: str) -> str:
        paths = [Path(name) for name in root.tk.splitlist(names)]
        if Dialog.waiting or not paths:
            return str(tkinterdnd2.REFUSE_DROP)
        jobs.run(root, lambda _: sort_drop(paths), partial(_open, shell, news))
        # Told of a move, the file manager would delete its files.
        return str(tkinterdnd2.COPY)

    root, news = shell.root, DataNews(shell)
    if not desktop.can_load_x11_extensions():
        return
    # tkdnd is not built for every processor, and all that a drop does has a button too.
    with contextlib.suppress(RuntimeError):
        tkinterdnd2.TkinterDnD.require(root)
        # The library's own wrappers are for roots that it made.
        root.tk.call("tkdnd::drop_target", "register", root, tkinterdnd2.DND_FILES)
        root.tk.call("bind", root, "<<Drop>>", f"{root.register(dropped)} %D")


def _open(shell: Shell, news: DataNews, drop: Drop) -> None:
    data = [folder for folder in drop.folders if not shell.open_folder(folder)]
    data += filter(None, (unpack(shell, archive) for archive in drop.zips))
    if data or drop.picture_folders:
        _add_data(shell, news, data, drop.picture_folders)
    if drop.adapters:
        for adapter in drop.adapters:
            shell.bench.add(adapter)
        shell.remember()
        shell.show("test")
    if drop.own_config:
        load_settings(shell, drop.own_config)
    if drop.foreign_config:
        import_file(shell, drop.foreign_config)


def _add_data(
    shell: Shell, news: DataNews, folders: list[Path], picture_folders: list[Path]
) -> None:
    def undo() -> None:
        form.folders = before
        shell.form_changed()

    form = shell.form
    before = list(form.folders)
    for folder in (*folders, *picture_folders):
        form.add_folder(folder)
    shell.remember()
    shell.show("data")
    if not (added := [Path(each.path).name for each in form.folders if each not in before]):
        shell.tell("Those pictures are in use already.")
    elif before or picture_folders:
        more = "Impasto trains on whole folders. Leave out the pictures that you do not want."
        more = more if picture_folders else "It is trained together with your other pictures."
        news.tell(f"Added {listed(added)}.", more, "note", {"Undo": undo})
