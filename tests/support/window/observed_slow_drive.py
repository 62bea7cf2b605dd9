"""The observed window, whose scan stalls until it is told to go on. Thumbnails are counted."""

import functools
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[3]))

from impasto.dataset.folders import measuring
from impasto.gui.widgets import pictures
from impasto_system.home import data_folder
from tests.support.window import observed

examine, read_part = functools.cache(measuring.examine), pictures.read_part


def examine_when_told(file):
    (data_folder() / "stalled").touch()
    while not (data_folder() / "go-on").exists():
        time.sleep(0.05)
    # They are all one picture.
    return examine(file.with_stem("sunset-00000"))


def read_and_count(file, *arguments):
    (data_folder() / f"read-{file.name}").touch()
    return read_part(file, *arguments)


# The process that scans imports this file too.
measuring.examine, pictures.read_part = examine_when_told, read_and_count
if __name__ == "__main__":
    observed.main()
