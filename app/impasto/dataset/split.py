"""Chooses the validation pictures, so that no copy of one is trained on."""

from collections.abc import Collection, Mapping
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


class EarlierSplit(NamedTuple):
    """The digests on each side of a run that has begun."""

    held_out: frozenset[str]
    trained: frozenset[str]


def choose_split(
    likenesses: Mapping[str, bytes],
    asked: int | None,
    flawed: Collection[str] = (),
    earlier: EarlierSplit | None = None,
) -> Split:
    """Choose by digest, so that names, order and seed have no say. `flawed` ones come last.

    After an `earlier` split, only what was held out then can be held out, with its new copies.
    """
    digests = sorted(likenesses)
    found = find_duplicates([likenesses[digest] for digest in digests])
    groups = [[digests[position] for position in group] for group in found]
    copies = {digest for group in groups for digest in group}
    groups += [[digest] for digest in digests if digest not in copies]
    groups = [sorted(group, key=lambda digest: digest in flawed) for group in groups]
    groups.sort(key=lambda group: (max(_FEW_COPIES, len(group)), group[0] in flawed, group[0]))

    if earlier:
        held = _still_held_out(groups, earlier)[:asked]
    else:
        held = groups[: _count(asked, len(groups))]
    validation = [group[0] for group in held or groups[:_USUAL_VALIDATION_PICTURES]]
    return Split(validation, {digest for group in held for digest in group})


def _count(asked: int | None, different: int) -> int:
    count = min(_USUAL_VALIDATION_PICTURES, different // 10) if asked is None else asked
    if count >= different:
        raise Refused(
            f"validation.pictures is {count}, which leaves nothing to train on: "
            f"there {'is' if different == 1 else 'are'} "
            f"{counted(different, 'different picture')}.",
            "Lower it, or add pictures.",
        )
    return count


def _still_held_out(groups: list[list[str]], earlier: EarlierSplit) -> list[list[str]]:
    held = [
        sorted(group, key=lambda digest: digest not in earlier.held_out)
        for group in groups
        if earlier.held_out.intersection(group) and earlier.trained.isdisjoint(group)
    ]
    # If they are all that is left, there is nothing else to train on.
    return held if len(held) < len(groups) else []
