"""Starts either of the bundle's programs. One script for both halves the time of a build."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from impasto.cli import entry

program = Path(sys.executable)
twin = program.with_name("impasto-cli.exe")
# Messages name impasto-cli.exe, by its full path unless the user has put it on the PATH.
is_on_path = Path(shutil.which(twin.name) or "") == twin
os.environ["IMPASTO_COMMAND"] = twin.stem if is_on_path else subprocess.list2cmdline([twin])

if program == twin:
    entry.console()
else:
    # A double click starts it in its own folder. An engine would inherit that, and Windows would
    # not let the folder be replaced or deleted for as long as it trains.
    if not sys.argv[1:] and Path.cwd() == program.parent:
        os.chdir(Path.home())
    entry.window()
