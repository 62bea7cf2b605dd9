"""Plants faults in data sets, and counts how many the losses and the likeness check find.

    python -m benchmarks.review losses outliers

The weights and thresholds were chosen on Toyland's subjects 1 to 6, and on other views of the
same photos, so these use subjects from 11 on.
"""

import itertools
import random
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import skimage.data
from PIL import Image, ImageEnhance, ImageOps

from benchmarks.common import parser_for, print_header, print_row, scratch_folder, train_command
from benchmarks.toyland import world
from benchmarks.toyland.trial import MODEL, as_image, subject_facts, write_photos
from impasto.dataset.folders.outliers import find_outliers
from impasto.engine.judging.measures import SIDE, Describer, pooled
from impasto.models.hub.pinned import fetch_judge_model
from impasto.runs.folder import RunFolder
from impasto.runs.picture_losses import picture_losses
from impasto.settings.schema import JudgeSettings
from impasto_system.progress import SILENT

_SUBJECTS, _PHOTOS = (11, 12, 13), 30
# What is wrong in the first captions. The wrong values occur in the subject's other photos.
_FAULTS = {
    "All three facts": [world.BACKGROUND, world.PLACE, world.SIZE],
    "Background and place": [world.BACKGROUND, world.PLACE],
    "Background": [world.BACKGROUND],
    "Place": [world.PLACE],
    "Size": [world.SIZE],
}
_SETTINGS = (
    *("data.resolution=64", "train.steps=400", "train.batch_size=4", "device.backend=cpu"),
    *("sample.every=0", "judge.rounds=0", "validation.pictures=0", "validation.every=0"),
)
_REAL = "astronaut.png", "coffee.png", "chelsea.png", "rocket.jpg", "motorcycle_left.png"
_OTHERS = "camera.png", "coins.png", "hubble_deep_field.jpg", "brick.png", "retina.jpg"
_VIEWS = 16


def losses(scratch: Path) -> None:
    print_header(f"Rank of {_PHOTOS} (loss), if this is wrong", *_FAULTS, "Worst right caption")
    for subject in _SUBJECTS:
        photos = write_photos(scratch / f"photos-{subject}", subject, _PHOTOS)
        for index, columns in enumerate(_FAULTS.values()):
            facts = subject_facts(subject, _PHOTOS)[index]
            for column in columns:
                facts[column] = (facts[column] + 1) % (3 if column == world.BACKGROUND else 2)
            (photos / f"{index:02}.txt").write_text(world.caption(facts))
        run = RunFolder(scratch / f"run-{subject}")
        command = train_command(MODEL, photos, run.path, _SETTINGS)
        subprocess.run(command, check=True, capture_output=True)
        ranks = {
            int(Path(each.picture.name).stem): f"{rank} ({each.loss:.2f})"
            for rank, each in enumerate(picture_losses(run), 1)
        }
        wrong = [ranks.pop(index) for index in range(len(_FAULTS))]
        print_row(f"Subject {subject}", *wrong, next(iter(ranks.values())))


def outliers(_: Path) -> None:
    describe = Describer(fetch_judge_model(JudgeSettings().model, SILENT))

    def vectors(pictures: Iterator[Image.Image]) -> np.ndarray:
        return np.stack([pooled(describe(each.resize((SIDE, SIDE)))).numpy() for each in pictures])

    print_header("Sets", "False alarms", "One stranger found", "Three alike strangers found")
    toys = {
        str(subject): vectors(map(as_image, world.draw(subject_facts(subject, _VIEWS))))
        for subject in range(11, 17)
    }
    _count("Toyland: one toy in many scenes", toys)
    views = {name: vectors(_views(_photo(name), random.Random(name))) for name in _REAL}
    _count("Views of one real photo", views)
    varied = vectors(map(_photo, (*_REAL, *_OTHERS)))
    print_row("Unrelated real photos", f"{len(find_outliers(varied))} of {len(varied)}", "", "")


def _count(title: str, sets: Mapping[str, np.ndarray]) -> None:
    def found(groups: Sequence[slice]) -> str:
        hits = [
            _VIEWS + row in find_outliers(np.concatenate([own, other[group]]))
            for own, other in itertools.permutations(sets.values(), 2)
            for group in groups
            for row in range(len(other[group]))
        ]
        return f"{sum(hits)} of {len(hits)}"

    alarms = f"{sum(len(find_outliers(own)) for own in sets.values())} of {_VIEWS * len(sets)}"
    print_row(title, alarms, found([slice(n, n + 1) for n in range(4)]), found([slice(3)]))


def _photo(name: str) -> Image.Image:
    with Image.open(Path(skimage.data.data_dir, name)) as photo:
        return photo.convert("RGB")


def _views(photo: Image.Image, rng: random.Random) -> Iterator[Image.Image]:
    """Yield crops of a photo, tilted, mirrored, and with other light and colour."""
    for _ in range(_VIEWS):
        share = rng.uniform(0.45, 0.95)
        x, y = (rng.uniform(0, side * (1 - share)) for side in photo.size)
        view = photo.rotate(rng.uniform(-10, 10), Image.Resampling.BILINEAR)
        view = view.crop((x, y, x + share * photo.width, y + share * photo.height))
        for enhancer in (ImageEnhance.Color, ImageEnhance.Brightness):
            view = enhancer(view).enhance(rng.uniform(0.6, 1.4))
        yield ImageOps.mirror(view) if rng.random() < 0.5 else view


def main() -> None:
    suites = {"losses": losses, "outliers": outliers}
    parser = parser_for(__doc__)
    parser.add_argument("suites", nargs="+", choices=suites)
    with scratch_folder() as scratch:
        for name in parser.parse_args().suites:
            suites[name](scratch)
            print()


if __name__ == "__main__":
    main()
