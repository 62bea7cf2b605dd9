"""Opens the files and folders that are dropped onto the window."""

from pathlib import Path

from impasto.gui.shell import Shell


def accept_drops(shell: Shell) -> None:
    def dropped(names: str) -> None:
        for name in root.tk.splitlist(names):
            shell.form.add_folder(Path(name))
        shell.remember()
        shell.show("data")

    root = shell.root
    root.tk.call("bind", root, "<<Drop>>", f"{root.register(dropped)} %D")
