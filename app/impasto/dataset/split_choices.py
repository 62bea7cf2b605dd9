"""Pictures that the user has chosen to hold out, or always to train on."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from impasto.dataset.picture_lists import PictureLists
from impasto.dataset.walk import SPLIT_FILE

SplitChoice = Literal["hold_out", "always_train"]

SPLIT_LISTS: PictureLists[SplitChoice] = PictureLists(
    SPLIT_FILE,
    ("hold_out", "always_train"),
    "the list of pictures to hold out or always train on",
    "Mend it, or delete it to have them chosen automatically.",
)
_LABELS: dict[SplitChoice | None, str] = {
    "hold_out": "Hold pictures out",
    "always_train": "Always train on pictures",
    None: "Choose held-out pictures automatically",
}


def set_split_choice(root: Path, paths: Iterable[str], choice: SplitChoice | None) -> None:
    """`paths` are those of items of `root`. None is automatic. `journal.undo` takes it back."""
    SPLIT_LISTS.move(root, paths, choice, _LABELS[choice])
