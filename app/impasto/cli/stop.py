"""`impasto stop`"""

from impasto.cli.options import RunArgument
from impasto.cli.pause import end_run
from impasto.cli.terminal import JsonFlag


def command(folder: RunArgument, as_json: JsonFlag = False) -> None:
    """End a run early, and write what it has learned so far."""
    end_run(folder, "stop", as_json)
