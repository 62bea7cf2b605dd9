"""`impasto resume`"""

from impasto.cli.options import DetachFlag, RunArgument, SetOption
from impasto.cli.terminal import JsonFlag


def command(
    folder: RunArgument,
    assignments: SetOption = None,
    detach: DetachFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Continue a run. Raise train.steps to train it longer."""
    from impasto.cli.training import report, run_training
    from impasto.runs.history import find_run
    from impasto.settings.layers import parse_assignments

    run, changes = find_run(folder), parse_assignments(assignments or [])
    report(run, run_training(run, changes, resume=True, detach=detach), as_json)
