from impasto.cli.options import MasksOption as MasksOption
