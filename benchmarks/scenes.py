"""How well scenes are found: `python benchmarks/scenes.py`.

It edits shots of real photos together at random, with pans, shakes, flashes and noise. Seven joins
in ten are hard cuts, and the rest are dissolves or fades through black. The film is saved as H.264.
"""

import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.common import parser_for, scratch_folder
from impasto.dataset.media.clips import find_scenes, measure_clip
from impasto.dataset.media.scenes import Array
from impasto.dataset.media.video import encode_mp4
from impasto_system.progress import SILENT
from tests.support.footage import as_filmed, faded, shot

PHOTOS = (
    *("astronaut.png", "coffee.png", "chelsea.png", "rocket.jpg", "motorcycle_left.png"),
    *("camera.png", "ihc.png", "retina.jpg", "coins.png", "brick.png"),
)
FPS, TRANSITION = 24, 16
# By kind of join: its first frame, and the one after its last. A cut has no frames.
Joins = dict[str, list[tuple[int, int]]]


def random_shot(name: str, dice: np.random.Generator) -> Array:
    start, travel = dice.random(2), dice.choice([0, 0.05, 0.2, 0.5, 1]) * dice.choice([-1, 1], 2)
    count, end = int(dice.integers(50, 90)), (start + travel).clip(0, 1)
    zoom, shake = dice.uniform(0.4, 0.8), dice.choice([0, 0, 0.005, 0.02])
    frames: Array = shot(name, count, start, end, zoom, shake)
    if dice.random() < 0.25:
        frames[25 : 25 + dice.integers(1, 4)] += dice.uniform(50, 200)
    return frames


def edit(shots: int, dice: np.random.Generator) -> tuple[Array, Joins]:
    pieces: list[Array] = []
    joins: Joins = defaultdict(list)
    down = np.linspace(1, 0, TRANSITION + 1)[1:]
    share = np.linspace(0, 1, TRANSITION + 2)[1:-1]
    names = [PHOTOS[at % len(PHOTOS)] for at in dice.integers(1, len(PHOTOS), shots).cumsum()]
    rest = random_shot(names[0], dice)
    for name in names[1:]:
        new, kind = (
            random_shot(name, dice),
            dice.choice(["cut", "dissolve", "fade"], p=[0.7, 0.15, 0.15]),
        )
        tail, head, between = rest[-TRANSITION:], new[:TRANSITION], new[:0]
        if kind == "dissolve":
            between = faded(tail, 1 - share) + faded(head, share)
        elif kind == "fade":
            between = np.concatenate([faded(tail, down), faded(head, down[::-1])])
        pieces.append(as_filmed(rest if kind == "cut" else rest[:-TRANSITION]))
        first = sum(map(len, pieces))
        joins[kind].append((first, first + len(between)))
        pieces.append(as_filmed(between))
        rest = new if kind == "cut" else new[TRANSITION:]
    return np.concatenate([*pieces, as_filmed(rest)]), joins


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--shots", type=int, default=200)
    parser.add_argument("--seed", type=int, default=2)
    options = parser.parse_args()
    frames, joins = edit(options.shots, np.random.default_rng(options.seed))
    with scratch_folder() as scratch:
        (clip := scratch / "raw.mp4").write_bytes(encode_mp4(frames, FPS))
        scenes = np.round(np.array(find_scenes(clip, measure_clip(clip), SILENT)) * FPS)
    starts, ends = scenes.T
    for kind, spans in sorted(joins.items()):
        split = sum(not ((starts < first) & (ends > beyond)).any() for first, beyond in spans)
        near = sum(
            max(abs(ends - first).min(), abs(starts - beyond).min()) <= 1 for first, beyond in spans
        )
        print(f"Of {len(spans)} {kind}s: {split} split, {near} with both ends within a frame")
    # A transition that is split may take a few frames beside it along.
    real = [(a - 7 * (a < b), b + 7 * (a < b)) for spans in joins.values() for a, b in spans]
    false = [start for start in starts[1:] if not any(a - 1 <= start <= b + 1 for a, b in real)]
    print(f"{len(false)} scenes begin at no join, in {len(frames):,} frames")


if __name__ == "__main__":
    main()
