"""The detail view of one run: progress, verdict, charts, samples and log."""

import tkinter as tk
from collections.abc import Callable
from functools import partial

from impasto.gui import words
from impasto.gui.jobs import SingleJob
from impasto.gui.pages.runs.about import About
from impasto.gui.pages.runs.actions import ICONS, Actions
from impasto.gui.pages.runs.charts import Charts
from impasto.gui.pages.runs.comparing import SideBySide
from impasto.gui.pages.runs.listing import status_colour
from impasto.gui.pages.runs.samples import OpenSample, Originals, SampleGrid
from impasto.gui.shell import Shell
from impasto.gui.state.run_view import RunView, RunViewer
from impasto.gui.state.window_state import SampleSize, window_state
from impasto.gui.style import look
from impasto.gui.widgets.controls import Bar, Button, Buttons, Lines, MenuButton, MenuItems, Tabs
from impasto.gui.widgets.layout import (
    Box,
    Slot,
    at_left,
    at_right,
    fill,
    in_grid,
    show_if,
    stack,
    stretch,
)
from impasto.gui.widgets.text import Card, Notice, Text, Tone, hint
from impasto.planning.judge_prompts import steps_between_judgements
from impasto.runs.folder import RunFolder
from impasto.runs.phrases import duration, pace
from impasto.runs.state import RunState
from impasto.settings.fields import with_labels
from impasto_system.errors import ImpastoError

_TABS = {
    "overview": "Overview",
    "samples": "Samples",
    "about": "About",
    "log": "Log",
    "compared": "Side by side",
}
_SAMPLE_SIZES: dict[SampleSize, str] = {"large": "Large", "all": "All steps"}
_ZOOM = 1.25
_LAST_LINES, _MOST_TO_COMPARE = 3, 20
_TONES: dict[str, Tone] = {"good": "good", "overtrained": "bad"}
_BY_COLOUR = "Likeness was judged by colours and shapes alone."
_WAITING = "The run holds its unsaved steps, and goes on by itself as soon as it can save them."


class Follower:
    """Reads a run's events in chunks on a thread, and lets the Tk thread run between chunks."""

    def __init__(self, owner: "Detail", run: RunFolder, arrived: Callable[[], None]) -> None:
        self._shell, self._viewer, self._arrived = owner.shell, RunViewer(run), arrived
        self.job = SingleJob(owner)
        self.view: RunView | None = None
        self.has_failed = False

    def read(self) -> None:
        if not (self.has_failed or self.job.is_running):
            self.job.run(lambda _: self._viewer.read(), self._took, failed=self._failed)

    def _took(self, view: RunView | None) -> None:
        if view is None:
            self.read()
        else:
            self.view = view
            self._arrived()

    def _failed(self, error: ImpastoError) -> None:
        self.has_failed = True
        self._shell.show_error(error)
        self._arrived()


class Detail(Box):
    def __init__(
        self, parent: tk.Misc, shell: Shell, run: RunFolder, tab: str, open_sample: OpenSample
    ) -> None:
        super().__init__(parent)
        self.shell, self.run, self.actions = shell, run, Actions(shell, run, RunState())
        self._own = Follower(self, run, self._refresh)
        self._compared: dict[RunFolder, Follower] = {}
        top, line = stack(Box(self)), stack(Box(self), look.m, look.s)
        at_right(MenuButton(top, "More", self.actions.menu))
        self._buttons = at_right(Slot(top))
        stretch(Text(top, run.path.name, "title", fit="shorten"))
        self._stage = at_left(hint(line, "Reading…", "strong", "whole"))
        self._figures = stretch(hint(line, "", "body", "shorten"), look.m)
        self._bar, self._note = stack(Bar(self)), stack(hint(self, fit="shorten"), look.s)
        show_if(self._note, False)
        self._failure, self._verdict = stack(Slot(self)), stack(Slot(self))
        row = stack(Box(self), look.m, look.m)
        tab = "overview" if tab == "compared" else tab
        self._tabs = at_left(Tabs(row, _TABS, tab, self._switch))
        show_if(self._tabs.buttons["compared"], False)
        self._sizes = sizes = at_right(Box(row))
        self._size = at_left(Tabs(sizes, _SAMPLE_SIZES, window_state().sample_size, self._resize))
        for icon, tip, factor in (("minus", "Smaller", 1 / _ZOOM), ("plus", "Larger", _ZOOM)):
            zoom = partial(self._zoom, factor)
            at_left(Button(sizes, "", zoom, icon=icon, tip=f"{tip} samples"), look.xs)
        self._compare = at_right(MenuButton(row, "Compare", self._compare_menu, "quiet"))
        show_if(self._compare, False)
        self._legend = stretch(Box(row))
        self._body = body = fill(Box(self))
        body.columnconfigure(0, weight=1)
        body.bind("<Configure>", lambda _: self._arrange())
        self._charts = in_grid(Charts(body), 0)
        self._sample_card = in_grid(Card(body, pad=look.m), 1)
        self._originals = stack(Originals(self._sample_card.body, run), below=look.s)
        self._samples = fill(SampleGrid(self._sample_card.body, shell, open_sample))
        show_if(self._originals, False)
        self._log = in_grid(Lines(body, 1, role="mono"), 1)
        # These two are built when they are first shown.
        self._about: About | None = None
        self._side_by_side: SideBySide | None = None
        self._open_sample = open_sample
        self._switch(tab)

    @property
    def tab(self) -> str:
        return self._tabs.chosen

    def read(self) -> None:
        """Read the new events of this run and of the compared runs, and then redraw."""
        for follower in (self._own, *self._compared.values()):
            follower.read()

    def compare_with(self, run: RunFolder) -> None:
        if run not in self._compared:
            self._toggle(run)
        self._tabs.choose("compared")

    def _switch(self, tab: str) -> None:
        if tab == "about" and not self._about:
            self._about = in_grid(About(self._body, self.shell, self.run), 1)
        if tab == "compared" and not self._side_by_side:
            self._side_by_side = in_grid(SideBySide(self._body, self._open_sample), 1)
        self._arrange()
        self._drawn: object = None
        self._refresh()

    def _resize(self, size: SampleSize) -> None:
        window_state().sample_size = size
        self._arrange()

    def _zoom(self, factor: float) -> None:
        self._size.choose(self._samples.zoomed(factor))

    def _arrange(self) -> None:
        has_charts = self.tab == "overview"
        has_room_for_both = self._body.winfo_height() > look.px(380)
        has_samples = self.tab == "samples" or (has_charts and has_room_for_both)
        show_if(self._charts, has_charts)
        show_if(self._sample_card, has_samples)
        if has_charts:
            self._charts.grid_configure(pady=(0, look.m if has_samples else 0))
        show_if(self._sizes, self.tab == "samples")
        self._samples.resize(self._size.chosen if self.tab == "samples" else "large")
        panes = {"log": self._log, "about": self._about, "compared": self._side_by_side}
        for tab, pane in panes.items():
            if pane:
                show_if(pane, self.tab == tab)
        has_pane = has_samples or not has_charts
        for row, weight in enumerate((2 if has_charts else 0, 3 if has_pane else 0)):
            self._body.rowconfigure(row, weight=weight, uniform="share" if weight else "")

    def _refresh(self) -> None:
        if self._own.has_failed:
            self._stage.set("Cannot be read", look.colours.bad)
        if self._own.has_failed or (view := self._own.view) is None:
            return
        runs, others = self.shell.runs or {}, [each.view for each in self._compared.values()]
        awaited = self.actions.follow(view)
        statuses = [(run, summary.state.status) for run, summary in runs.items()]
        shown = filter(None, map(runs.get, (self.run, *self._compared)))
        version = [(each.settings, each.notes, each.state.status) for each in shown], awaited
        if self._drawn == (now := (view, others, statuses, version)):
            return
        self._drawn = now
        settings = runs[self.run].settings if self.run in runs else None
        total = view.state.total or (settings.train.steps if settings else None)
        self._show_progress(view.state, total, awaited)
        self._show_buttons({} if awaited else self.actions.buttons())
        self._show_failure(view)
        self._show_verdict(view.state, {} if awaited else self.actions.verdict_buttons())
        show_if(self._compare, len(runs) > 1 and self.tab in ("overview", "compared"))
        show_if(self._legend, self.tab == "overview")
        if self.tab == "log":
            self._log.show("\n\n".join([*map(with_labels, view.state.notices), view.log.strip()]))
        elif self.tab == "about" and self._about:
            self._about.show(version)
        elif self.tab == "compared" and self._side_by_side:
            self._side_by_side.show([view, *filter(None, others)], settings, version)
        else:
            is_judged = bool(settings and steps_between_judgements(settings))
            self._charts.show(view, others, total, is_judged)
            self._samples.show(view, settings)
            # With no prompt, as in the demo, nothing else says what the samples should show.
            prompts = [sample.prompt for sample in view.state.samples.values()]
            show_if(self._originals, is_needed := prompts and not any(prompts))
            if is_needed:
                self._originals.read()

    def _show_progress(self, state: RunState, total: int | None, awaited: str | None) -> None:
        stage, done, whole = words.STATUS[state.status], state.step, total
        if progress := state.progress:
            stage = progress.stage
            if progress.total:
                stage = words.progress(stage, progress.done, progress.total)
            if progress.total and (not state.step or state.is_sampling):
                done, whole = progress.done, progress.total
        figures = [
            f"step {state.step:,} of {total:,}" if total else None,
            None if state.seconds_left is None else f"{duration(state.seconds_left)} left",
            pace(state.seconds_per_step) if state.seconds_per_step else None,
            state.device,
        ]
        is_training, colour = state.status == "running", status_colour(state.status)
        self._stage.set(awaited or stage, colour)
        self._figures.set(words.DOT.join(filter(None, figures)))
        self._bar.show(done, whole, None if is_training else colour)
        self._note.set(with_labels(state.notices[-1]) if state.notices else "")
        show_if(self._note, state.notices and (is_training or state.is_sampling))

    def _show_buttons(self, buttons: Buttons) -> None:
        if self._buttons.renew(list(buttons)):
            for index, (title, command) in enumerate(buttons.items()):
                is_main = index == 0 and title in ("Resume", "Export")
                icon = ICONS.get(title, "")
                button = Button(
                    self._buttons, title, command, "primary" if is_main else "plain", icon
                )
                at_left(button, after=look.s)

    def _show_failure(self, view: RunView) -> None:
        state = view.state
        if not self._failure.renew((state.ended, state.waiting)):
            return
        if state.waiting:
            stack(Notice(self._failure, "bad", state.waiting, _WAITING), look.m)
        elif error := state.failure:
            own = self.actions.remedies(error)
            own["log"] = "Log", partial(self._tabs.choose, "log")
            more, buttons = self.shell.remedies(error, own)
            cause, more = with_labels(error.cause), with_labels(more)
            notice = stack(Notice(self._failure, "bad", cause, more, buttons), look.m)
            for line in view.log.strip().splitlines()[-_LAST_LINES:]:
                stack(hint(notice.body, line, "mono", "shorten"), look.xs)

    def _show_verdict(self, state: RunState, buttons: Buttons) -> None:
        verdict = state.verdict
        # During training the chart is enough, so only an "overtrained" verdict is shown.
        if verdict and state.status in ("running", "queued") and verdict.verdict != "overtrained":
            verdict = None
        if self._verdict.renew((verdict, list(buttons))) and verdict:
            is_usable = verdict.strength and verdict.verdict in _TONES
            more = [f"Suggested strength: {verdict.strength:g}."] if is_usable else []
            more += [_BY_COLOUR] if verdict.by_colour_alone else []
            tone = _TONES.get(verdict.verdict, "note")
            stack(Notice(self._verdict, tone, verdict.sentence, " ".join(more), buttons), look.m)

    def _compare_menu(self) -> MenuItems:
        others = [run for run in self.shell.runs or () if run != self.run][:_MOST_TO_COMPARE]
        others += [run for run in self._compared if run not in others]
        verbs = {run: "Hide" if run in self._compared else "Show" for run in others}
        return [(f"{verbs[run]} {run.path.name}", partial(self._toggle, run)) for run in others]

    def _toggle(self, run: RunFolder) -> None:
        compared, colours = self._compared, look.colours.others
        if run in compared:
            compared.pop(run).job.cancel()
        else:
            if len(compared) == len(colours):
                compared.pop(next(iter(compared))).job.cancel()
            compared[run] = Follower(self, run, self._refresh)
        show_if(self._tabs.buttons["compared"], compared)
        if not compared and self.tab == "compared":
            self._tabs.choose("overview")
        self._legend.clear()
        for other, colour in reversed(list(zip(compared, colours, strict=False))):
            name = look.shortened(other.path.name, "small", look.px(320) // len(compared))
            at_right(Text(self._legend, f"\N{EM DASH} {name}", "small", colour), look.s, look.s)
        self.read()
