"""The window, with a reading of the runs that never ends and is mostly inside pydantic."""

import time
from typing import Annotated

from observed import main
from pydantic import AfterValidator, TypeAdapter

from impasto.gui import shell


def validate_for_ever():
    adapter = TypeAdapter(Annotated[float, AfterValidator(lambda seconds: time.sleep(seconds))])
    while True:
        adapter.validate_python(0.001)


if __name__ == "__main__":
    shell.summarise_runs = validate_for_ever
    main()
