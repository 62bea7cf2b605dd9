"""The Test page."""

import contextlib
import queue
from collections.abc import Callable
from functools import partial
from pathlib import Path

from impasto.gui import desktop, words
from impasto.gui.jobs import SingleJob, Timer, jobs
from impasto.gui.pages.runs.export import offer_export
from impasto.gui.pages.runs.publish import offer_publish
from impasto.gui.pages.runs.sample_menu import file_items
from impasto.gui.pages.testbench.entries import trained_runs
from impasto.gui.pages.testbench.grid import CloseUp, PictureGrid
from impasto.gui.pages.testbench.panel import Panel
from impasto.gui.pages.tools.pickers import ask_to_place
from impasto.gui.shell import Page, Task
from impasto.gui.state.sheet import Sheet, Spot, kept_of
from impasto.gui.style import look
from impasto.gui.widgets.controls import Button, Buttons
from impasto.gui.widgets.layout import Box, at_left, fill, on_key, show_if
from impasto.gui.widgets.menus import Item, MenuItem, MenuItems
from impasto.gui.widgets.text import Card, EmptyState, Header
from impasto.runs import checkpoints
from impasto.runs.checkpoints import Checkpoint, list_checkpoints
from impasto.runs.folder import RunFolder
from impasto.runs.outputs.choosing import find_checkpoint
from impasto.runs.outputs.results import keep_earlier_results
from impasto.runs.state import read_state
from impasto.runs.testbench.client import Bench
from impasto.runs.testbench.variants import Variant
from impasto.settings.overrides import BadSetting
from impasto_system.errors import ImpastoError
from impasto_system.progress import Cancelled, Reporter
from impasto_system.text import counted

_ABOUT = (
    "Choose checkpoints, type prompts and press Generate. Each prompt gets a row, and each "
    "checkpoint and strength a column. Right-click a picture to keep, export or publish its LoRA."
)
_ABOUT_UNLOADING = "Frees the VRAM now. The next picture has to load the model again."
_LOOK_MS = 100


class BenchPage(Page):
    icon = "test"

    def build(self) -> None:
        self._bench, self._job = Bench(), SingleJob(self)
        self._sheet: Sheet | None = None
        self._may_choose = False
        self._progress: tuple[str, int, int | None] = "", 0, None
        self._drawn: queue.SimpleQueue[Path] = queue.SimpleQueue()
        self._watch = Timer(self, self._take_drawn)
        self._header = Header(self, "Test")
        row = self._header.actions
        unload = Button(row, "Unload the model", self._bench.let_go, "quiet", tip=_ABOUT_UNLOADING)
        self._unload = at_left(unload)
        self._stop_button = at_left(Button(row, "Stop", self._stop, icon="stop"), look.s)
        generate = Button(row, "Generate", self._draw, "primary", "play", "Ctrl+Enter in a prompt")
        self._generate = at_left(generate, look.s)
        body = fill(Box(self))
        card = Card(body, pad=look.s)
        card.pack(side="left", fill="y", padx=(0, look.l))
        panel = Panel(card.body, self.shell, self._draw)
        self._panel = fill(panel, padx=(look.s, 0), pady=look.xs)
        self._grid = fill(PictureGrid(body, self._buttons_of, self._menu_of, self._enlarge))
        EmptyState(self._grid, "test", "Try your LoRA", _ABOUT).place(relwidth=1, relheight=1)
        on_key(self, "<Destroy>", self._bench.let_go)

    def shown(self) -> None:
        self._may_choose = True
        self._read_kept()
        if self._sheet is None and self.shell.bench.entries:
            self._recall()
        self.tick()

    def tick(self) -> None:
        if self._may_choose and self.shell.runs is not None:
            self._may_choose = False
            self._choose_a_run()
        self._panel.refresh()
        is_drawing, is_loaded = self._job.is_running, self._bench.has_device
        show_if(self._generate, not is_drawing)
        show_if(self._stop_button, is_drawing)
        show_if(self._unload, is_loaded and not is_drawing)
        idle = "The model stays loaded, so the next pictures come sooner." if is_loaded else ""
        self._header.line.set(self._status() if is_drawing else idle)

    def current_task(self) -> Task | None:
        _, done, total = self._progress
        return Task("Test", self._status(), done, total, "test") if self._job.is_running else None

    def _choose_a_run(self) -> None:
        """Put the run that was last looked at, or else the newest, on an empty bench."""
        form, trained = self.shell.bench, trained_runs(self.shell)
        if trained and not form.entries:
            form.add(min(trained, key=lambda run: run != self.shell.chosen_run).path)

    def _recall(self) -> None:
        """Show the pictures of an earlier day, if the form still describes them."""

        def show(sheet: Sheet) -> None:
            if self._sheet is None and not self._job.is_running and not sheet.missing():
                self._show(sheet)

        form = self.shell.bench.model_copy(deep=True)
        # What is wrong with the form is told on Generate.
        jobs.run(self, lambda _: Sheet.of(form), show, failed=lambda _: None)

    def _show(self, sheet: Sheet) -> None:
        self._sheet = sheet
        for cover in self._grid.place_slaves():
            cover.destroy()
        self._grid.show(sheet)

    def _status(self) -> str:
        if self._sheet and self._progress[0] == "Drawing":
            left = counted(self._sheet.missing(), "picture")
            return f"Generating: {words.percent(self._progress[1] / 100)}, {left} to go"
        return words.progress(*self._progress)

    def _stop(self) -> None:
        if self._watch.is_running:
            self._bench.stop()
        else:
            self._job.cancel()

    def _draw(self) -> None:
        if self._job.is_running:
            return
        self._watch.cancel()
        self._panel.flush()
        self._panel.show_problem(None)
        form = self.shell.bench.model_copy(deep=True)
        self._job.run(lambda _: Sheet.of(form), self._fill, failed=self._failed)
        self._report("Getting ready", 0, None)

    def _fill(self, sheet: Sheet) -> None:
        def draw(reporter: Reporter) -> None:
            with contextlib.suppress(Cancelled):
                self._bench.draw(sheet.columns, reporter, self._drawn.put)

        self._show(sheet)
        note = partial(self.shell.tell, tone="note")
        self._job.run(draw, failed=self._failed, progress=self._report, notice=note)
        self._watch.restart(_LOOK_MS)

    def _report(self, stage: str, done: int, total: int | None) -> None:
        self._progress = stage, done, total
        self.tick()

    def _take_drawn(self) -> None:
        if self._job.is_running:
            self._watch.restart(_LOOK_MS)
        if self._sheet and not self._drawn.empty():
            self._sheet.present |= {self._drawn.get() for _ in range(self._drawn.qsize())}
            self._show_changes()
        self.tick()

    def _failed(self, error: ImpastoError) -> None:
        if not (isinstance(error, BadSetting) and self._panel.show_problem(error)):
            self.shell.show_error(error)
        self.tick()

    def _show_changes(self) -> None:
        self._grid.redraw()
        for cover in self._grid.place_slaves():
            if isinstance(cover, CloseUp):
                cover.refresh()

    def _enlarge(self, row: int, column: int) -> None:
        if self._sheet:
            CloseUp(self._grid, self._sheet, self._buttons_of, self._menu_of, row, column)

    def _buttons_of(self, spot: Spot) -> Buttons:
        variant = spot.variant
        if not (self._sheet and variant and variant.run and variant.step is not None):
            return {}
        run, is_kept = RunFolder(variant.run), self._sheet.is_kept(variant)
        return {
            "Stop keeping" if is_kept else "Keep": partial(
                self._keep, run, variant.step, not is_kept
            ),
            "Export": partial(self._offer, offer_export, run, variant.step),
        }

    def _menu_of(self, spot: Spot) -> MenuItems:
        items: list[MenuItem] = []
        if spot.clip:
            items.append(Item("Play", partial(desktop.play_clip, spot.clip), "play"))
        if self._sheet and (variant := spot.variant) and variant.run and variant.step is not None:
            run, step, is_kept = RunFolder(variant.run), variant.step, self._sheet.is_kept(variant)
            keep = partial(self._keep, run, step, not is_kept)
            export = partial(self._offer, offer_export, run, step)
            publish = partial(self._offer, partial(offer_publish, cover=spot.file), run, step)
            items += [
                Item(f"Keep step {step:,}", keep, "star", is_checked=is_kept),
                Item(f"Export step {step:,}…", export, "export"),
                Item(f"Publish step {step:,}…", publish, "share"),
                Item("Show its run", partial(self.shell.show_run, run), "runs"),
            ]
        if (variant := spot.variant) and variant.file and variant.is_adapter:
            tools = partial(self.shell.show_tools, variant.source)
            if variant.strength:
                save = partial(self._save_as_drawn, variant)
                items.append(Item("Save at these strengths…", save, "save"))
            items.append(Item("Shrink or combine…", tools, "tools"))
        return [*items, None, *file_items(self.shell, spot.clip or spot.file, spot.prompt)]

    def _save_as_drawn(self, variant: Variant) -> None:
        if work := ask_to_place(self.shell, variant.order_to_save()):
            self.shell.show_tools(work)

    def _keep(self, run: RunFolder, step: int, keeps: bool) -> None:
        def mark(_: Reporter) -> None:
            find_checkpoint(run, str(step))
            keep_earlier_results(run)
            (checkpoints.keep if keeps else checkpoints.release)(run, step)

        jobs.run(self, mark, lambda _: self._read_kept())

    def _read_kept(self) -> None:
        def take(kept: set[tuple[Path | None, int | None]]) -> None:
            if sheet:
                sheet.kept = kept
            self._show_changes()

        if sheet := self._sheet:
            jobs.run(self, lambda _: kept_of(sheet.columns), take)

    def _offer(self, dialog: Callable[..., None], run: RunFolder, step: int) -> None:
        """Open the dialog that exports or publishes, with this step chosen."""

        def read(_: Reporter) -> tuple[int | None, list[Checkpoint]]:
            find_checkpoint(run, str(step))
            return read_state(run).judged_best, list_checkpoints(run)

        jobs.run(self, read, lambda found: dialog(self.shell, run, *found, chosen=step))
