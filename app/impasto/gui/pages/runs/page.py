"""The Runs page."""

from functools import partial

from impasto.gui.pages.base import Page
from impasto.gui.pages.demo import DemoButton
from impasto.gui.pages.runs.detail import Detail
from impasto.gui.pages.runs.listing import RunList
from impasto.gui.pages.runs.viewer import Viewer
from impasto.gui.state.run_view import RunView
from impasto.gui.style import look
from impasto.gui.widgets.controls import Button
from impasto.gui.widgets.text import Box, EmptyState, Text
from impasto.runs.events import Sample
from impasto.runs.folder import RunFolder


class RunsPage(Page):
    def build(self) -> None:
        self._side = Box(self, width=look.px(196))
        self._side.pack_propagate(False)
        self._side.pack(side="left", fill="y", padx=(0, look.m))
        Text(self._side, "Runs", "title").pack(fill="x", pady=(look.px(3), look.px(18)))
        Button(self._side, "Open runs…", self.window.open_runs, "quiet").pack(
            side="bottom", anchor="w", pady=(look.s, 0)
        )
        self._list = RunList(self._side, self._choose)
        self._list.pack(fill="both", expand=True)
        self._detail: Detail | None = None
        self._empty: EmptyState | None = None
        self._viewer: Viewer | None = None

    def shown(self) -> None:
        self.tick()

    def tick(self) -> None:
        window = self.window
        glances = window.glances or []
        if window.chosen_run is None and glances:
            window.chosen_run = glances[0].run
        self._list.show(glances, window.chosen_run)
        if self._viewer and self._detail and self._detail.run != window.chosen_run:
            if self._viewer.winfo_exists():
                self._viewer.destroy()
            self._viewer = None
        if window.chosen_run is None:
            if window.glances is not None:
                self._show_empty()
            return
        if self._empty is not None:
            self._empty.destroy()
            self._empty = None
        if self._detail is None:
            self._detail = Detail(self, window, self._open_sample)
            self._detail.pack(fill="both", expand=True)
        self._detail.show(window.chosen_run)

    def _open_sample(self, view: RunView, sample: Sample) -> None:
        self._viewer = Viewer(self, self.window.jobs, view, sample)

    def _choose(self, run: RunFolder) -> None:
        self.window.chosen_run = run
        self.tick()

    def _show_empty(self) -> None:
        if self._detail is not None:
            self._detail.destroy()
            self._detail = None
        if self._empty is None:
            about = (
                "Each training appears here with its progress, its samples and its LoRA. "
                "Runs go on when you close the window."
            )
            self._empty = EmptyState(self, "runs", "No runs yet", about)
            self._empty.place(y=look.px(50), relwidth=1, relheight=1, height=-look.px(50))
            to_train = partial(self.window.show, "train")
            Button(self._empty.actions, "Set up a run", to_train, "primary").pack(side="left")
            demo = DemoButton(self._empty.actions, self.window, "plain")
            demo.pack(side="left", padx=look.s)
            Button(self._empty.actions, "Open runs…", self.window.open_runs).pack(side="left")
