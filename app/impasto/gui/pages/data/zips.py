"""Opens a zip of pictures in the window."""

from pathlib import Path

from impasto.dataset.folders.archives import unpacked
from impasto.gui.jobs import SingleJob, Timer
from impasto.gui.shell import Shell
from impasto.gui.style import look
from impasto.gui.widgets.controls import Bar
from impasto.gui.widgets.dialogs import Dialog, ask_file
from impasto.gui.widgets.layout import stack
from impasto_system.errors import ImpastoError

_RETRY_MS = 20


def add_zip(shell: Shell) -> None:
    archive = ask_file(shell.root, "Choose a zip of pictures", ".zip")
    if archive and (folder := unpack(shell, archive)):
        shell.form.add_folder(folder)
        shell.form_changed()


def unpack(shell: Shell, archive: Path) -> Path | None:
    """Show the progress of unpacking, and return the folder, or None on Cancel or a failure."""

    def failed(error: ImpastoError) -> None:
        dialog.destroy()
        shell.show_error(error)

    def start() -> None:
        # A small zip would be done, and close the dialog, before that has opened.
        if dialog not in Dialog.waiting:
            timer.restart(_RETRY_MS)
            return
        SingleJob(dialog).run(
            lambda reporter: unpacked(archive, reporter),
            lambda folder: dialog.answer(lambda: folder),
            failed=failed,
            progress=lambda _, done, total: bar.show(done, total),
        )

    dialog = Dialog(shell.root, f"Unpacking {archive.name}", "Into a new folder beside it.")
    bar = stack(Bar(dialog.body), look.s)
    (timer := Timer(dialog, start)).restart(_RETRY_MS)
    folder: Path | None = dialog.wait({})
    return folder
