"""`impasto setup`: the guided set-up in a terminal."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from impasto.cli.terminal import JsonFlag, as_typed, can_prompt, err, out, print_json, reporting
from impasto_system.errors import ImpastoError, Refused

if TYPE_CHECKING:
    from rich.console import Console

    from impasto_installers.choices import Machine
    from impasto_installers.engines import Engine
    from impasto_installers.proposals import Proposal


def command(
    backend: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="cuda, rocm, zluda, mps, xpu or cpu. The best one, unless given."
        ),
    ] = None,
    gpu: Annotated[
        int | None, typer.Option(metavar="N", help="The GPU's number in `impasto doctor`.")
    ] = None,
    yes: Annotated[
        bool, typer.Option("--yes", "-y", help="Ask nothing, and agree to download ZLUDA.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only say what would be done.")
    ] = False,
    repair: Annotated[
        bool, typer.Option("--repair", help="Download and install the packages again.")
    ] = False,
    arch: Annotated[
        str | None,
        typer.Option(
            "--arch", metavar="ARCH", help="The AMD card's architecture, such as gfx1100."
        ),
    ] = None,
    hip_sdk: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="The HIP SDK for ZLUDA to use.")
    ] = None,
    zluda: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Take ZLUDA from here instead of downloading it."),
    ] = None,
    as_json: JsonFlag = False,
    wheels: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Install from this folder alone, with no network."),
    ] = None,
    download: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Only fill this folder, for --wheels elsewhere."),
    ] = None,
    system: Annotated[
        Literal["windows", "linux", "macos"] | None,
        typer.Option(help="With --download: the other machine's system. This one's, unless given."),
    ] = None,
    torch: Annotated[
        str | None,
        typer.Option(metavar="VERSION", help="With --download: another of the backend's builds."),
    ] = None,
    desktop_entry: Annotated[
        bool | None,
        typer.Option(
            "--desktop-entry/--remove-desktop-entry",
            help="Only put Impasto in Linux's applications menu, or take it out.",
        ),
    ] = None,
) -> None:
    """Install, check or repair what this machine needs to train."""
    from impasto.cli import setup_extras
    from impasto_backends.host import Host
    from impasto_installers.choices import Machine
    from impasto_installers.proposals import propose

    preferences = {"arch": arch, "hip_sdk": hip_sdk and str(hip_sdk.absolute())}
    host = Host({key: value for key, value in preferences.items() if value})
    installing = {"gpu": gpu is not None, "dry-run": dry_run, "repair": repair}
    installing |= {"hip-sdk": bool(hip_sdk), "zluda": bool(zluda), "wheels": bool(wheels)}
    if download is None:
        _refuse("without --download", system=system, torch=torch)
    if desktop_entry is not None:
        others = {"backend": backend, "arch": arch, "download": download}
        _refuse("with the desktop entry's options", **installing, **others)
        return setup_extras.set_desktop_entry(desktop_entry, as_json)
    if download is not None:
        _refuse("with --download", **installing)
        return setup_extras.fill_folder(
            download, host, system, backend, torch, yes=yes, as_json=as_json
        )
    if backend not in (None, "zluda"):
        _refuse(f"to the {backend} backend", zluda=zluda)
    machine = Machine.detect(host)
    proposals = propose(machine, "zluda" if zluda else backend, gpu, wheels)
    if repair:
        proposals = [replace(proposal, installed=False) for proposal in proposals]
    obstacle = None if backend or zluda or gpu is not None else machine.obstacle()
    if dry_run:
        return _show_dry_run(machine, proposals, obstacle, as_json)
    guide = _Guide(machine, asks=can_prompt() and not yes, yes=yes, repair=repair, zluda=zluda)
    if obstacle:
        guide.settle_for(proposals[0], obstacle)
    proposal, engine = guide.follow(proposals)
    machine.make_default(engine.backend)
    _show_result(machine, proposal, engine, as_json)
    if guide.asks:
        setup_extras.offer_desktop_entry()
    return None


def _refuse(when: str, **options: object) -> None:
    for name in (name for name, given in options.items() if given):
        raise Refused(f"--{name} is of no use {when}.", "Leave it out.")


def _show_dry_run(
    machine: Machine, proposals: list[Proposal], obstacle: ImpastoError | None, as_json: bool
) -> None:
    from impasto_backends.prerequisites import app_control_warnings

    if as_json:
        result: dict[str, Any] = _as_json(proposals[0])
        result |= {"next": list(map(_as_json, proposals[1:]))}
        result["notes"].extend(map(str, app_control_warnings(machine.host)))
        if obstacle:
            result["problems"].insert(0, {"cause": obstacle.cause, "remedy": obstacle.remedy})
        print_json(result)
    else:
        _describe_machine(out, machine)
        _describe(out, proposals[0])


def _show_result(machine: Machine, proposal: Proposal, engine: Engine, as_json: bool) -> None:
    if as_json:
        print_json(_as_json(proposal) | {"installed": True, "python": str(engine.python)})
    elif engine.gpu != machine.choices(None, None)[0].gpu:
        choose = f"`--set device.gpu={engine.gpu}`"
        out.print(f"The test passed. To train on the {engine.device_name}, add {choose}.")
    else:
        out.print(f"The test passed. Impasto now trains on the {engine.device_name}.")


def ensure_engine(backend: str | None, gpu: int | None, cpu_will_do: bool = False) -> Engine:
    """`choose_engine`, after the guided set-up if that is needed."""
    from impasto_installers.choices import Machine
    from impasto_installers.engines import CardUnusable, NotSetUp, OutOfDate, choose_engine
    from impasto_installers.proposals import propose

    machine = Machine.detect()
    guide = _Guide(machine, asks=can_prompt(), cpu_will_do=cpu_will_do)
    try:
        return choose_engine(backend, gpu, machine)
    except CardUnusable:
        raise
    except OutOfDate as outdated:
        err.print(outdated.cause)
        update = propose(machine, outdated.engine.backend, outdated.engine.gpu)[:1]
        try:
            return guide.follow(update)[1]
        except ImpastoError as error:
            err.print(f"{error}\nGoing on with the packages from before the update.")
            return outdated.engine
    except NotSetUp as missing:
        err.print(missing.cause)
    on_cpu = machine.choices(backend, gpu)[0].backend == "cpu"
    proposals = propose(machine, "cpu" if on_cpu else backend, gpu)
    proposal, engine = guide.follow(proposals)
    if backend is None and proposal is not proposals[0] and (guide.asks or proposal.choice.card):
        # Or the next run would go through the same failures again.
        machine.make_default(engine.backend)
    return engine


@dataclass(frozen=True)
class _Guide:
    machine: Machine
    asks: bool
    yes: bool = False
    repair: bool = False
    zluda: Path | None = None
    cpu_will_do: bool = False

    def settle_for(self, proposal: Proposal, obstacle: ImpastoError) -> None:
        """Returns only if the user agrees to leave their card idle."""
        from impasto_installers.engines import setup_command

        choice = proposal.choice
        device = choice.card.label if choice.card else "CPU"
        question = f"{obstacle}\nSet up the {device} instead, which is far slower?"
        if not (self.asks and typer.confirm(as_typed(question), default=False, err=True)):
            instead = f"To use the {device} instead, run `{setup_command(choice.backend)}`."
            raise Refused(obstacle.cause, f"{obstacle.remedy} {instead}")

    def follow(self, proposals: list[Proposal]) -> tuple[Proposal, Engine]:
        """Try each in turn until one works."""
        from impasto_backends.prerequisites import WindowsProblem
        from impasto_installers.engines import setup_command

        _describe_machine(err, self.machine)
        for problem in proposals[0].problems:
            if isinstance(problem, WindowsProblem):
                raise Refused(problem.cause, problem.remedy)
        # A run on the CPU is no stand-in for one on a card, unless someone says so.
        anything = self.asks or self.cpu_will_do
        offered = [p for p in proposals if anything or p is proposals[0] or p.choice.card]
        for proposal in offered[:-1]:
            try:
                return proposal, self._install(proposal)
            except WindowsProblem:
                raise
            except ImpastoError as error:
                err.print(
                    f"{error.cause}\n{error.remedy}\nThere is another choice.", style="yellow"
                )
        try:
            return offered[-1], self._install(offered[-1])
        except ImpastoError as error:
            if len(offered) < len(proposals) and not isinstance(error, WindowsProblem):
                err.print(f"To train on the CPU instead, run `{setup_command('cpu')}`.")
            raise

    def _install(self, proposal: Proposal) -> Engine:
        from impasto.machine.guided_setup import self_test
        from impasto_installers.installation import Installer, log_file

        for problem in proposal.problems:
            raise Refused(problem.cause, problem.remedy)
        _describe(err, proposal)
        if self.asks and proposal.disk_mib:
            _confirm(f"Set up {proposal.title}?", default=not self.machine.system_advice())
        if self.asks and self.zluda is None:
            for download in proposal.needs_consent:
                _confirm(f"Download {download.name} from {download.source}?", default=False)
        err.print(f"Log: {log_file()}")
        with reporting() as reporter:
            return Installer(self.machine, self_test, reporter).install(
                proposal, consent=self.yes or self.asks, own_copy=self.zluda, afresh=self.repair
            )


def _confirm(question: str, default: bool) -> None:
    from impasto_installers.engines import setup_command

    if not typer.confirm(question, default=default, err=True):
        raise Refused("That was not set up.", f"Run `{setup_command()}` when you want it.")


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
        "hip_sdk": sdk
        and {
            "version": sdk.version,
            "folder": str(sdk.folder),
            "hiprtc": sdk.hiprtc and str(sdk.hiprtc),
        },
        "notes": list(plan.notes),
        "problems": [{"cause": each.cause, "remedy": each.remedy} for each in proposal.problems],
    }
