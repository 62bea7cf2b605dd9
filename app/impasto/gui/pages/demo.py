"""The button that starts the demo."""

import tkinter as tk

from impasto.gui.jobs import jobs
from impasto.gui.shell import Shell
from impasto.gui.widgets.controls import Button, Kind
from impasto.runs.demo import demo_settings
from impasto.runs.folder import RunFolder, unused_folder
from impasto.runs.starting.start import start_training
from impasto_system.errors import ImpastoError
from impasto_system.progress import Reporter

_TITLE = "Try the demo"


class DemoButton(Button):
    def __init__(self, parent: tk.Misc, shell: Shell, kind: Kind) -> None:
        super().__init__(parent, _TITLE, self._press, kind)
        self._shell = shell

    def _press(self) -> None:
        self.set("Starting…", enabled=False)
        jobs.run(self, self._start, self._shell.show_run, failed=self._failed, must_finish=True)

    def _start(self, reporter: Reporter) -> RunFolder:
        run = unused_folder(self._shell.runs_folder, "demo")
        return start_training(run, demo_settings(reporter), reporter=reporter).run

    def _failed(self, error: ImpastoError) -> None:
        self.set(_TITLE, enabled=True)
        self._shell.show_error(error)
