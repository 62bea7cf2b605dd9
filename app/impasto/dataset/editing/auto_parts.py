"""Crops or cuts many files at once: to their masks, to what a model finds, or by scene."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Literal

from impasto.dataset.editing.locks import bulk_lock
from impasto.dataset.editing.part_lists import read_part_list
from impasto.dataset.editing.save_parts import Draft, save_parts
from impasto.dataset.examples.buckets import SHAPES
from impasto.dataset.folders.fitting import MIN_SIDE
from impasto.dataset.folders.masks import Mask
from impasto.dataset.folders.scan import MediaFile
from impasto.dataset.media.clips import find_scenes
from impasto.dataset.media.headers import Box
from impasto.dataset.media.parts import Crop, Cut, Part, only_turn, turn_of
from impasto.dataset.media.pictures import Size, UnusablePicture, reading_clip
from impasto_system.errors import Refused
from impasto_system.progress import SILENT, Reporter
from impasto_system.text import nfc

# What happens to a file that has parts already. "missing" leaves it alone.
Mode = Literal["missing", "replace", "add"]
# Returns all of a file's new parts.
Finder = Callable[[MediaFile], Sequence[Part]]

_MASK_MARGIN = 0.08  # On each side, as a share of the subject's longer side.
_HALF = 128


class NothingToTake(Refused):
    """A file in which a finder sees nothing to crop or cut to. It is skipped."""


@dataclass
class Outcome:
    saved: dict[Path, tuple[Part, ...]] = field(default_factory=dict)  # All that each now has.
    skipped: dict[Path, str] = field(default_factory=dict)  # Why, and what to do about it.
    kept: int = 0  # Files that were left alone, since they have parts.
    made: int = 0  # Parts that were found.
    dropped: int = 0  # Earlier parts that are gone.


def set_parts(
    sources: Sequence[MediaFile],
    find: Finder,
    label: str,
    mode: Mode,
    reporter: Reporter = SILENT,
    *,
    follows_turn: bool = False,
) -> Outcome:
    """Give each file the parts that `find` returns for it. One undo takes all of it back.

    With `follows_turn`, a picture that was only rotated counts as having no crops, and `find` gets
    each file with its first part, whose rotation it is to keep.
    """
    outcome, files = Outcome(), {source.file: source for source in sources}
    earlier = _parts_by_file(files)
    planned: dict[Path, list[Part]] = {}
    for done, (file, source) in enumerate(files.items()):
        reporter.progress(label, done, len(files))
        if earlier[file] and mode == "missing" and not (follows_turn and only_turn(earlier[file])):
            outcome.kept += 1
            continue
        kept = earlier[file] if mode == "add" else ()
        try:
            if unfit := next(filter(None, map(source.misfit, kept)), None):
                raise NothingToTake(unfit.cause, unfit.advice)
            seen = replace(source, part=next(iter(earlier[file]), None)) if follows_turn else source
            found = {part.geometry: part for part in find(seen)}
        except (NothingToTake, UnusablePicture) as error:
            outcome.skipped[file] = f"{error.cause} {error.advice}".strip()
            continue
        had = {part.geometry for part in kept}
        planned[file] = [*kept, *(part for key, part in found.items() if key not in had)]
    with bulk_lock(reporter):
        # Finding the parts may have taken an hour.
        for file, parts in _parts_by_file(planned).items():
            if parts != earlier[file]:
                outcome.skipped[file] = "It was cropped or cut meanwhile, and stays as it is."
                del planned[file]
        wanted = [(files[file], [*map(Draft, parts)]) for file, parts in planned.items()]
        outcome.saved = save_parts(wanted, label, reporter)
    for file, parts in outcome.saved.items():
        outcome.made += len(parts) - (len(earlier[file]) if mode == "add" else 0)
        outcome.dropped += len({p.number for p in earlier[file]} - {p.number for p in parts})
    return outcome


def _parts_by_file(files: Iterable[Path]) -> dict[Path, tuple[Part, ...]]:
    lists = cache(read_part_list)
    return {file: lists(file.parent).get(nfc(file.name), ()) for file in files}


def crop_to_masks(
    sources: Sequence[MediaFile], masks: Mapping[Path, Mask], mode: Mode, reporter: Reporter
) -> Outcome:
    """Crop each picture to what its mask covers. `masks` is by the picture's file."""

    def find(source: MediaFile) -> list[Part]:
        if (mask := masks.get(source.file)) is None:
            raise NothingToTake("It has no mask.", "Make one, or paint it.")
        assert source.source_size
        whole = mask.upright(source.file, source.source_size)
        if (box := whole.point(lambda level: 255 * (level >= _HALF)).getbbox()) is None:
            raise NothingToTake("Its mask is black all over.", "Paint what is to be learned.")
        left, top, right, bottom = Crop(box, whole.size).box_at(source.source_size)
        margin = round(_MASK_MARGIN * max(right - left, bottom - top))
        subject = left - margin, top - margin, right + margin, bottom + margin
        return [replace(crop_around(subject, source.source_size), rotate=turn_of(source.part))]

    return set_parts(sources, find, "Crop to masks", mode, reporter, follows_turn=True)


def split_by_scene(sources: Sequence[MediaFile], mode: Mode, reporter: Reporter) -> Outcome:
    return set_parts(
        sources, lambda source: scenes_of(source, reporter), "Split by scene", mode, reporter
    )


def scenes_of(source: MediaFile, reporter: Reporter) -> list[Cut]:
    """Return a cut for each scene that is long enough, or none if all the clip is one scene."""
    timing = source.source_timing
    assert timing, f"{source.file} is not a clip."
    with reading_clip(source.file):
        spans = find_scenes(source.file, timing, reporter)
    found = (Cut(round(a, 4), round(min(b, timing.seconds), 4), timing.seconds) for a, b in spans)
    cuts = [cut for cut in found if not source.misfit(cut)]
    if not cuts:
        raise NothingToTake("It has no scene that is long enough to train on.", "Cut it by hand.")
    return [] if cuts[0].timing_in(timing).frames >= timing.frames else cuts


def crop_around(subject: Box, size: Size) -> Crop:
    """Crop to the smallest box of a bucket's shape that holds `subject`, so none of it is lost."""
    left, top = max(0, subject[0]), max(0, subject[1])
    right, bottom = min(size[0], subject[2]), min(size[1], subject[3])
    width, height = max(MIN_SIDE, right - left), max(MIN_SIDE, bottom - top)
    grown = [
        (round(max(width, height * ratio)), round(max(height, width / ratio)))
        for shape in SHAPES
        for ratio in (shape, 1 / shape)
    ]
    fitting = [each for each in grown if each[0] <= size[0] and each[1] <= size[1]]
    width, height = min(fitting, key=lambda each: each[0] * each[1], default=(width, height))
    left = max(0, min((left + right - width) // 2, size[0] - width))
    top = max(0, min((top + bottom - height) // 2, size[1] - height))
    return Crop((left, top, left + width, top + height), size)
