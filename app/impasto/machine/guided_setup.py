"""The guided set-up in two steps, for a front end that asks its questions in between."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from impasto.machine import probe
from impasto_installers.choices import Machine
from impasto_installers.engines import Engine, choose_engine
from impasto_installers.installation import Installer
from impasto_installers.proposals import Proposal, propose
from impasto_system.errors import Refused
from impasto_system.progress import Reporter


@dataclass(frozen=True)
class Survey:
    machine: Machine
    # The recommendation first.
    proposals: list[Proposal]
    advice: list[str]
    # What would train now.
    engine: Engine | None


def survey(machine: Machine | None = None, wheels: Path | None = None) -> Survey:
    machine, engine = machine or Machine.detect(), None
    with contextlib.suppress(Refused):
        engine = choose_engine(None, None, machine)
    proposals = propose(machine, wheels=wheels)
    return Survey(machine, proposals, [str(each) for each in machine.advice()], engine)


def install(
    machine: Machine,
    proposal: Proposal,
    reporter: Reporter,
    log: Callable[[str], None],
    *,
    consent: bool,
    afresh: bool,
) -> Engine:
    """Install and test it, then make it the one that runs use."""
    installer = Installer(machine, self_test, reporter, log)
    engine = installer.install(proposal, consent=consent, afresh=afresh)
    machine.make_default(engine.backend)
    return engine


def check(engine: Engine, reporter: Reporter) -> Engine:
    self_test(engine.python, engine.backend, engine.gpu, reporter)
    return engine


def self_test(python: Path, backend: str, gpu: int | None, reporter: Reporter) -> None:
    for notice in probe.self_test(python, backend, gpu, reporter).notices:
        reporter.notice(notice)
