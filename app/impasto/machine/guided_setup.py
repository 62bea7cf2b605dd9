"""The guided set-up, for any front end: what to offer, what to ask, and what to try next.

The window shows a proposal's questions together, and lets the user pick what to try. A terminal
asks them in turn, and lets `follow` pick.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from impasto.machine import probe
from impasto_backends.base import Download
from impasto_backends.prerequisites import WindowsProblem
from impasto_installers.engines import CardUnusable, Engine, NotSetUp, OutOfDate, choose_engine
from impasto_installers.installation import Installer, Proposal, propose
from impasto_installers.machine import Machine, refusal
from impasto_installers.uv import Log
from impasto_system.actions import action
from impasto_system.errors import ImpastoError, Refused
from impasto_system.progress import Reporter

_CPU_INSTEAD = action("train on the CPU instead", "setup", "--backend", "cpu")


@dataclass(frozen=True)
class Question:
    text: str
    # What to raise if the answer is no.
    refusal: Refused
    default: bool = False
    # The third party's file that a yes consents to.
    download: Download | None = None


class FrontEnd(Protocol):
    @property
    def is_attended(self) -> bool:
        """Whether someone is there to answer questions."""

    def show(self, news: str | ImpastoError | Machine) -> None: ...

    def attempt(self, setup: "GuidedSetup", proposal: Proposal) -> Engine:
        """Show the proposal, ask its questions, and install it."""


@dataclass(frozen=True)
class GuidedSetup:
    machine: Machine
    # The recommendation first.
    proposals: list[Proposal]
    # A folder that holds ZLUDA, which then need not be downloaded.
    own_copy: Path | None = None

    def questions(self, proposal: Proposal) -> Iterator[Question]:
        """Yield what the user has to agree to before a proposal is installed."""
        declined = Refused("That was not set up.", "", action("set it up later", "setup"))
        if proposal.disk_mib:
            is_promising = not self.machine.system_advice()
            yield Question(f"Set up {proposal.title}?", declined, default=is_promising)
        if self.own_copy is None:
            for download in proposal.needs_consent:
                text = f"Download {download.name} from {download.source}?"
                yield Question(text, declined, download=download)

    def idle_card_question(self, obstacle: ImpastoError) -> Question:
        """Ask whether to set up a slower device and leave the GPU idle."""
        choice = self.proposals[0].choice
        device = choice.device_name
        instead = action(f"use the {device} instead", "setup", "--backend", choice.backend)
        declined = refusal(obstacle, instead)
        return Question(f"Set up the {device} instead, which is far slower?", declined)

    def install(
        self, proposal: Proposal, reporter: Reporter, log: Log, *, consent: bool, afresh: bool
    ) -> Engine:
        installer = Installer(self.machine, self_test, reporter, log)
        return installer.install(proposal, consent=consent, own_copy=self.own_copy, afresh=afresh)

    def follow(self, front_end: FrontEnd, cpu_will_do: bool = False) -> tuple[Proposal, Engine]:
        """Attempt each proposal in turn, until one works."""
        front_end.show(self.machine)
        first, *others = self.proposals
        if lacks := [each for each in first.problems if isinstance(each, WindowsProblem)]:
            raise refusal(lacks[0])
        # Fall back to the CPU only if someone can be asked, or has allowed it.
        allows_cpu = front_end.is_attended or cpu_will_do
        fallbacks = [other for other in others if allows_cpu or other.choice.card]
        proposal, untried = first, iter(fallbacks)
        while True:
            try:
                return proposal, front_end.attempt(self, proposal)
            except WindowsProblem:
                raise  # Any other PyTorch build would fail in the same way.
            except ImpastoError as error:
                if (fallback := next(untried, None)) is None:
                    if len(fallbacks) < len(others):
                        error.actions += (_CPU_INSTEAD,)
                    raise
                front_end.show(error)
                front_end.show("There is another choice.")
                proposal = fallback


def survey(machine: Machine | None, wheels: Path | None) -> tuple[GuidedSetup, Engine | None]:
    """Return what could be set up, and the engine that would train now."""
    machine = machine or Machine.detect()
    setup = GuidedSetup(machine, propose(machine, wheels=wheels))
    try:
        return setup, choose_engine(None, None, machine)
    except Refused:
        return setup, None


def ensure_engine(
    backend: str | None, gpu: int | None, front_end: FrontEnd, cpu_will_do: bool
) -> Engine:
    """Choose the engine, after setting it up or updating it if need be."""
    machine = Machine.detect()
    try:
        return choose_engine(backend, gpu, machine)
    except CardUnusable:
        raise
    except OutOfDate as outdated:
        front_end.show(outdated.cause)
        return _update(machine, outdated.engine, front_end)
    except NotSetUp as missing:
        front_end.show(missing.cause)
    on_cpu = machine.choices(backend, gpu)[0].backend == "cpu"
    setup = GuidedSetup(machine, propose(machine, "cpu" if on_cpu else backend, gpu))
    proposal, engine = setup.follow(front_end, cpu_will_do)
    fell_back = backend is None and proposal is not setup.proposals[0]
    if fell_back and (front_end.is_attended or proposal.choice.card):
        # Remember the fallback, or the next run would repeat the same failures.
        machine.make_default(engine.backend)
    return engine


def self_test(python: Path, backend: str, gpu: int | None, reporter: Reporter) -> None:
    for notice in probe.self_test(python, backend, gpu, reporter).notices:
        reporter.notice(notice)


def _update(machine: Machine, old: Engine, front_end: FrontEnd) -> Engine:
    in_use, *_ = propose(machine, old.backend, old.gpu)
    try:
        _, engine = GuidedSetup(machine, [in_use]).follow(front_end)
    except ImpastoError as error:
        front_end.show(error)
        front_end.show("Going on with the packages from before the update.")
        return old
    return engine
