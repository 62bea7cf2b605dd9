"""`impasto setup`: install an engine, download one for an offline machine, or add a menu entry."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from impasto.cli.options import JsonFlag
from impasto.cli.terminal import can_prompt, out, print_json, reporting
from impasto_backends.host import Host, System
from impasto_system.errors import Refused

if TYPE_CHECKING:
    from impasto_installers.engines import Engine

_folder = partial(Option, metavar="FOLDER")


def command(
    backend: Annotated[
        str | None,
        Option(
            metavar="NAME", help="cuda, rocm, zluda, mps, xpu or cpu. The best one, unless given."
        ),
    ] = None,
    gpu: Annotated[
        int | None, Option(metavar="N", help="The GPU's number in `impasto doctor`.")
    ] = None,
    yes: Annotated[
        bool, Option("--yes", "-y", help="Ask nothing, and agree to download ZLUDA.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would be done.")] = False,
    repair: Annotated[
        bool, Option("--repair", help="Download and install the packages again.")
    ] = False,
    arch: Annotated[
        str | None,
        Option("--arch", metavar="ARCH", help="The AMD card's architecture, such as gfx1100."),
    ] = None,
    hip_sdk: Annotated[Path | None, _folder(help="The HIP SDK for ZLUDA to use.")] = None,
    zluda: Annotated[
        Path | None, _folder(help="Take ZLUDA from here instead of downloading it.")
    ] = None,
    wheels: Annotated[
        Path | None, _folder(help="Install from this folder alone, with no network.")
    ] = None,
    download: Annotated[
        Path | None, _folder(help="Only fill this folder, for --wheels elsewhere.")
    ] = None,
    system: Annotated[
        System | None,
        Option(help="With --download: the other machine's system. This one's, unless given."),
    ] = None,
    torch: Annotated[
        str | None,
        Option(metavar="VERSION", help="With --download: another of the backend's builds."),
    ] = None,
    desktop_entry: Annotated[
        bool | None,
        Option(
            "--desktop-entry/--remove-desktop-entry",
            help="Only put Impasto in Linux's applications menu, or take it out.",
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Install, check or repair what this machine needs to train."""
    from impasto.cli.guided_setup import Terminal, show_dry_run
    from impasto.machine.guided_setup import GuidedSetup
    from impasto_installers.installation import propose
    from impasto_installers.machine import Machine

    preferences = {"arch": arch, "hip_sdk": hip_sdk and str(hip_sdk.absolute())}
    host = Host({key: value for key, value in preferences.items() if value})
    installing: dict[str, object] = {"gpu": gpu is not None, "dry-run": dry_run, "repair": repair}
    installing |= {"hip-sdk": hip_sdk, "zluda": zluda, "wheels": wheels}
    if download is None:
        _refuse("without --download", system=system, torch=torch)
    if desktop_entry is not None:
        others = {"backend": backend, "arch": arch, "download": download}
        _refuse("with the desktop entry's options", **installing, **others)
        return _set_desktop_entry(desktop_entry, as_json)
    if download is not None:
        _refuse("with --download", **installing)
        return _fill_folder(download, host, system or host.system, backend, torch, yes, as_json)
    if backend not in (None, "zluda"):
        _refuse(f"to the {backend} backend", zluda=zluda)
    machine, backend = Machine.detect(host), "zluda" if zluda else backend
    proposals = propose(machine, backend, gpu, wheels)
    if repair:
        proposals = [replace(proposal, installed=False) for proposal in proposals]
    setup = GuidedSetup(machine, proposals, own_copy=zluda)
    obstacle = machine.obstacle() if backend is None and gpu is None else None
    if dry_run:
        return show_dry_run(setup, obstacle, as_json)
    return Terminal(yes=yes, repair=repair).set_up(setup, obstacle, as_json)


def ensure_engine(backend: str | None, gpu: int | None, cpu_will_do: bool = False) -> "Engine":
    """Choose the engine, after the guided set-up if that is needed."""
    from impasto.cli.guided_setup import Terminal
    from impasto.machine import guided_setup

    return guided_setup.ensure_engine(backend, gpu, Terminal(), cpu_will_do)


def _refuse(when: str, **options: object) -> None:
    if given := [name for name, value in options.items() if value]:
        raise Refused(f"--{given[0]} is of no use {when}.", "Leave it out.")


def _set_desktop_entry(wanted: bool, as_json: bool) -> None:
    from impasto_installers import desktop_entry

    (desktop_entry.add if wanted else desktop_entry.remove)()
    file = desktop_entry.entry_file()
    if as_json:
        print_json({"desktop_entry": str(file) if wanted else None})
    elif wanted:
        out.print(f"Impasto is in the applications menu, as {file}.")
    else:
        out.print("Impasto is not in the applications menu any more.")


def _fill_folder(
    folder: Path,
    host: Host,
    system: System,
    backend: str | None,
    torch: str | None,
    yes: bool,
    as_json: bool,
) -> None:
    from impasto_installers import wheelhouse
    from impasto_installers.installation import engine_uv
    from impasto_installers.mirrors import read_mirrors
    from impasto_installers.uv import discard

    if backend is None:
        remedy = "Add `--backend B`. `impasto setup --dry-run` on that machine recommends one."
        raise Refused("--download needs to know the other machine's backend.", remedy)
    spec = wheelhouse.WheelhouseSpec.of(host, system, backend, torch)
    if spec.zluda and not yes:
        terms = f"ZLUDA is made by others ({spec.zluda.source}, licence: {spec.zluda.licence})."
        if not (can_prompt() and typer.confirm(f"{terms} Download it?", default=False, err=True)):
            raise Refused(f"{terms} It is downloaded only if you agree.", "To agree, add `--yes`.")
    folder = folder.expanduser().absolute()
    with reporting() as reporter:
        wheelhouse.fill(folder, spec, engine_uv(discard, reporter, read_mirrors()))
    if as_json:
        what = {"system": spec.system, "backend": backend, "requirement": spec.plan.requirement}
        print_json({"folder": str(folder), **what})
    else:
        then = f"`impasto setup --backend {backend} --wheels FOLDER`"
        out.print(f"{folder} is ready. Take it to the other machine, and there run {then}.")
