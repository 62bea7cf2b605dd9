"""The Runs page."""

from functools import partial

from impasto.gui.jobs import jobs
from impasto.gui.pages.demo import DemoButton
from impasto.gui.pages.runs.actions import Actions
from impasto.gui.pages.runs.detail import Detail
from impasto.gui.pages.runs.listing import RunList
from impasto.gui.pages.runs.queue_view import QueueBar
from impasto.gui.pages.runs.viewer import Viewer
from impasto.gui.shell import Page
from impasto.gui.style import look
from impasto.gui.widgets.controls import Button, Field, MenuButton
from impasto.gui.widgets.dialogs import ask_folder
from impasto.gui.widgets.layout import Box, Slot, at_left, at_right, fill, stack
from impasto.gui.widgets.menus import Item, MenuItem, MenuItems
from impasto.gui.widgets.text import EmptyState, Text
from impasto.projects.project import owner_of
from impasto.runs import history
from impasto.runs.folder import RunFolder
from impasto.runs.summary import RunSummary
from impasto_system.errors import Refused

_SCOPES = {False: "This project", True: "All projects"}
_ABOUT = (
    "Each training appears here with its progress, its samples and its LoRA. "
    "Runs go on when you close the window."
)


class RunsPage(Page):
    icon = "runs"

    def build(self) -> None:
        side = Box(self, width=look.px(228))
        side.pack_propagate(False)
        side.pack(side="left", fill="y", padx=(0, look.m))
        head = stack(Box(side), below=look.m)
        at_left(Text(head, "Runs", "title"))
        self._scope = at_right(MenuButton(head, "This project", self._scopes, "quiet"), 0, look.m)
        self._search = Field(side, "Search runs", lambda _: self.tick())
        self._search.pack(fill="x", padx=(0, look.m), pady=(0, look.m))
        more = Button(side, "Open runs…", self._open_runs, "quiet", "folder")
        more.pack(side="bottom", anchor="w", pady=(look.s, 0))
        self._list = fill(RunList(side, self._choose, self._menu, self.shell.title_of))
        self._queue = stack(QueueBar(self, self.shell))
        self._main, self._empty = fill(Slot(self)), Slot(self)
        self._detail: Detail | None = None

    def shown(self) -> None:
        self.tick()

    def tick(self) -> None:
        self._queue.tick()
        shell = self.shell
        self._scope.set(_SCOPES[shell.shows_all_runs])
        own = shell.runs or {}
        shell.chosen_run = shell.chosen_run or next(iter(own), None)
        # Another project's run is listed while it holds the GPU, or waits for it.
        runs = [
            each for each in (shell.all_runs or {}).values() if each.is_active or each.run in own
        ]
        search = self._search.get()
        found = [summary for summary in runs if summary.matches(search)]
        self._list.show(found, shell.chosen_run, "No run matches." if runs else "")
        if self._main.renew(run := shell.chosen_run):
            self._show_run(run)
        if self._detail:
            self._detail.read()
        is_empty = shell.all_runs is not None and not run
        if self._empty.renew(is_empty):
            self._empty.place_forget()
            if is_empty:
                self._show_empty()

    def _scopes(self) -> MenuItems:
        now = self.shell.shows_all_runs
        return [
            Item(t, partial(self._set_scope, e), is_checked=e == now) for e, t in _SCOPES.items()
        ]

    def _set_scope(self, shows_all: bool) -> None:
        shell = self.shell
        shell.shows_all_runs = shows_all
        if not shows_all and shell.chosen_run and not shell.is_own(shell.chosen_run):
            shell.chosen_run = None
        self.tick()

    def _choose(self, run: RunFolder) -> None:
        self.shell.chosen_run = run
        self.tick()

    def _menu(self, summary: RunSummary) -> MenuItems:
        run, detail = summary.run, self._detail
        if detail and run == detail.run:
            return detail.actions.all_items()
        items: list[MenuItem] = [Item("Show it", partial(self._choose, run), "runs")]
        if detail:
            name = look.shortened(detail.run.path.name, "body", look.px(200))
            items.append(Item(f"Compare with {name}", partial(detail.compare_with, run), "compare"))
        return [*items, None, *Actions(self.shell, run, summary.state).all_items()]

    def _show_run(self, run: RunFolder | None) -> None:
        for cover in self.place_slaves():
            if isinstance(cover, Viewer):
                cover.destroy()
        tab = self._detail.tab if self._detail else "overview"
        open_sample = partial(Viewer, self)
        self._detail = fill(Detail(self._main, self.shell, run, tab, open_sample)) if run else None

    def _show_empty(self) -> None:
        self._empty.place(in_=self._main, relwidth=1, relheight=1)
        row = fill(EmptyState(self._empty, "runs", "No runs yet", _ABOUT)).actions
        at_left(Button(row, "Set up a run", partial(self.shell.show, "train"), "primary"))
        at_left(DemoButton(row, self.shell, "plain"), look.s)

    def _open_runs(self) -> None:
        def found(runs: list[RunFolder]) -> None:
            if not runs:
                raise Refused(f"There is no run in {folder}.", "Choose a run, or a folder of runs.")
            self.shell.shows_all_runs |= any(owner_of(run) != self.shell.project for run in runs)
            self.shell.show_run(runs[0])

        if folder := ask_folder(self, "Choose a run, or a folder of runs"):
            jobs.run(self, lambda _: history.add_runs_in(folder), found)
