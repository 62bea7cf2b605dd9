"""Messages about the data set, which go when it does."""

from impasto.gui.jobs import Timer
from impasto.gui.shell import Shell
from impasto.gui.widgets.controls import Buttons
from impasto.gui.widgets.text import Tone

_WATCH_MS = 250


class DataNews:
    """Shows a message, and withdraws it once the folders are others, on whichever page."""

    def __init__(self, shell: Shell) -> None:
        self._shell, self._watch = shell, Timer(shell.root, self._check)
        self._headline = ""
        self._folders: list[str] = []

    def tell(self, headline: str, more: str, tone: Tone, buttons: Buttons | None = None) -> None:
        self._headline, self._folders = headline, self._present_folders()
        self._shell.tell(headline, more, tone, buttons)
        self._watch.restart(_WATCH_MS)

    def withdraw(self) -> None:
        self._watch.cancel()
        self._shell.withdraw(self._headline)

    def _present_folders(self) -> list[str]:
        return [folder.path for folder in self._shell.form.folders]

    def _check(self) -> None:
        if self._present_folders() == self._folders:
            self._watch.restart(_WATCH_MS)
        else:
            self.withdraw()
