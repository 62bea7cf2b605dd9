"""`impasto demo`"""

from pathlib import Path
from typing import Annotated

import typer

from impasto.cli.options import SetOption
from impasto.cli.terminal import JsonFlag, out, print_json, reporting


def command(
    folder: Annotated[
        Path | None,
        typer.Option("--out", metavar="RUN", help="The run's folder; ./runs/demo unless given."),
    ] = None,
    assignments: SetOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Teach a small real model to paint sunsets. Takes a few minutes on any machine."""
    from impasto.cli.training import report, run_training, summarise
    from impasto.runs.demo import demo_settings, write_before_and_after
    from impasto.runs.folder import RunFolder, unused_folder
    from impasto.runs.starting.start import terminal_runs_folder
    from impasto.settings.overrides import merge, parse_assignments

    run = RunFolder.at(folder) if folder else unused_folder(terminal_runs_folder(), "demo")
    with reporting() as reporter:
        layer = merge(demo_settings(reporter), parse_assignments(assignments or []))
    state = run_training(run, layer, cpu_will_do=True)
    picture = write_before_and_after(run, state)
    if as_json:
        print_json(summarise(run, state) | {"before_after": picture and str(picture)})
        return
    losses = [loss for loss in state.validations.values() if loss is not None]
    if len(losses) > 1:
        out.print(f"The loss on held-out pictures went from {losses[0]:.4f} to {losses[-1]:.4f}.")
    report(run, state, as_json=False)
    if picture:
        out.print(f"Before and after: {picture}")
