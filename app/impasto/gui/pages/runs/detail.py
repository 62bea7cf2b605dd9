"""All about one run."""

from __future__ import annotations

import tkinter as tk
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from impasto.gui import words
from impasto.gui.jobs import Job
from impasto.gui.pages.runs.actions import Actions
from impasto.gui.pages.runs.charts import Charts
from impasto.gui.pages.runs.listing import status_colour
from impasto.gui.pages.runs.samples import SampleGrid
from impasto.gui.state.run_view import RunView, RunViewer
from impasto.gui.style import look
from impasto.gui.widgets.controls import Bar, Button, Lines, MenuButton, MenuItems, Tabs
from impasto.gui.widgets.text import Box, Card, Notice, Text, Tone, hint
from impasto.planning.judge_prompts import steps_between_judgements
from impasto.runs.events import Sample
from impasto.runs.folder import RunFolder
from impasto.runs.phrases import duration, pace
from impasto_system.errors import ImpastoError

if TYPE_CHECKING:
    from impasto.gui.window import Window

_TABS = {"overview": "Overview", "samples": "Samples", "log": "Log"}
_LAST_LINES = 3
_TONES: dict[str, Tone] = {"good": "good", "overtrained": "bad"}
_BY_COLOUR = "Likeness was judged by colours and shapes alone."
_WAITING = "The run holds its unsaved steps, and goes on by itself as soon as it can save them."


class Follower:
    """Reads a run a slice at a time. The next begins only when the Tk thread has had its turn."""

    def __init__(self, owner: Detail, run: RunFolder, arrived: Callable[[], None]) -> None:
        self._owner, self._viewer, self._arrived = owner, RunViewer(run), arrived
        self.view: RunView | None = None
        self.error: ImpastoError | None = None
        self._job: Job | None = None

    def read(self) -> None:
        if self.error is None and not (self._job and self._job.is_going):
            self._job = self._owner.window.jobs.run(
                self._owner, lambda _: self._viewer.read(), self._took, failed=self._failed
            )

    def stop(self) -> None:
        if self._job:
            self._job.cancel()

    def _took(self, view: RunView | None) -> None:
        if view is None:
            self.read()
        else:
            self.view = view
            self._arrived()

    def _failed(self, error: ImpastoError) -> None:
        self.error = error
        self._owner.window.complain(error)
        self._arrived()


class Detail(Box):
    def __init__(
        self, parent: tk.Misc, window: Window, open_sample: Callable[[RunView, Sample], object]
    ) -> None:
        super().__init__(parent)
        self.window, self._open_sample = window, open_sample
        self.run: RunFolder | None = None
        self._followers: dict[RunFolder, Follower] = {}
        self._drawn: object = None
        self._build_head()
        self._failure = Box(self)
        self._failure.pack(fill="x")
        self._shown_failure: object = None
        self._verdict = Box(self)
        self._verdict.pack(fill="x")
        self._shown_verdict: object = None
        row = Box(self)
        row.pack(fill="x", pady=look.m)
        self._tabs = Tabs(row, _TABS, "overview", self._switch)
        self._tabs.pack(side="left")
        self._compare = MenuButton(row, "Compare", self._compare_menu, "quiet")
        self._legend = Box(row)
        self._legend.pack(side="left", fill="x", expand=True)
        self._body = Box(self)
        self._body.pack(fill="both", expand=True)
        self._build_body()
        self._switch("overview")

    def show(self, run: RunFolder) -> None:
        """It also reads what is new."""
        if run != self.run:
            for follower in self._followers.values():
                follower.stop()
            self.run, self._actions = run, Actions(self.window, run)
            self._followers, self._drawn = {run: Follower(self, run, self._refresh)}, None
            self._name.set(run.path.name)
            self._stage.set("Reading…", look.colours.muted)
            self._show_buttons({})
            self._show_legend()
            self._figures.set("")
            self._bar.show(0)
            self._note.pack_forget()
            self._show_failure(None)
            if self._log is not None:
                self._log.show("")
            self._samples.show(None, 1)
            self._show_verdict(None)
            self._charts.reset()
        for follower in self._followers.values():
            follower.read()

    def _build_head(self) -> None:
        top = Box(self, height=look.control_height)
        top.pack(fill="x")
        MenuButton(top, "More", lambda: self._actions.menu()).pack(side="right")
        self._buttons, self._titles = Box(top), list[str]()
        self._buttons.pack(side="right")
        self._name = Text(top, "", "title", fit="shorten")
        self._name.pack(side="left", fill="x", expand=True)
        line = Box(self)
        line.pack(fill="x", pady=(look.m, look.s))
        self._stage, self._figures = Text(line, "", "strong"), hint(line, "", "body", "shorten")
        self._stage.pack(side="left")
        self._figures.pack(side="left", fill="x", expand=True, padx=(look.m, 0))
        self._bar = Bar(self)
        self._bar.pack(fill="x")
        self._note = hint(self, fit="shorten")

    def _build_body(self) -> None:
        body = self._body
        body.columnconfigure(0, weight=1)
        self._charts = Charts(body)
        self._charts.grid(row=0, sticky="nsew", pady=(0, look.m))
        self._sample_card = Card(body, pad=look.m)
        self._sample_card.grid(row=1, sticky="nsew")
        self._samples = SampleGrid(self._sample_card.body, self.window.jobs, self._open)
        self._samples.pack(fill="both", expand=True)
        self._log: Lines | None = None
        body.bind("<Configure>", lambda _: self._arrange())

    def _switch(self, tab: str) -> None:
        if tab == "log" and self._log is None:
            self._log = Lines(self._body, 1, role="mono")
            self._log.grid(row=1, sticky="nsew")
        self._arrange()
        self._drawn = None
        self._refresh()

    def _arrange(self) -> None:
        tab = self._tabs.chosen
        has_room_for_both = self._body.winfo_height() > look.px(380)
        has_samples = tab == "samples" or (tab == "overview" and has_room_for_both)
        parts = [(self._charts, tab == "overview"), (self._sample_card, has_samples)]
        for part, is_shown in [*parts, (self._log, tab == "log")]:
            if part is not None:
                (part.grid if is_shown else part.grid_remove)()
        for row, weight in enumerate((2 * (tab == "overview"), 3 * (has_samples or tab == "log"))):
            self._body.rowconfigure(row, weight=weight, uniform="part" if weight else "")

    def _refresh(self) -> None:
        follower = self._followers[self.run] if self.run else None
        if follower and follower.error:
            self._stage.set("Cannot be read", look.colours.bad)
        if follower is None or follower.error or (view := follower.view) is None:
            return
        glances = self.window.glances or []
        views = [each.view for each in self._followers.values()]
        awaited = self._actions.awaited(view)
        if self._drawn == (now := (views, awaited, [(g.run, g.status) for g in glances])):
            return
        self._drawn = now
        settings = next((seen.settings for seen in glances if seen.run == view.run), None)
        total = view.total or (settings.train.steps if settings else None)
        self._show_progress(view, total, awaited)
        self._show_buttons({} if awaited else self._actions.buttons(view))
        self._show_failure(view)
        self._show_verdict(view, is_busy=bool(awaited))
        if len(glances) > 1 and self._tabs.chosen == "overview":
            self._compare.pack(side="right", before=self._legend)
        else:
            self._compare.pack_forget()
        if self._tabs.chosen == "log" and self._log is not None:
            self._log.show("\n\n".join([*map(words.plain, view.notices), view.log.strip()]))
            return
        is_judged = bool(settings and steps_between_judgements(settings))
        self._charts.show(view, views[1:], total, is_judged)
        size = (settings.sample.height, settings.sample.width) if settings else (1, 1)
        is_sampled = not settings or settings.sample.every != 0
        self._samples.show(view, (size[0] or 1) / (size[1] or 1), is_sampled)

    def _show_progress(self, view: RunView, total: int | None, awaited: str | None) -> None:
        stage, progress = words.STATUS[view.status], view.progress
        figures = [f"step {view.step:,} of {total:,}"] if total else []
        share: tuple[int, int | None] = view.step, total
        if progress:
            stage = progress.stage
            if progress.total:
                stage = words.progress(stage, progress.done, progress.total)
            if progress.total and (not view.step or view.is_sampling):
                share = progress.done, progress.total
        if view.seconds_left is not None:
            figures.append(f"{duration(view.seconds_left)} left")
        if view.seconds_per_step:
            figures.append(pace(view.seconds_per_step))
        figures += [view.device] if view.device else []
        self._stage.set(awaited or stage, status_colour(view.status))
        self._figures.set(words.DOT.join(figures))
        if view.notices and (view.status == "running" or view.is_sampling):
            self._note.set(words.plain(view.notices[-1]))
            self._note.pack(fill="x", after=self._bar, pady=(look.s, 0))
        else:
            self._note.pack_forget()
        self._bar.show(*share, None if view.status == "running" else status_colour(view.status))

    def _show_buttons(self, buttons: dict[str, Callable[[], object]]) -> None:
        if list(buttons) == self._titles:
            return
        self._titles = list(buttons)
        self._buttons.clear()
        for title, action in buttons.items():
            is_main = title == self._titles[0] and title in ("Resume", "Export")
            # The action may end in this button's being replaced.
            later = partial(self.after_idle, action)
            button = Button(self._buttons, title, later, "primary" if is_main else "plain")
            button.pack(side="left", padx=(0, look.s))

    def _show_failure(self, view: RunView | None) -> None:
        failure, waiting = (view.failure, view.waiting) if view else (None, None)
        if (failure, waiting) == self._shown_failure:
            return
        self._shown_failure = failure, waiting
        self._failure.clear()
        if waiting:
            Notice(self._failure, "bad", waiting, _WAITING).pack(fill="x", pady=(look.m, 0))
        elif view and failure:
            notice = Notice(self._failure, "bad", failure.cause, failure.remedy)
            notice.pack(fill="x", pady=(look.m, 0))
            for line in view.log.strip().splitlines()[-_LAST_LINES:]:
                hint(notice.body, line, "mono", "shorten").pack(fill="x", pady=(look.xs, 0))

    def _show_verdict(self, view: RunView | None, is_busy: bool = False) -> None:
        """While the run trains, the chart says enough, unless it has gone wrong."""
        verdict = view.verdict if view else None
        if view and verdict and view.status in ("running", "queued"):
            verdict = verdict if verdict.verdict == "overtrained" else None
        button = self._actions.verdict_button(view) if view and not is_busy else None
        if (shown := (verdict, button and button[0])) == self._shown_verdict:
            return
        self._shown_verdict = shown
        self._verdict.clear()
        if verdict:
            is_usable = verdict.strength and verdict.verdict in _TONES
            more = f"Suggested strength: {verdict.strength:g}. " if is_usable else ""
            more = (more + _BY_COLOUR * verdict.by_colour_alone).strip()
            tone = _TONES.get(verdict.verdict, "note")
            notice = Notice(self._verdict, tone, verdict.sentence, more)
            notice.pack(fill="x", pady=(look.m, 0))
            if button:
                Button(notice.actions, button[0], partial(self.after_idle, button[1])).pack()

    def _compare_menu(self) -> MenuItems:
        others = [seen.run for seen in self.window.glances or [] if seen.run != self.run]
        return [
            (f"{'Hide' if run in self._followers else 'Show'} {run.path.name}", toggle)
            for run, toggle in ((run, partial(self._toggle, run)) for run in others[:20])
        ]

    def _toggle(self, run: RunFolder) -> None:
        if run in self._followers:
            self._followers.pop(run).stop()
        else:
            if len(self._followers) > len(look.colours.others):
                self._followers.pop(list(self._followers)[1]).stop()
            self._followers[run] = Follower(self, run, self._refresh)
            self._followers[run].read()
        self._show_legend()
        self._refresh()

    def _show_legend(self) -> None:
        self._legend.clear()
        runs = list(self._followers)[1:]
        for run, colour in reversed(list(zip(runs, look.colours.others, strict=False))):
            name = look.shortened(run.path.name, "small", look.px(320) // len(runs))
            Text(self._legend, f"\N{EM DASH} {name}", "small", colour).pack(
                side="right", padx=look.s
            )

    def _open(self, sample: Sample) -> None:
        if self.run and (view := self._followers[self.run].view):
            self._open_sample(view, sample)
