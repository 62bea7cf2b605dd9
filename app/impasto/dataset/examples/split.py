"""Chooses the validation pictures, so that no copy of one is trained on."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from impasto.dataset.editing.picture_lists import SplitChoice
from impasto.dataset.examples.windows import clip_uses
from impasto.dataset.folders.duplicates import find_duplicates
from impasto.dataset.folders.framings import resolution_of
from impasto.dataset.folders.health import is_blurry, is_too_small
from impasto.dataset.folders.scan import Item, MediaFile
from impasto.dataset.media.parts import Crop
from impasto.settings.data import DataSettings
from impasto_system.errors import Refused
from impasto_system.text import counted, listed

_USUAL_VALIDATION_PICTURES = 8
_USUAL_VALIDATION_DRAWS = 32
# A group of more examples, such as a burst or a long video, is too costly to hold out.
_FEW_COPIES = 4

# For each different picture, the digests of its copies. These are of whole files, so all crops,
# cuts and windows of a file stay on one side.
Groups = list[list[str]]


class Split(NamedTuple):
    validation: list[str]  # One digest per group of duplicates.
    held_out: set[str]  # Those and their duplicates. Empty if validation uses training pictures.
    notice: str | None = None  # Says why the split differs from the user's choice.


class EarlierSplit(NamedTuple):
    """The held-out and the trained digests of a run that has already started."""

    held_out: frozenset[str]
    trained: frozenset[str]
    # validation.pictures changed. Only then does it cap `held_out`, which may have begun larger.
    is_recounted: bool = False


def ranked_groups(items: Sequence[Item], data: DataSettings, revision: int) -> Groups:
    """Group usable items with their copies, in the order in which they are held out.

    Groups are ranked by digest, so names, order and seed do not matter. Blurry or small go last.
    """
    flawed = {i.digest for i in items if _is_flawed(i, data, revision)}
    groups = [sorted(group, key=lambda d: (d in flawed, d)) for group in _alike_files(items)]
    examples = _examples_by_file(items, data, revision)

    def rank(group: list[str]) -> tuple[int, bool, str]:
        return max(_FEW_COPIES, sum(examples[each] for each in group)), group[0] in flawed, group[0]

    return sorted(groups, key=rank)


def choose_split(
    groups: Groups,
    pictures: Sequence[MediaFile],
    asked: int | None,
    earlier: EarlierSplit | None = None,
) -> Split:
    """Hold out those of `pictures` that the user chose, or else the first `asked` of `groups`.

    After an `earlier` split, only what was held out then can be held out, with its new copies.
    """
    to_hold, to_train = _chosen(pictures, "hold_out"), _chosen(pictures, "always_train")
    notice = None
    if earlier:
        held = _still_held_out(groups, earlier)
        # validation.pictures does not cap hand-picked pictures, just as at the start of the run.
        if asked == 0 or (earlier.is_recounted and not _with_any(held, to_hold)):
            held = held[:asked]
        notice = _departure(groups, held, to_hold, to_train)
    elif to_hold and asked == 0:
        held = []
        notice = (
            "validation.pictures is 0, so the pictures chosen to be held out are trained on: "
            f"{listed(list(to_hold.values()))}."
        )
    elif to_hold:
        held = _as_chosen(groups, to_hold, to_train)
    else:
        free = [group for group in groups if to_train.keys().isdisjoint(group)]
        held = free[: _count(asked, len(groups))]
    validation = [group[0] for group in held or groups[:_USUAL_VALIDATION_PICTURES]]
    return Split(validation, _digests(held), notice)


def validation_draws(pictures: int, revision: int) -> int:
    """Return the least number of noisy pictures on which the validation loss is measured."""
    return max(_USUAL_VALIDATION_DRAWS, pictures if revision > 2 else 0)


def _alike_files(items: Sequence[Item]) -> set[frozenset[str]]:
    """Group the digests of files that look the same, either whole or in one of their crops."""
    looks = [(item.digest, item.source_appearance) for item in items]
    looks += [(item.digest, item.appearance) for item in items if isinstance(item.part, Crop)]
    views = sorted({(file, look.thumbnail_signature) for file, look in looks if file and look})
    group_of = {file: frozenset([file]) for file, _ in views}
    for copies in find_duplicates([signature for _, signature in views]):
        merged = frozenset[str]().union(*{group_of[views[position][0]] for position in copies})
        group_of |= dict.fromkeys(merged, merged)
    return set(group_of.values())


def _examples_by_file(items: Sequence[Item], data: DataSettings, revision: int) -> Counter[str]:
    """Count the different crops, cuts and windows of each file, by its digest."""
    clips, counts = clip_uses(items, data, revision) if data.frames else {}, Counter[str]()
    for item in {item.content_digest: item for item in items}.values():
        use = clips.get(item.location) if item.timing else None
        counts[item.digest or ""] += len(use.windows) if use else 1
    return counts


def _is_flawed(item: Item, data: DataSettings, revision: int) -> bool:
    """Tell whether a picture is blurry or small, by the rule of the run's revision."""
    assert data.resolution
    resolution = resolution_of(item.folder, data) if revision > 2 else data.resolution
    return revision > 1 and (is_blurry(item) or is_too_small(item, resolution))


def _chosen(pictures: Iterable[MediaFile], choice: SplitChoice) -> dict[str, str]:
    """Return the paths of the pictures with this choice, by digest."""
    return {p.digest: p.path for p in pictures if p.digest and p.split_choice == choice}


def _with_any(groups: Groups, chosen: dict[str, str]) -> Groups:
    return [group for group in groups if not chosen.keys().isdisjoint(group)]


def _digests(groups: Groups) -> set[str]:
    return {digest for group in groups for digest in group}


def _as_chosen(groups: Groups, to_hold: dict[str, str], to_train: dict[str, str]) -> Groups:
    held = _with_any(groups, to_hold)
    if torn := _with_any(held, to_train):
        one, other = (next(by[d] for d in torn[0] if d in by) for by in (to_hold, to_train))
        raise Refused(
            f"{one} is chosen to be held out, but its copy {other} is always trained on.",
            "Copies stay on one side: choose the same for both, or leave one out.",
        )
    if len(held) == len(groups):
        raise Refused(
            "Holding out the chosen pictures and their copies leaves nothing to train on.",
            "Hold out fewer of them, or add pictures.",
        )
    return held


def _departure(
    groups: Groups, held: Groups, to_hold: dict[str, str], to_train: dict[str, str]
) -> str | None:
    """Describe how a resumed run's split differs from the user's choice, or return None."""
    kept, wanted = _digests(held), _digests(_with_any(groups, to_hold))
    parts = []
    if trained := [path for digest, path in to_hold.items() if digest not in kept]:
        parts.append(f"trains on {listed(trained)}")
    if withheld := [path for digest, path in to_train.items() if digest in kept]:
        parts.append(f"holds out {listed(withheld)}")
    elif wanted and kept - wanted:
        parts.append("holds out pictures that you did not choose")
    if not parts:
        return None
    return (
        f"This run keeps the split that it began with, so it {' and '.join(parts)}. "
        "Your choice of held-out pictures applies to new runs."
    )


def _count(asked: int | None, different: int) -> int:
    count = min(_USUAL_VALIDATION_PICTURES, different // 10) if asked is None else asked
    if count >= different:
        raise Refused(
            f"validation.pictures is {count}, which leaves nothing to train on: "
            f"the data set has {counted(different, 'different picture')}.",
            "Lower it, or add pictures.",
        )
    return count


def _still_held_out(groups: Groups, earlier: EarlierSplit) -> Groups:
    held = [
        sorted(group, key=lambda digest: digest not in earlier.held_out)
        for group in groups
        if earlier.held_out.intersection(group) and earlier.trained.isdisjoint(group)
    ]
    # If only held-out pictures remain, train on them, as there is nothing else.
    return held if len(held) < len(groups) else []
