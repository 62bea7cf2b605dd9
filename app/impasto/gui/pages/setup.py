"""The first run, and switching or repairing the backend later."""

import queue
from collections.abc import Callable
from functools import partial
from pathlib import Path

from impasto.gui import words
from impasto.gui.jobs import Job, jobs
from impasto.gui.pages.demo import DemoButton
from impasto.gui.shell import Page, Task
from impasto.gui.style import look
from impasto.gui.widgets.controls import Bar, Button, Checkbox, Lines, MenuButton
from impasto.gui.widgets.dialogs import ask_folder, confirm
from impasto.gui.widgets.layout import Box
from impasto.gui.widgets.scrolling import ScrollArea, reveal
from impasto.gui.widgets.text import Card, Notice, Text, Tone, hint
from impasto.machine import guided_setup
from impasto.machine.guided_setup import GuidedSetup
from impasto.runs.phrases import size
from impasto_installers import desktop_entry
from impasto_installers.engines import Engine
from impasto_installers.installation import Proposal
from impasto_system.errors import ImpastoError
from impasto_system.progress import Reporter

_LOG_LINES = 300


class SetupPage(Page):
    def build(self) -> None:
        area = ScrollArea(self)
        area.place(relx=0.5, anchor="n", width=look.px(700), relheight=1)
        self._title = Text(area.body, "", "title")
        self._title.pack(fill="x", pady=(look.xl, look.s))
        about = (
            "Impasto teaches an image model a person, a style or an object from your pictures. "
            "\nIt all happens on this computer."
        )
        hint(area.body, about, "body").pack(fill="x")
        self._machine = Card(area.body, "This computer", pad=look.xl)
        self._machine.pack(fill="x", pady=(look.xl, look.m))
        self._hardware = Text(self._machine.body, "Looking at your hardware…", fit="wrap")
        self._hardware.pack(fill="x")
        if desktop_entry.has_desktop():
            self._offer_desktop_entry()
        self._step = Box(area.body)
        self._step.pack(fill="x")
        self._job: Job | None = None
        self._log: Lines | None = None
        self._lines: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._logged: list[str] = []
        self._progress = Task("Setting up", "Beginning", 0, None, "setup")
        # How the work ended, unseen so far.
        self._has_news = False

    @property
    def _is_working(self) -> bool:
        return bool(self._job and self._job.is_running)

    def going_on(self) -> Task | None:
        return self._progress if self._is_working else None

    def shown(self) -> None:
        is_first = not self.shell.preferences.welcomed
        self._title.set("Welcome to Impasto" if is_first else "Set up training")
        has_news, self._has_news = self._has_news, False
        if not (has_news or self._is_working):
            self._look()

    def tick(self) -> None:
        while not self._lines.empty():
            self._logged.append(self._lines.get())
        del self._logged[:-_LOG_LINES]
        if self._log is not None and self._log.winfo_exists():
            self._log.show("\n".join(self._logged))

    def may_close(self) -> bool:
        if not (self._job and self._is_working):
            return True
        kept = "What worked before still works, and you can set up again at any time."
        if is_sure := confirm(self, "Cancel the set-up?", kept, "Cancel the set-up"):
            self._job.cancel()
        return is_sure

    def _offer_desktop_entry(self) -> None:
        def show() -> None:
            (box.select if desktop_entry.entry_file().exists() else box.deselect)()

        def change() -> None:
            try:
                (desktop_entry.add if box.get() else desktop_entry.remove)()
            finally:
                show()

        box = Checkbox(self._machine.body, "Show Impasto in the applications menu", change)
        box.pack(anchor="w", pady=(look.m, 0))
        show()

    def _look(self, wheels: Path | None = None) -> None:
        jobs.run(self, lambda _: guided_setup.survey(None, wheels), self._surveyed)

    def _surveyed(self, survey: tuple[GuidedSetup, Engine | None]) -> None:
        self._setup, engine = survey
        machine = self._setup.machine
        cards = [
            card.label + (f", {size(card.memory_mib * 2**20)}" if card.memory_mib else "")
            for card in machine.gpus
        ]
        found = cards or ["No graphics card was found."]
        self._hardware.set("\n".join([*found, *map(words.message, machine.advice())]))
        if engine and not self.shell.preferences.welcomed:
            self._ready(engine)
        else:
            self._offer(self._setup.proposals[0])

    def _card(self, title: str) -> tuple[Box, Box]:
        """The step's body, and its row of buttons."""
        for child in self._step.winfo_children():
            child.pack_forget()  # type: ignore[union-attr]
            self.after_idle(child.destroy)  # Its button may be in the middle of its click.
        card = Card(self._step, title, pad=look.xl)
        card.pack(fill="x")
        buttons = Box(card.body)
        buttons.pack(side="bottom", fill="x", pady=(look.l, 0))
        # On a small screen the way forward must not lie hidden below.
        self._step.bind("<Configure>", lambda _: reveal(buttons))
        return card.body, buttons

    def _offer(self, proposal: Proposal, error: ImpastoError | None = None) -> None:
        is_best = proposal is self._setup.proposals[0]
        body, buttons = self._card(f"Recommended: {proposal.title}" if is_best else proposal.title)
        if error is None:
            Text(body, proposal.choice.reason, fit="wrap").pack(fill="x")
        for line in _terms(proposal) if error else _facts(proposal):
            hint(body, words.message(line), "body").pack(fill="x", pady=(look.s, 0))
        for problem in [error] if error else proposal.problems:
            Notice(body, "bad", problem.cause, words.advice(problem)).pack(
                fill="x", pady=(look.m, 0)
            )
        verb = "Try again" if error else "Test and use it" if proposal.installed else "Set up"
        go = Button(buttons, verb, partial(self._install, proposal, False), "primary")
        go.pack(side="left", padx=(0, look.s))
        can_go = not proposal.problems
        # The button answers the other questions.
        consents = [each.download for each in self._setup.questions(proposal) if each.download]
        go.set(enabled=can_go and not consents)
        if names := " and ".join(download.name for download in consents):
            agreed = Checkbox(
                body, f"Download {names}", lambda: go.set(enabled=can_go and agreed.get())
            )
            agreed.pack(anchor="w", pady=(look.m, 0))
        elif proposal.installed and can_go:
            repair = Button(buttons, "Repair", partial(self._install, proposal, True))
            repair.pack(side="left", padx=(0, look.s))
        if not can_go:
            again = Button(buttons, "Check again", partial(self._look, proposal.wheels))
            again.pack(side="left", padx=(0, look.s))
        others: list[tuple[str, Callable[[], None]]] = [
            (f"{other.title}, PyTorch {other.plan.torch_version}", partial(self._offer, other))
            for other in self._setup.proposals
            if other is not proposal
        ]
        others.append(("Install from a folder, with no network…", self._ask_for_wheels))
        if proposal.wheels:
            others.append(("Download instead", partial(self._survey_with, None)))
        MenuButton(buttons, "Other choices", lambda: others).pack(side="left")
        Button(buttons, "Not now", partial(self.shell.show, "data"), "quiet").pack(side="right")
        if error:
            self._add_log(body)

    def _ask_for_wheels(self) -> None:
        if folder := ask_folder(self, "The folder with the packages (.whl files)"):
            self._survey_with(folder)

    def _survey_with(self, wheels: Path | None) -> None:
        def offer(survey: tuple[GuidedSetup, Engine | None]) -> None:
            self._setup, _ = survey
            self._offer(self._setup.proposals[0])

        machine = self._setup.machine
        jobs.run(self, lambda _: guided_setup.survey(machine, wheels), offer)

    def _install(self, proposal: Proposal, afresh: bool) -> None:
        setup = self._setup

        def work(reporter: Reporter) -> Engine:
            # The button works only once the box is ticked.
            engine = setup.install(proposal, reporter, self._lines.put, consent=True, afresh=afresh)
            setup.machine.make_default(engine.backend)
            return engine

        self._work(f"Setting up: {proposal.title}", work, proposal)

    def _work(self, title: str, work: Callable[[Reporter], Engine], proposal: Proposal) -> None:
        body, buttons = self._card(title)
        stage, bar = Text(body, "Beginning…", fit="shorten"), Bar(body)
        stage.pack(fill="x")
        bar.pack(fill="x", pady=(look.s, 0))
        self._logged = []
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

        self._job = job = jobs.run(
            self,
            work,
            done,
            failed=failed,
            progress=show,
            notice=self._lines.put,
            must_finish=True,
        )

        def cancel() -> None:
            job.cancel()
            self._offer(proposal)

        Button(buttons, "Cancel", cancel).pack(side="left")

    def _announce(self, headline: str, tone: Tone) -> None:
        """To a user who has gone to another page meanwhile."""
        if self.shell.page_name != "setup":
            self._has_news = True
            self.shell.announce("setup", headline, tone)
            self.shell.refresh_page()

    def _add_log(self, body: Box) -> None:
        self._log = Lines(body, 5, role="mono")
        self._log.pack(fill="x", pady=(look.m, 0))

    def _ready(self, engine: Engine, was_tested: bool = False) -> None:
        body, buttons = self._card("Ready to train")
        tested = " It passed its self-test." if was_tested else ""
        Text(body, f"Impasto trains on the {engine.device_name}.{tested}", fit="wrap").pack(
            fill="x"
        )
        demo = (
            "The demo teaches a tiny model to paint sunsets. It downloads about 140 MiB, "
            "and shows you in a few minutes how a run goes."
        )
        hint(body, demo, "body").pack(fill="x", pady=(look.s, 0))
        DemoButton(buttons, self.shell, "primary").pack(side="left")
        own = Button(buttons, "Use my own pictures", partial(self.shell.show, "data"))
        own.pack(side="left", padx=look.s)
        if not was_tested:

            def check(reporter: Reporter) -> Engine:
                guided_setup.self_test(engine.python, engine.backend, engine.gpu, reporter)
                return engine

            test = partial(self._work, "Testing", check, self._setup.proposals[0])
            Button(buttons, "Run the self-test", test, "quiet").pack(side="right")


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
