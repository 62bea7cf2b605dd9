"""The observed window without a file manager, whose export waits to be told how it goes."""

import os
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[3]))

from impasto.gui import messages
from impasto.gui.pages.runs import export
from impasto_system.errors import ImpastoError
from impasto_system.home import data_folder
from tests.support.window import observed


def wait_to_be_told(*_, **__):
    while not (told := list(data_folder().glob("export-*"))):
        time.sleep(0.05)
    if told[0].name == "export-fails":
        raise ImpastoError("The drive is full.", "Free some space.")


if __name__ == "__main__":
    os.environ["PATH"] = str(data_folder() / "no-programs")
    export.export_checkpoint = wait_to_be_told
    messages.GOOD_NEWS_MS = 200
    observed.main()
