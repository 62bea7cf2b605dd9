"""What `impasto setup` does besides installing: the desktop entry, and filling a folder."""

from pathlib import Path

import typer

from impasto.cli.terminal import can_prompt, err, out, print_json, reporting
from impasto_backends.host import Host, System
from impasto_installers import desktop_entry, wheelhouse
from impasto_installers.installation import engine_uv
from impasto_installers.mirrors import read_mirrors
from impasto_system.errors import ImpastoError, Refused


def set_desktop_entry(wanted: bool, as_json: bool) -> None:
    (desktop_entry.add if wanted else desktop_entry.remove)()
    file = desktop_entry.entry_file()
    if as_json:
        print_json({"desktop_entry": str(file) if wanted else None})
    elif wanted:
        out.print(f"Impasto is in the applications menu, as {file}.")
    else:
        out.print("Impasto is not in the applications menu any more.")


def offer_desktop_entry() -> None:
    if not desktop_entry.has_desktop() or desktop_entry.entry_file().exists():
        return
    if typer.confirm("Add Impasto to the applications menu?", default=False, err=True):
        try:
            desktop_entry.add()
        except ImpastoError as error:  # The set-up itself has succeeded.
            err.print(str(error), style="yellow")
        else:
            err.print("Added. `impasto setup --remove-desktop-entry` takes it out again.")


def fill_folder(
    folder: Path,
    host: Host,
    system: System | None,
    backend: str | None,
    torch: str | None,
    *,
    yes: bool,
    as_json: bool,
) -> None:
    if backend is None:
        remedy = "Add `--backend B`. `impasto setup --dry-run` on that machine recommends one."
        raise Refused("--download needs to know the other machine's backend.", remedy)
    spec = wheelhouse.WheelhouseSpec.of(host, system or host.system, backend, torch)
    if spec.zluda and not yes:
        terms = f"ZLUDA is made by others ({spec.zluda.source}, licence: {spec.zluda.licence})."
        if not (can_prompt() and typer.confirm(f"{terms} Download it?", default=False, err=True)):
            raise Refused(f"{terms} It is downloaded only if you agree.", "To agree, add `--yes`.")
    folder = folder.expanduser().absolute()
    with reporting() as reporter:
        wheelhouse.fill(folder, spec, engine_uv(lambda _: None, reporter, read_mirrors()))
    if as_json:
        what = {"system": spec.system, "backend": backend, "requirement": spec.plan.requirement}
        print_json({"folder": str(folder), **what})
    else:
        then = f"`impasto setup --backend {backend} --wheels FOLDER`"
        out.print(f"{folder} is ready. Take it to the other machine, and there run {then}.")
