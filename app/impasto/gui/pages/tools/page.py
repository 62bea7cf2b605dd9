"""The Tools page."""

import tkinter as tk
from functools import partial

from impasto.adapters.convert import Converted
from impasto.adapters.merge import Merged
from impasto.gui import words
from impasto.gui.jobs import SingleJob
from impasto.gui.pages.tools import forms
from impasto.gui.pages.tools.results import ResultCard
from impasto.gui.shell import Page, Task
from impasto.gui.state.tools import Work
from impasto.gui.style import look
from impasto.gui.widgets.controls import Bar, Button, Tabs
from impasto.gui.widgets.dialogs import confirm
from impasto.gui.widgets.layout import (
    Box,
    at_bottom,
    at_right,
    fill,
    show_if,
    stack,
    stretch,
)
from impasto.gui.widgets.scrolling import ScrollArea
from impasto.gui.widgets.text import Card, EmptyState, Header, Text
from impasto.gui.worker import call_in_worker
from impasto.runs.outputs.reworking import Source
from impasto.settings.overrides import BadSetting
from impasto_system.errors import ImpastoError

_FORMS = forms.ShrinkForm, forms.CombineForm, forms.ExtractForm, forms.ConvertForm, forms.MergeForm
_ABOUT = "Each tool writes a new file, and leaves the ones that it reads as they are."


class ToolsPage(Page):
    icon = "tools"

    def build(self) -> None:
        self._job = SingleJob(self)
        self._progress: tuple[str, int, int | None] = "", 0, None
        self._forms: dict[str, forms.ToolForm] = {}
        # The adapter that another page has sent, for the forms that are yet to be built.
        self._offered: Source | None = None
        Header(self, "Tools", "For your LoRAs and anyone else's")
        card = Card(self, pad=look.m)
        card.pack(side="left", fill="y", padx=(0, look.l))
        verbs = {form.verb: form.verb for form in _FORMS}
        self._tabs: Tabs[str] = stack(Tabs(card.body, verbs, _FORMS[0].verb, self._show_form))
        self._footer = at_bottom(Box(card.body), look.m)
        self._go = at_right(Button(self._footer, "Shrink…", self._ask, "primary", "save"))
        area = ScrollArea(card.body, width=look.px(440))
        self._stage = fill(area, padx=(look.xs, 0), pady=(look.m, 0)).body
        self._build_results()
        self._show_form(self._tabs.chosen)

    def _build_results(self) -> None:
        side = fill(Box(self))
        self._busy = stack(Card(side), below=look.m)
        at_right(Button(self._busy.body, "Cancel", self._cancel, "quiet"), look.l)
        told = stretch(Box(self._busy.body))
        self._status = stack(Text(told, "", "strong", fit="shorten"))
        self._bar = stack(Bar(told), look.s)
        area = fill(ScrollArea(side))
        self._results = area.body
        self._empty = EmptyState(area, "tools", "Results appear here", _ABOUT)
        self._empty.place(relwidth=1, relheight=1)

    def shown(self) -> None:
        request, self.shell.for_tools = self.shell.for_tools, None
        if isinstance(request, Work):
            self._start(request)
        elif request:
            self._offered = request
            for form in self._forms.values():
                form.offer(request)
            if self._tabs.chosen == forms.ExtractForm.verb:
                self._tabs.choose(_FORMS[0].verb)
        self.tick()

    def tick(self) -> None:
        show_if(self._busy, self._job.is_running)
        self._go.set(enabled=not self._job.is_running)

    def current_task(self) -> Task | None:
        stage, done, total = self._progress
        return Task("Tools", stage, done, total, "tools") if self._job.is_running else None

    def footer(self) -> tk.Widget:
        return self._footer

    def may_close(self) -> bool:
        text = "Its file has not been written yet."
        if self._job.is_running and confirm(self, "Cancel the tool at work?", text, "Stop it"):
            self._cancel()
        return not self._job.is_running

    def _show_form(self, verb: str) -> None:
        if verb not in self._forms:
            kind = next(form for form in _FORMS if form.verb == verb)
            self._forms[verb] = stack(kind(self._stage, self.shell))
            if self._offered:
                self._forms[verb].offer(self._offered)
        for each, form in self._forms.items():
            show_if(form, each == verb)
        self._go.set(f"{verb}…")

    def _ask(self) -> None:
        form = self._forms[self._tabs.chosen]
        form.show_problem(None)
        try:
            work = form.ask_for_work()
        except BadSetting as error:
            form.show_problem(error)
            return
        if work:
            self._start(work)

    def _start(self, work: Work) -> None:
        if self._job.is_running:
            self.shell.tell("Another tool is at work.", "Try again when it is done.", "note")
            return
        self._job.run(
            partial(call_in_worker, work.function, work.arguments),
            partial(self._finished, work),
            failed=self._failed,
            progress=self._report,
        )
        self._report("Starting", 0, None)

    def _report(self, stage: str, done: int, total: int | None) -> None:
        self._progress = stage, done, total
        self._status.set(f"{stage}: {words.percent(done / total)}" if total else f"{stage}…")
        self._bar.show(done, total)
        self.tick()

    def _cancel(self) -> None:
        self._job.cancel()
        self.tick()

    def _failed(self, error: ImpastoError) -> None:
        self.shell.show_error(error)
        self.tick()

    def _finished(self, work: Work, outcome: list[Converted] | Converted | Merged) -> None:
        self._empty.place_forget()
        for result in outcome if isinstance(outcome, list) else [outcome]:
            newest = next(iter(self._results.pack_slaves()), None)
            card = stack(ResultCard(self._results, self.shell, work, result), below=look.m)
            if newest:
                card.pack_configure(before=newest)
        self.shell.announce("tools", f"{work.to.name} is written.", "good")
        self.tick()
