"""`impasto resume`"""

from impasto.cli.options import (
    AllowMissingFlag,
    DetachFlag,
    GpusOption,
    RunArgument,
    SetOption,
    gpu_settings,
)
from impasto.cli.terminal import JsonFlag


def command(
    folder: RunArgument,
    assignments: SetOption = None,
    gpus: GpusOption = None,
    allow_missing: AllowMissingFlag = False,
    detach: DetachFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Continue a run. Raise train.steps to train it longer."""
    from impasto.cli.training import report, run_training
    from impasto.runs.history import find_run
    from impasto.settings.overrides import merge, parse_assignments

    run = find_run(folder)
    changes = merge(gpu_settings(gpus), parse_assignments(assignments or []))
    report(
        run,
        run_training(run, changes, resume=True, detach=detach, allow_missing=allow_missing),
        as_json,
    )
