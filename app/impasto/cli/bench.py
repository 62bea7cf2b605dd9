"""`impasto bench`"""

import tempfile
from pathlib import Path
from typing import Annotated, Literal

import typer

from impasto.cli.options import SetOption
from impasto.cli.terminal import JsonFlag, out, print_json


def command(
    family: Annotated[
        str, typer.Option(metavar="NAME", help="A family, like sdxl, or a catalog model.")
    ],
    size: Annotated[
        Literal["tiny", "full"], typer.Option(help="full is the published architecture.")
    ] = "full",
    assignments: SetOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Time the real training loop on random weights. Downloads nothing."""
    from impasto.cli.training import run_training
    from impasto.machine.bench import bench_settings, measure
    from impasto.runs import history
    from impasto.runs.folder import RunFolder
    from impasto.runs.phrases import describe_plan
    from impasto.settings.overrides import parse_assignments

    with tempfile.TemporaryDirectory(
        prefix="impasto-bench-", ignore_cleanup_errors=True
    ) as scratch:
        layer = bench_settings(family, size, parse_assignments(assignments or []), Path(scratch))
        run = RunFolder.at(Path(scratch) / "run")
        try:
            state = run_training(run, layer)
        finally:
            history.forget(run)
        result = measure(run, state) | {"family": family, "size": size}
    if as_json:
        print_json(result)
        return
    out.print(
        f"{result['ms_per_step']:.1f} ms a step in {result['peak_gib']:.1f} GiB on "
        f"{result['device']}: batch {result['batch_size']}, {result['resolution']} px, "
        f"rank {result['rank']}, {describe_plan(state.plan)}"
    )
