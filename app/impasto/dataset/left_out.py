"""Pictures that stay in their folder but out of training."""

from collections.abc import Iterable
from pathlib import Path

from impasto.dataset.picture_lists import PictureLists
from impasto.dataset.walk import LEFT_OUT_FILE

LEFT_OUT_LIST = PictureLists(
    LEFT_OUT_FILE,
    ("pictures",),
    "the list of pictures that are left out",
    "Mend it, or delete it to train on all of that folder again.",
)


def leave_out(root: Path, paths: Iterable[str]) -> None:
    """`paths` are those of items of `root`. `journal.undo` takes it back."""
    LEFT_OUT_LIST.move(root, paths, "pictures", "Leave pictures out")


def bring_back(root: Path, paths: Iterable[str]) -> None:
    LEFT_OUT_LIST.move(root, paths, None, "Bring pictures back")


def read_left_out(folder: Path) -> set[str]:
    """The names that this very folder lists, in the Unicode form NFC."""
    return set(LEFT_OUT_LIST.read(folder))
