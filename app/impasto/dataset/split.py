"""Chooses the validation pictures, so that no copy of one is trained on."""

from collections.abc import Mapping
from typing import NamedTuple

from impasto.dataset.duplicates import find_duplicates
from impasto.dataset.notices import counted
from impasto_common.errors import Refused

_USUAL_VALIDATION_PICTURES = 8
# A larger group is a burst or the frames of a clip, and holding it out would cost all of them.
_FEW_COPIES = 4


class Split(NamedTuple):
    validation: list[str]  # One digest for each different picture.
    held_out: set[str]  # Those and their copies; empty if validation is on training pictures.


def choose_split(likenesses: Mapping[str, bytes], asked: int | None) -> Split:
    """`likenesses` is by digest. The lowest digests win: names, order and seed have no say."""
    digests = sorted(likenesses)
    found = find_duplicates([likenesses[digest] for digest in digests])
    groups = [[digests[position] for position in group] for group in found]
    copies = {digest for group in groups for digest in group}
    groups += [[digest] for digest in digests if digest not in copies]
    groups.sort(key=lambda group: (max(_FEW_COPIES, len(group)), group[0]))

    count = min(_USUAL_VALIDATION_PICTURES, len(groups) // 10) if asked is None else asked
    if count >= len(groups):
        raise Refused(
            f"validation.pictures is {count}, which leaves nothing to train on: "
            f"there {'is' if len(groups) == 1 else 'are'} "
            f"{counted(len(groups), 'different picture')}.",
            "Lower it, or add pictures.",
        )
    validation = [group[0] for group in groups[: count or _USUAL_VALIDATION_PICTURES]]
    return Split(validation, {digest for group in groups[:count] for digest in group})
