"""`impasto sample`"""

import os
from typing import Annotated

import typer

from impasto.cli.options import CheckpointOption, RunArgument
from impasto.cli.terminal import JsonFlag, out, print_json, reporting
from impasto_system.errors import ImpastoError, Refused


def command(
    folder: RunArgument,
    prompt: Annotated[
        list[str] | None,
        typer.Option(metavar="TEXT", help="What to draw; the run's prompts unless given."),
    ] = None,
    step: CheckpointOption = "last",
    as_json: JsonFlag = False,
) -> None:
    """Draw samples from a run. One that is training draws them after its next step."""
    from impasto.cli.follow import follow
    from impasto.runs.history import find_run
    from impasto.runs.processes import commands
    from impasto.runs.starting.start import start_sampling

    run = find_run(folder)
    if run.is_alive():
        if prompt or step != "last":
            raise Refused(
                "A running run can only draw its own prompts, at its present step.",
                f"Leave out --prompt and --step, or first use `{run.command_line('pause')}`.",
            )
        commands.send(run, "sample")
        if as_json:
            print_json({"requested": True, "samples": []})
        else:
            out.print(f"The samples will appear in {run.samples}")
        return
    with reporting() as reporter:
        watcher = start_sampling(run, step, tuple(prompt or ()), owner=os.getpid())
        before = dict(watcher.state.samples)
        state = follow(watcher, reporter)
    drawn = [sample for key, sample in state.samples.items() if before.get(key) != sample]
    files = [str(run.samples / (sample.video or sample.file)) for sample in drawn]
    if not files:
        raise ImpastoError("No sample was drawn.", " ".join(state.notices[-1:]) or "Try again.")
    if as_json:
        print_json({"requested": False, "samples": files})
    else:
        out.print("\n".join(files))
