"""The button that starts the demo."""

from __future__ import annotations

import tkinter as tk
from typing import TYPE_CHECKING

from impasto.gui.widgets.controls import Button, Kind
from impasto.runs.demo import demo_settings
from impasto.runs.folder import RunFolder, unused_folder
from impasto.runs.starting.start import start_training
from impasto_system.errors import ImpastoError
from impasto_system.progress import Reporter

if TYPE_CHECKING:
    from impasto.gui.window import Window

_TITLE = "Try the demo"


class DemoButton(Button):
    def __init__(self, parent: tk.Misc, window: Window, kind: Kind) -> None:
        super().__init__(parent, _TITLE, self._start, kind)
        self._window = window

    def _start(self) -> None:
        window = self._window
        parent = window.preferences.folder_for_runs()

        def work(reporter: Reporter) -> RunFolder:
            run = unused_folder(parent, "demo")
            return start_training(run, demo_settings(reporter), reporter=reporter).run

        self.set("Starting…", enabled=False)
        window.jobs.run(self, work, window.show_run, failed=self._failed, must_finish=True)

    def _failed(self, error: ImpastoError) -> None:
        self.set(_TITLE, enabled=True)
        self._window.complain(error)
