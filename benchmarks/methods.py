"""Whether each way of training lowers the held-out loss of a real model, in a few dozen steps.

    python benchmarks/methods.py train.method=dora "train.method=lokr adapter.factor=4"

Each argument is one run of the demo, on `google/ddpm-cifar10-32`, with those settings changed.
`--set` changes them all, and `--set sample.every=N` adds likeness.
It runs on any machine, and takes a minute or two a run on a CPU.
"""

import shlex
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.common import parser_for, print_header, print_row
from impasto.cli.follow import run_training
from impasto.runs import history
from impasto.runs.demo import demo_settings
from impasto.runs.folder import RunFolder
from impasto.runs.outputs.choosing import find_checkpoint
from impasto.settings.overrides import merge, parse_assignments

SHORT = {"train": {"steps": 40}, "save": {"every": 0}, "sample": {"every": 0}}
METHODS = [f"train.method={method}" for method in ("lora", "dora", "loha", "lokr")]


def measure(assignments: list[str]) -> tuple[str, ...]:
    overrides = merge(demo_settings(), SHORT, parse_assignments(assignments))
    with tempfile.TemporaryDirectory(prefix="impasto-methods-") as scratch:
        run = RunFolder.at(Path(scratch) / "run")
        try:
            state = run_training(run, overrides, cpu_will_do=True)
        finally:
            history.forget(run)
        count = sum(weight.size for weight in find_checkpoint(run).weights().values())
    losses = list(state.validations.values())
    likeness = ", ".join(f"{each.likeness:.2f}" for each in state.judgements.values())
    before, after = ("not finite" if x is None else f"{x:.4f}" for x in (losses[0], losses[-1]))
    return f"{count:,}", before, after, likeness


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("variations", nargs="*", default=METHODS, metavar="'KEY=VALUE ...'")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    print_header("Settings", "Trained weights", "Loss before", "Loss after", "Likeness")
    for variation in options.variations:
        print_row(f"`{variation}`", *measure(options.set + shlex.split(variation)))


if __name__ == "__main__":
    main()
