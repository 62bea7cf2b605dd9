"""Shrinks LoRAs of rank 16 on Toyland, and holds the warning against the true likeness.

    python -m benchmarks.shrinking SUITE... [--runs FOLDER]

The warning's threshold was chosen on the suite `calibrate`, so `check` has other subjects.
"""

import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import parser_for, print_header, print_row, scratch_folder, train_command
from benchmarks.toyland.trial import MODEL, Scorer, write_photos
from impasto.adapters.convert import Recipe, convert_adapter

_NEAR = 0.05
_SETTINGS = (
    *("data.resolution=64", "adapter.rank=16", "train.steps=300", "train.batch_size=4"),
    *("sample.every=0", "validation.every=0", "memory.compile=false"),
)


class Case(NamedTuple):
    subject: int
    learning_rate: float
    ranks: tuple[int, ...]


class Outcome(NamedTuple):
    subject: int
    rank: int
    kept: float
    likeness_before: float
    likeness_after: float
    is_warned: bool


SUITES = {
    "calibrate": [Case(1, 2e-3, (8, 4, 2)), Case(2, 4e-3, (8, 4, 2)), Case(3, 1e-3, (8, 4, 2))],
    "check": [Case(11, 2e-3, (12, 8)), Case(12, 4e-3, (8, 5)), Case(13, 3e-3, (10, 8))],
}


def trained(case: Case, runs: Path) -> Path:
    folder = runs / f"subject-{case.subject}"
    if not (lora := folder / "run" / "run.safetensors").exists():
        photos = write_photos(folder / "photos", case.subject, 20)
        settings = [*_SETTINGS, f"train.learning_rate={case.learning_rate}"]
        subprocess.run(train_command(MODEL, photos, lora.parent, settings), check=True)
    return lora


def measure(case: Case, lora: Path, scorer: Scorer, scratch: Path) -> Iterator[Outcome]:
    before = scorer.likeness(lora, case.subject)
    for rank in case.ranks:
        small = scratch / f"{case.subject}-{rank}.safetensors"
        loss = convert_adapter(lora, small, "chroma", False, Recipe(rank=rank)).loss
        assert loss
        after = scorer.likeness(small, case.subject)
        yield Outcome(case.subject, rank, loss.kept, before, after, loss.likeness_at_risk)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument("--runs", type=Path, help="Keep the runs here, and use any that are there.")
    given, scorer, outcomes = parser.parse_args(), Scorer(), []
    print_header("Subject", "Rank", "Change kept", "Likeness at 16", "Shrunk", "Warned")
    with scratch_folder() as scratch:
        for case in (case for suite in given.suites for case in SUITES[suite]):
            for outcome in measure(case, trained(case, given.runs or scratch), scorer, scratch):
                print_row(*outcome[:2], *(f"{each:.3f}" for each in outcome[2:5]), outcome[5])
                outcomes.append(outcome)
    for title, is_lost in (("Kept the likeness", False), (f"Lost more than {_NEAR}", True)):
        own = [o for o in outcomes if (o.likeness_before - o.likeness_after > _NEAR) == is_lost]
        print(f"{title}: {len(own)}, of which warned: {sum(each.is_warned for each in own)}")


if __name__ == "__main__":
    main()
