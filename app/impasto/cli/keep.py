"""`impasto keep`"""

from typing import Annotated

import typer

from impasto.cli.options import CheckpointOption, RunArgument
from impasto.cli.terminal import JsonFlag, out, print_json


def command(
    folder: RunArgument,
    step: CheckpointOption = "last",
    release: Annotated[
        bool, typer.Option("--release", help="Let save.keep delete it again.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Mark a checkpoint, so that it is never deleted to make way for newer ones."""
    from impasto.runs import checkpoints
    from impasto.runs.history import find_run
    from impasto.runs.outputs.choosing import find_checkpoint
    from impasto.runs.outputs.results import keep_earlier_results

    run = find_run(folder)
    saved = find_checkpoint(run, step)
    keep_earlier_results(run)
    (checkpoints.release if release else checkpoints.keep)(run, saved.step)
    kept = sorted(checkpoints.kept_steps(run))
    if as_json:
        print_json({"step": saved.step, "kept": kept})
    else:
        out.print(f"Kept for good: {', '.join(f'step {each}' for each in kept) or 'none'}.")
