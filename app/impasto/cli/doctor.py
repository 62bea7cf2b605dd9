"""`impasto doctor`: print the GPUs, the recommended backend and any problems."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from impasto import __version__
from impasto.cli.options import JsonFlag
from impasto.cli.terminal import err, out, print_json, reporting

if TYPE_CHECKING:
    from impasto.machine.doctor import Findings
    from impasto_backends.gpu import Gpu, GpuReading
    from impasto_backends.registry import Choice


def command(
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a report for a bug tracker.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace that file.")] = False,
    full: Annotated[
        bool,
        typer.Option(
            "--full",
            help="Also test the card, time a short training of each kind, and write the report.",
        ),
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show the GPUs, which backend suits them, and what stands in the way."""
    from impasto.machine import doctor
    from impasto_backends.host import Host

    host, found = Host(), None
    if full:
        from impasto.machine.full_check import run_full_check

        report = report or Path(doctor.REPORT_NAME)
        doctor.require_room_for_report(report.expanduser(), overwrite)
        with reporting() as reporter:
            found = run_full_check(reporter)
    findings, checked = doctor.examine(host), found.as_json() if found else None
    if report is not None:
        doctor.write_report(host, findings, report.expanduser(), overwrite, checked)
    if as_json:
        print_json(findings.as_json() | ({"full_check": checked} if checked else {}))
    else:
        _describe_machine(findings)
        _describe_way_forward(findings)
        if found:
            out.print(f"\n{found.verdict}", style="yellow" if found.problems else "green")
            out.print("\n".join(found.lines(str)))
    if report is not None:
        err.print(f"Wrote {report}, without user names and tokens. Read it before you post it.")
    if found and found.problems:
        raise typer.Exit(1)


def _describe_machine(findings: Findings) -> None:
    live = findings.live
    out.print(f"Impasto {__version__} on {findings.system}")
    out.print(f"Memory (RAM): {_gib(live.ram_used_mib)} of {_gib(live.ram_total_mib)} in use\n")
    if not findings.gpus:
        out.print("No GPU was found.")
    for index, gpu in enumerate(findings.gpus):
        out.print(f"GPU {index}: {findings.labels[index]}", style="bold")
        out.print(f"  {_facts(gpu)}")
        out.print(f"  Now: {_readings(live.gpus[index])}")


def _describe_way_forward(findings: Findings) -> None:
    best, *others = findings.choices
    out.print(f"\nRecommended: {_choice(best)}", style="bold")
    out.print(f"  {best.reason}")
    if others:
        out.print(f"  Also possible: {', '.join(map(_choice, others))}.")
    out.print()
    for environment in findings.environments:
        torch = f"PyTorch {version}" if (version := environment.torch_version) else "no PyTorch"
        out.print(f"Installed: {environment.backend}, with {torch}, in {environment.folder}")
    if findings.engine is not None:
        out.print(f"Ready to train with the {findings.engine.backend} backend.", style="green")
    for note in findings.notes:
        out.print(note)
    for problem in findings.problems:
        out.print(problem.cause, style="yellow")
        out.print(f"  {problem.remedy}")


def _choice(choice: Choice) -> str:
    return choice.backend if choice.gpu is None else f"{choice.backend} on GPU {choice.gpu}"


def _facts(gpu: Gpu) -> str:
    facts = [
        f"Architecture {gpu.arch or 'unknown'}",
        f"memory {_gib(gpu.memory_mib)}",
        f"driver {gpu.driver or 'unknown'}",
    ]
    return ", ".join([*facts, "part of the processor"] if gpu.integrated else facts)


def _readings(reading: GpuReading) -> str:
    def shown(value: float | None, unit: str) -> str:
        return "unknown" if value is None else f"{value:.0f} {unit}"

    return (
        f"load {shown(reading.load_percent, '%')}, memory in use {_gib(reading.memory_used_mib)}, "
        f"temperature {shown(reading.temperature_c, 'C')}, power {shown(reading.power_w, 'W')}, "
        f"fan {shown(reading.fan_percent, '%')}, clock {shown(reading.clock_mhz, 'MHz')}"
    )


def _gib(mib: int | None) -> str:
    return "unknown" if mib is None else f"{mib / 1024:.1f} GiB"
