"""The guided set-up in a terminal."""

from dataclasses import dataclass
from typing import Any

import typer
from rich.console import Console

from impasto.cli.terminal import as_typed, can_prompt, err, out, print_json, reporting
from impasto.machine.guided_setup import GuidedSetup
from impasto_backends.prerequisites import app_control_warnings
from impasto_installers import desktop_entry
from impasto_installers.engines import Engine
from impasto_installers.environments import log_file
from impasto_installers.installation import Proposal
from impasto_installers.machine import Machine
from impasto_installers.uv import discard
from impasto_system.errors import ImpastoError


@dataclass(frozen=True)
class Terminal:
    """The terminal front end of `GuidedSetup`: prints its messages and asks its questions."""

    yes: bool = False
    repair: bool = False

    @property
    def is_attended(self) -> bool:
        return can_prompt() and not self.yes

    def show(self, news: str | ImpastoError | Machine) -> None:
        if isinstance(news, Machine):
            _describe_machine(err, news)
        else:
            err.print(str(news), style="yellow" if isinstance(news, ImpastoError) else None)

    def attempt(self, setup: GuidedSetup, proposal: Proposal) -> Engine:
        proposal.require_possible()
        _describe(err, proposal)
        for question in setup.questions(proposal):
            if self.is_attended and not typer.confirm(question.text, question.default, err=True):
                raise question.refusal
        err.print(f"Log: {log_file()}")
        consent = self.yes or self.is_attended
        with reporting() as reporter:
            return setup.install(proposal, reporter, discard, consent=consent, afresh=self.repair)

    def set_up(self, setup: GuidedSetup, obstacle: ImpastoError | None, as_json: bool) -> None:
        """Install what works best, and make it the default."""
        if obstacle:
            question = setup.idle_card_question(obstacle)
            text = as_typed(f"{obstacle}\n{question.text}")
            if not (self.is_attended and typer.confirm(text, question.default, err=True)):
                raise question.refusal
        proposal, engine = setup.follow(self)
        setup.machine.make_default(engine.backend)
        if as_json:
            print_json(_as_json(proposal) | {"installed": True, "python": str(engine.python)})
        elif engine.gpu != setup.machine.choices(None, None)[0].gpu:
            choose = f"`--set device.gpu={engine.gpu}`"
            out.print(f"The test passed. To train on the {engine.device_name}, add {choose}.")
        else:
            out.print(f"The test passed. Impasto now trains on the {engine.device_name}.")
        if self.is_attended:
            _offer_desktop_entry()


def show_dry_run(setup: GuidedSetup, obstacle: ImpastoError | None, as_json: bool) -> None:
    best, *others = setup.proposals
    if not as_json:
        _describe_machine(out, setup.machine)
        _describe(out, best)
        return
    result: dict[str, Any] = _as_json(best) | {"next": list(map(_as_json, others))}
    result["notes"] += map(str, app_control_warnings(setup.machine.host))
    if obstacle:
        result["problems"].insert(0, {"cause": obstacle.cause, "remedy": obstacle.remedy})
    print_json(result)


def _offer_desktop_entry() -> None:
    if not desktop_entry.has_desktop() or desktop_entry.entry_file().exists():
        return
    if typer.confirm("Add Impasto to the applications menu?", default=False, err=True):
        try:
            desktop_entry.add()
        except ImpastoError as error:  # The set-up itself has succeeded.
            err.print(str(error), style="yellow")
        else:
            err.print("Added. `impasto setup --remove-desktop-entry` takes it out again.")


def _describe_machine(console: Console, machine: Machine) -> None:
    for number, card in enumerate(machine.gpus):
        facts = [card.label, card.arch, card.memory_mib and _size(card.memory_mib)]
        console.print(f"Found GPU {number}: {', '.join(str(fact) for fact in facts if fact)}")
    for problem in (*machine.stuck_tools(), *machine.advice()):
        console.print(str(problem), style="yellow")


def _describe(console: Console, proposal: Proposal) -> None:
    plan = proposal.plan
    console.print(f"\n{proposal.title}", style="bold")
    console.print(proposal.choice.reason)
    rows = [("PyTorch", "installed" if proposal.installed else plan.torch_version)]
    if plan.hip_sdk:
        rows.append(("HIP SDK", f"{plan.hip_sdk.version} in {plan.hip_sdk.folder}"))
    for download in proposal.needs_consent:
        rows.append((download.name, f"by others, from {download.url}"))
        rows.append(("Its licence", download.licence))
    if proposal.download_mib:
        rows.append(("Download", f"about {_size(proposal.download_mib)}"))
    if proposal.wheels:
        rows.append(("From", str(proposal.wheels)))
    if proposal.disk_mib:
        space = f"about {_size(proposal.disk_mib)} of {_size(proposal.free_mib)} free"
        rows.append(("Disk", f"{space}, in {proposal.folder}"))
    for name, value in rows:
        console.print(f"  {name:<12} {value}")
    for note in plan.notes:
        console.print(note)
    for problem in proposal.problems:
        console.print(str(problem), style="yellow")


def _size(mib: int) -> str:
    return f"{mib} MiB" if mib < 1024 else f"{mib / 1024:.1f} GiB"


def _as_json(proposal: Proposal) -> dict[str, Any]:
    plan, sdk = proposal.plan, proposal.plan.hip_sdk
    hiprtc = str(sdk.hiprtc) if sdk and sdk.hiprtc else None
    shown = ("name", "url", "source", "licence", "installed")
    return {
        "backend": plan.backend,
        "gpu": proposal.choice.gpu,
        "reason": proposal.choice.reason,
        "requirement": plan.requirement,
        "index": plan.index,
        "wheels": proposal.wheels and str(proposal.wheels),
        "installed": proposal.installed,
        "download_mib": proposal.download_mib,
        "disk_mib": proposal.disk_mib,
        "free_mib": proposal.free_mib,
        "downloads": [{key: getattr(each, key) for key in shown} for each in plan.downloads],
        "hip_sdk": sdk and {"version": sdk.version, "folder": str(sdk.folder), "hiprtc": hiprtc},
        "notes": list(plan.notes),
        "problems": [{"cause": each.cause, "remedy": each.remedy} for each in proposal.problems],
    }
