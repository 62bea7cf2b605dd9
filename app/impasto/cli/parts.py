"""`impasto crop` and `impasto cut`: choose the parts of pictures and clips to train on."""

import re
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

from impasto.cli.options import CaptionExtensionOption, JsonFlag, MasksOption, argument, option
from impasto.cli.terminal import err, out, print_json, reporting
from impasto_system.errors import Refused
from impasto_system.paths import quoted_if_need_be
from impasto_system.text import counted

if TYPE_CHECKING:
    from impasto.dataset.editing.auto_parts import Mode, Outcome
    from impasto.dataset.folders.scan import MediaFile
    from impasto.dataset.media.parts import Part, Rotation

AddFlag = Annotated[bool, option("--add", "Keep what a file has, and add to it.")]
OverwriteFlag = Annotated[
    bool, option("--overwrite", "In a folder, also redo files that have some.")
]

_BOX = re.compile(r"\s*,\s*".join([r"(-?\d{1,9})"] * 4))
_TIME = r"((?:\d{1,9}:){0,2}(?:\d{1,9}(?:\.\d*)?|\.\d+))\s*s?"
_RANGE = re.compile(rf"{_TIME}\s*[-\N{{EN DASH}}]\s*{_TIME}")


def crop(
    paths: Annotated[list[Path], argument("PICTURE", "Pictures, or folders of them.")],
    boxes: Annotated[
        list[str] | None,
        option("--box LEFT,TOP,RIGHT,BOTTOM", "In upright pixels. May be given several times."),
    ] = None,
    rotate: Annotated[
        int | None, option("--rotate DEGREES", "Then turn it clockwise: 90, 180 or 270.")
    ] = None,
    to_mask: Annotated[bool, option("--mask", "Crop to what the mask covers.")] = False,
    faces: Annotated[bool, option("--faces", "Make a crop of every face.")] = False,
    clear: Annotated[bool, option("--clear", "Train on the whole picture again.")] = False,
    add: AddFlag = False,
    overwrite: OverwriteFlag = False,
    masks: MasksOption = None,
    model: Annotated[str | None, option("--model MODEL", "Faces: a YuNet file or hub id.")] = None,
    extension: CaptionExtensionOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Train on parts of a picture, or turn it. The file stays as it is."""
    from impasto.dataset.editing import auto_parts
    from impasto.dataset.editing.save_parts import parts_of
    from impasto.dataset.folders.named_files import read_named
    from impasto.dataset.media.parts import Crop

    paths, boxes = _take_values(paths, boxes, _BOX)
    is_by_hand = bool(boxes) or rotate is not None
    _require_one({"--box or --rotate": is_by_hand, "--mask": to_mask, "--faces": faces}, clear)
    if (masks and not to_mask) or (model and not faces):
        raise Refused("--masks is for --mask, and --model is for --faces.", "Leave it out.")
    if (rotate or 0) % 90:
        raise Refused(f"A picture cannot be turned by {rotate} degrees.", "Give 90, 180 or 270.")
    turn, edges = cast("Rotation", (rotate or 0) % 360), list(map(parse_box, boxes))
    mode = _mode(paths, add, overwrite or clear)

    def by_hand(source: "MediaFile") -> "list[Part]":
        size = source.source_size
        assert size
        if edges:
            return [Crop(box, size, turn) for box in edges]
        earlier = [replace(p, rotate=turn) for p in parts_of(source.file) if isinstance(p, Crop)]
        crops = earlier or [Crop((0, 0, *size), size, turn)]
        return [] if [each.geometry for each in crops] == [((0, 0, *size), size, 0)] else [*crops]

    with reporting() as reporter:
        items = read_named(paths, "picture", extension, reporter, masks if to_mask else False)
        if faces:
            from impasto.captioning.faces import crop_to_faces

            outcome = crop_to_faces(items, model, mode, reporter)
        elif to_mask:
            found = {item.file: item.mask.mask for item in items if item.mask}
            outcome = auto_parts.crop_to_masks(items, found, mode, reporter)
        elif clear:
            outcome = auto_parts.set_parts(items, lambda _: (), "Remove crops", mode)
        else:
            # A turn alone applies to the crops that are there, so it adds none.
            mode = "replace" if mode == "add" and not edges else mode
            outcome = auto_parts.set_parts(items, by_hand, "Crop", mode)
    _report(outcome, paths, "crop", as_json)


def cut(
    paths: Annotated[list[Path], argument("CLIP", "Clips, or folders of them.")],
    ranges: Annotated[
        list[str] | None,
        option("--range START-END", "Like 2.0-4.5 or 1:02-1:05. May be given several times."),
    ] = None,
    scenes: Annotated[bool, option("--scenes", "Make a cut of every scene.")] = False,
    clear: Annotated[bool, option("--clear", "Train on the whole clip again.")] = False,
    add: AddFlag = False,
    overwrite: OverwriteFlag = False,
    extension: CaptionExtensionOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Train on parts of a clip. The file stays as it is."""
    from impasto.dataset.editing import auto_parts
    from impasto.dataset.folders.named_files import read_named
    from impasto.dataset.media.parts import Cut

    paths, ranges = _take_values(paths, ranges, _RANGE)
    _require_one({"--range": bool(ranges), "--scenes": scenes}, clear)
    spans, mode = list(map(_span, ranges)), _mode(paths, add, overwrite or clear)

    def by_hand(source: "MediaFile") -> "list[Part]":
        assert source.source_timing
        return [Cut(start, end, source.source_timing.seconds) for start, end in spans]

    with reporting() as reporter:
        items = read_named(paths, "clip", extension, reporter)
        if scenes:
            outcome = auto_parts.split_by_scene(items, mode, reporter)
        else:
            outcome = auto_parts.set_parts(items, by_hand, "Remove cuts" if clear else "Cut", mode)
    _report(outcome, paths, "cut", as_json)


def _take_values(
    paths: list[Path], values: list[str] | None, form: re.Pattern[str]
) -> tuple[list[Path], list[str]]:
    """Let an option take several values in a row, which the parser takes for more paths."""
    more = [path for path in paths[1:] if values and form.fullmatch(str(path))]
    return [path for path in paths if path not in more], [*(values or ()), *map(str, more)]


def _require_one(ways: dict[str, bool], clear: bool) -> None:
    if (given := sum(ways.values()) + clear) != 1:
        cause = (
            "These options exclude each other."
            if given
            else "An option must say which parts to take."
        )
        raise Refused(cause, f"Give one of {', '.join(ways)} and --clear.")


def _mode(paths: list[Path], add: bool, overwrite: bool) -> "Mode":
    if add and overwrite:
        raise Refused("--add does not go with --overwrite or --clear.", "Give one.")
    has_folder = any(path.expanduser().is_dir() for path in paths)
    return "add" if add else "missing" if has_folder and not overwrite else "replace"


def parse_box(text: str) -> tuple[int, int, int, int]:
    if not (match := _BOX.fullmatch(text.strip())):
        advice = "Give four whole numbers of pixels, like 100,50,900,850."
        raise Refused(f"--box {text} is not LEFT,TOP,RIGHT,BOTTOM.", advice)
    left, top, right, bottom = map(int, match.groups())
    return left, top, right, bottom


def _span(text: str) -> tuple[float, float]:
    if not (match := _RANGE.fullmatch(text.strip())):
        advice = "Give seconds with a decimal point, like 2.0-4.5, or minutes too, like 1:02-1:05."
        raise Refused(f"--range {text} is not START-END.", advice)
    start, end = (
        round(sum(float(each) * 60**at for at, each in enumerate(reversed(time.split(":")))), 6)
        for time in match.groups()
    )
    return start, end


def _report(outcome: "Outcome", paths: list[Path], noun: str, as_json: bool) -> None:
    from impasto.dataset.media.parts import part_name

    if len(outcome.skipped) == 1 and not (outcome.saved or outcome.kept):
        ((file, problem),) = outcome.skipped.items()
        raise Refused(f"{file.name}: {problem}", "")
    if as_json:
        files = [
            {
                "file": file,
                f"{noun}s": [{"name": part_name(file.name, p)} | asdict(p) for p in parts],
            }
            for file, parts in outcome.saved.items()
        ]
        skipped = [{"file": file, "problem": why} for file, why in outcome.skipped.items()]
        counts = {"kept": outcome.kept, "dropped": outcome.dropped}
        print_json({"files": files, "skipped": skipped} | counts)
        return
    for file, problem in outcome.skipped.items():
        err.print(f"Skipped {file}: {problem}")
    for file, parts in outcome.saved.items():
        lines = [f"{part_name(file.name, part)}: {part}" for part in parts]
        out.print("\n".join(lines) or f"{file.name} is trained on whole.")
    if outcome.kept:
        left = counted(outcome.kept, "file")
        out.print(f"Left {left} with {noun}s unchanged. Add --overwrite to redo those.")
    if outcome.dropped:
        folder = quoted_if_need_be(str(paths[0] if paths[0].is_dir() else paths[0].parent))
        out.print(
            f"Removed {counted(outcome.dropped, f'earlier {noun}')}, with any captions. "
            f"To take that back, run `impasto captions {folder} undo`."
        )
