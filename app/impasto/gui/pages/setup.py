"""The page for the first start, and for switching or repairing the backend later."""

import queue
import tkinter as tk
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from impasto.gui import words
from impasto.gui.jobs import SingleJob, jobs
from impasto.gui.pages.demo import DemoButton
from impasto.gui.shell import Page, Task
from impasto.gui.style import background, look
from impasto.gui.widgets.controls import Bar, Button, Checkbox, Command, Lines, MenuButton
from impasto.gui.widgets.dialogs import ask_folder, confirm
from impasto.gui.widgets.layout import Box, at_bottom, at_left, at_right, in_grid, stack
from impasto.gui.widgets.scrolling import ScrollArea, reveal
from impasto.gui.widgets.text import Card, Notice, Text, Tone, hint
from impasto.machine import guided_setup
from impasto.machine.guided_setup import GuidedSetup
from impasto.runs.phrases import size
from impasto_installers import desktop_entry
from impasto_installers.engines import Engine
from impasto_installers.installation import Proposal
from impasto_installers.machine import Machine
from impasto_system.actions import Kind
from impasto_system.errors import ImpastoError
from impasto_system.progress import Reporter

_LOG_LINES = 300
_ABOUT_IMPASTO = (
    "Impasto teaches an image model a person, a style or an object from your pictures. "
    "\nIt all happens on this computer."
)
_ABOUT_DEMO = (
    "The demo teaches a tiny model to paint sunsets. It downloads about 140 MiB, "
    "and shows you in a few minutes how a run goes."
)
# The pages in the order of their use, by icon.
_THE_WAY = {
    "data": ("1. Choose pictures", "About 20 are enough. Impasto can caption them."),
    "train": ("2. Pick a model", "Every setting has a default that suits it."),
    "runs": ("3. Watch it learn", "Samples show how it goes, and when it is good."),
    "test": ("4. Try and share it", "Your own prompts, then export or publish."),
}
_AT_HAND: dict[Kind, str] = {"setup": "use the buttons below"}


class SetupPage(Page):
    def build(self) -> None:
        area = ScrollArea(self)
        area.place(relx=0.5, anchor="n", width=look.px(700), relheight=1)
        self._title = stack(Text(area.body, "", "title"), look.xl, look.s)
        stack(hint(area.body, _ABOUT_IMPASTO, "body"))
        machine = stack(Card(area.body, "This computer", pad=look.xl), look.xl, look.m)
        self._hardware = stack(Text(machine.body, "Looking at your hardware…", fit="wrap"))
        if desktop_entry.has_desktop():
            _offer_desktop_entry(machine.body)
        self._step = stack(Box(area.body))
        if not self.shell.preferences.welcomed:
            _outline_the_way(stack(Box(area.body), look.xl))
        self._job = SingleJob(self)
        self._log: Lines | None = None
        self._lines: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._logged: deque[str] = deque(maxlen=_LOG_LINES)
        self._progress = Task("Setting up", "Beginning", 0, None, "setup")
        # True if the set-up ended while another page was shown, so its outcome must stay up.
        self._has_news = False

    def current_task(self) -> Task | None:
        return self._progress if self._job.is_running else None

    def shown(self) -> None:
        is_first = not self.shell.preferences.welcomed
        self._title.set("Welcome to Impasto" if is_first else "Set up training")
        has_news, self._has_news = self._has_news, False
        if not (has_news or self._job.is_running):
            self._survey(None, None)

    def tick(self) -> None:
        while not self._lines.empty():
            self._logged.append(self._lines.get())
        if self._log is not None and self._log.winfo_exists():
            self._log.show("\n".join(self._logged))

    def may_close(self) -> bool:
        if not self._job.is_running:
            return True
        kept = "What worked before still works, and you can set up again at any time."
        if is_sure := confirm(self, "Cancel the set-up?", kept, "Cancel the set-up"):
            self._job.cancel()
        return is_sure

    def _survey(self, known: Machine | None, wheels: Path | None) -> None:
        """Offer the best set-up, after detecting the hardware unless it is `known`."""

        def show(survey: tuple[GuidedSetup, Engine | None]) -> None:
            self._setup, engine = survey
            self._hardware.set("\n".join(_hardware(self._setup.machine)))
            if engine and known is None and not self.shell.preferences.welcomed:
                self._ready(engine)
            else:
                self._offer(self._setup.proposals[0])

        jobs.run(self, lambda _: guided_setup.survey(known, wheels), show)

    def _new_step(self, title: str) -> tuple[Box, Box]:
        """Replace the card below the hardware, and return its body and its row of buttons."""
        self._step.clear()
        card = stack(Card(self._step, title, pad=look.xl))
        buttons = at_bottom(Box(card.body), look.l)
        # On a small screen the buttons could otherwise be scrolled out of view.
        self._step.bind("<Configure>", lambda _: reveal(buttons))
        return card.body, buttons

    def _offer(self, proposal: Proposal, error: ImpastoError | None = None) -> None:
        is_best, title = proposal is self._setup.proposals[0], proposal.title
        body, buttons = self._new_step(f"Recommended: {title}" if is_best else title)
        if error is None:
            stack(Text(body, proposal.choice.reason, fit="wrap"))
        for line in _terms(proposal) if error else _facts(proposal):
            stack(hint(body, line, "body"), look.s)
        for problem in [error] if error else proposal.problems:
            stack(Notice(body, "bad", problem.cause, words.advice(problem, _AT_HAND)), look.m)

        def add_button(title: str, command: Command) -> None:
            at_left(Button(buttons, title, command), after=look.s)

        verb = "Try again" if error else "Test and use it" if proposal.installed else "Set up"
        install = partial(self._install, proposal)
        go = at_left(Button(buttons, verb, partial(install, afresh=False), "primary"), after=look.s)
        can_go = not proposal.problems
        # Only downloads need a checkbox; pressing the button answers the other questions.
        consents = [each.download for each in self._setup.questions(proposal) if each.download]
        go.set(enabled=can_go and not consents)
        if consents:
            text = f"Download {' and '.join(download.name for download in consents)}"
            agreed = Checkbox(body, text, lambda: go.set(enabled=can_go and agreed.is_ticked))
            stack(agreed, look.m, wide=False)
        elif proposal.installed and can_go:
            add_button("Repair", partial(install, afresh=True))
        if not can_go:
            add_button("Check again", partial(self._survey, None, proposal.wheels))
        at_left(MenuButton(buttons, "Other choices", partial(self._other_choices, proposal)))
        at_right(Button(buttons, "Not now", partial(self.shell.show, "data"), "quiet"))
        if error:
            self._add_log(body)

    def _other_choices(self, shown: Proposal) -> list[tuple[str, Command]]:
        survey = partial(self._survey, self._setup.machine)

        def ask_for_wheels() -> None:
            if folder := ask_folder(self, "The folder with the packages (.whl files)"):
                survey(folder)

        choices: list[tuple[str, Command]] = [
            (f"{other.title}, PyTorch {other.plan.torch_version}", partial(self._offer, other))
            for other in self._setup.proposals
            if other is not shown
        ]
        choices.append(("Install from a folder, with no network…", ask_for_wheels))
        if shown.wheels:
            choices.append(("Download instead", partial(survey, None)))
        return choices

    def _install(self, proposal: Proposal, afresh: bool) -> None:
        setup = self._setup

        def work(reporter: Reporter) -> Engine:
            # Consent is given: the button is enabled only once any download's box is ticked.
            engine = setup.install(proposal, reporter, self._lines.put, consent=True, afresh=afresh)
            setup.machine.make_default(engine.backend)
            return engine

        self._work(f"Setting up: {proposal.title}", work, proposal)

    def _test(self, engine: Engine) -> None:
        def work(reporter: Reporter) -> Engine:
            guided_setup.self_test(engine.python, engine.backend, engine.gpu, reporter)
            return engine

        self._work("Testing", work, self._setup.proposals[0])

    def _work(self, title: str, work: Callable[[Reporter], Engine], proposal: Proposal) -> None:
        """Show the work's progress. If it fails or is cancelled, offer `proposal`."""
        body, buttons = self._new_step(title)
        stage, bar = stack(Text(body, "Beginning…", fit="shorten")), stack(Bar(body), look.s)
        self._logged.clear()
        self._add_log(body)

        def show(text: str, done: int, total: int | None) -> None:
            line = f"{text}: {words.percent(done / total)}" if total else f"{text}…"
            if total and done >= total:
                line = f"{text}: finishing, which can take a few minutes…"
            stage.set(line)
            bar.show(done, total)
            self._progress = self._progress._replace(detail=text, done=done, total=total)
            if text not in self._logged:
                self._logged.append(text)

        def done(engine: Engine) -> None:
            self._ready(engine, was_tested=True)
            self._announce("Impasto is ready to train.", "good")

        def failed(error: ImpastoError) -> None:
            self._offer(proposal, error)
            self._announce("The set-up has failed.", "bad")

        def cancel() -> None:
            self._job.cancel()
            self._offer(proposal)

        notice = self._lines.put
        self._job.run(work, done, failed=failed, progress=show, notice=notice, must_finish=True)
        at_left(Button(buttons, "Cancel", cancel))

    def _announce(self, headline: str, tone: Tone) -> None:
        """Tell a user who has gone to another page how the work ended."""
        if self.shell.page_name != "setup":
            self._has_news = True
            self.shell.announce("setup", headline, tone)
            self.shell.refresh_page()

    def _add_log(self, body: Box) -> None:
        self._log = stack(Lines(body, 5, role="mono"), look.m)

    def _ready(self, engine: Engine, was_tested: bool = False) -> None:
        body, buttons = self._new_step("Ready to train")
        tested = " It passed its self-test." if was_tested else ""
        stack(Text(body, f"Impasto trains on the {engine.device_name}.{tested}", fit="wrap"))
        stack(hint(body, _ABOUT_DEMO, "body"), look.s)
        at_left(DemoButton(buttons, self.shell, "primary"), after=look.s)
        at_left(Button(buttons, "Use my own pictures", partial(self.shell.show, "data")))
        if not was_tested:
            at_right(Button(buttons, "Run the self-test", partial(self._test, engine), "quiet"))


def _outline_the_way(row: Box) -> None:
    row.share_width(*[1] * len(_THE_WAY))
    for column, (icon, (title, more)) in enumerate(_THE_WAY.items()):
        box = in_grid(Box(row), 0, column, padx=look.s)
        picture = look.icon(icon, look.colours.accent_text, 28)
        stack(tk.Label(box, image=picture, bg=background(row), bd=0), wide=False)
        stack(Text(box, title, "strong"), look.s, look.xs)
        stack(hint(box, more))


def _offer_desktop_entry(parent: Box) -> None:
    def change() -> None:
        try:
            (desktop_entry.add if box.is_ticked else desktop_entry.remove)()
        finally:
            box.show(desktop_entry.entry_file().exists())

    box = Checkbox(parent, "Show Impasto in the applications menu", change)
    stack(box, look.m, wide=False).show(desktop_entry.entry_file().exists())


def _hardware(machine: Machine) -> Iterator[str]:
    for gpu in machine.gpus:
        yield f"{gpu.label}, {size(gpu.memory_mib * 2**20)}" if gpu.memory_mib else gpu.label
    if not machine.gpus:
        yield "No graphics card was found."
    for problem in machine.advice():
        yield words.message(problem, _AT_HAND)


def _facts(proposal: Proposal) -> list[str]:
    facts = ["It is installed already."] if proposal.installed else []
    if proposal.disk_mib:
        download, disk, free = (
            size(mib * 2**20)
            for mib in (proposal.download_mib, proposal.disk_mib, proposal.free_mib)
        )
        source = f"downloads about {download}"
        if proposal.wheels:
            source = f"installs from {words.place(proposal.wheels)}"
        facts.append(
            f"Impasto {source} and needs about {disk} of the {free} free "
            f"in {words.place(proposal.folder)}."
        )
    return [*facts, *proposal.plan.notes, *_terms(proposal)]


def _terms(proposal: Proposal) -> list[str]:
    return [
        f"{download.name} is made by others. It comes from {download.url}, "
        f"under this licence: {download.licence}."
        for download in proposal.needs_consent
    ]
