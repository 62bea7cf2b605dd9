"""Trains a slider for Toyland's sizes with the real command, and draws it with stock diffusers.

    python -m benchmarks.sliders [prompts] [pairs] [--strengths 1 2] [--sheet PNG] [--set KEY=VALUE]

Each of the 18 backgrounds and places is drawn in both directions, from a prompt that names no size
and from one that names the opposite size. "Changed" counts only the pictures that the base
model draws, from the same noise, in the size that the slider should lead away from.
"""

import itertools
import json
import subprocess
import sys
from pathlib import Path

import torch

from benchmarks.common import parser_for, print_header, print_row, scratch_folder
from benchmarks.toyland import world
from benchmarks.toyland.trial import MODEL, Scorer, as_image

_PAIRS = 12
_KEPT: dict[str, int | slice] = {
    "Background": world.BACKGROUND,
    "Place": world.PLACE,
    "Identity": world.IDENTITY,
}
# Samples and validation change no weight, and would take as long as the steps.
_SETTINGS = "train.method=slider", "data.resolution=64", "sample.every=0", "validation.every=0"
_PROMPTS = "slider.less=a small toy", "slider.more=a large toy"


def write_pairs(folder: Path) -> str:
    """Write pairs that differ in size alone, and return the setting that names them."""
    torch.manual_seed(0)
    facts = world.random_facts(_PAIRS)
    for size, name in enumerate(world.SIZES):
        (folder / name).mkdir(parents=True)
        facts[:, world.SIZE] = size
        # The same tilt and light in both.
        torch.manual_seed(1)
        for index, picture in enumerate(world.draw(facts)):
            as_image(picture).save(folder / name / f"{index:02}.png")
    for index, row in enumerate(facts):
        (folder / "large" / f"{index:02}.txt").write_text(world.caption(row, (False, True, True)))
    return f'data.folders=[{{path = {json.dumps(str(folder / "large"))}, before = "../small"}}]'


def train(run: Path, settings: list[str]) -> Path:
    options = [f"--set={each}" for each in (*_SETTINGS, *settings)]
    command = [sys.executable, "-m", "impasto", "train", f"--model={MODEL}", f"--out={run}"]
    subprocess.run([*command, *options], check=True, stdout=subprocess.DEVNULL)
    return run / f"{run.name}.safetensors"


def score(scorer: Scorer, source: str, adapter: Path, strengths: list[float]) -> torch.Tensor:
    """Print a row for each kind of prompt and strength. Return their pictures, below the base's."""
    scenes, strips = world.every_scene(torch.zeros(1, 6, dtype=torch.long)), []
    for names_size, wanted in itertools.product((False, True), range(2)):
        asked = scenes[scenes[:, world.SIZE] != wanted]
        prompts = [world.caption(row, (names_size, True, True)) for row in asked]
        strips.append(scorer.draw(prompts, adapter, 0))
        before = scorer.read(strips[-1])
        for strength in (each if wanted else -each for each in strengths):
            strips.append(scorer.draw(prompts, adapter, strength))
            after = scorer.read(strips[-1])
            changed = after[before[:, world.SIZE] != wanted, world.SIZE] == wanted
            kept = (after == before).float()
            print_row(
                source,
                "The opposite size" if names_size else "No size",
                f"{strength:+g}",
                f"{changed.sum()} of {len(changed)}",
                *(kept[:, fact].mean().item() for fact in _KEPT.values()),
            )
    return torch.cat([torch.cat(list(strip), 2) for strip in strips], 1)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("sources", nargs="*", default=["prompts", "pairs"])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--strengths", nargs="+", type=float, default=[1])
    parser.add_argument("--sheet", type=Path)
    given = parser.parse_args()
    if unknown := set(given.sources) - {"prompts", "pairs"}:
        parser.error(f"a slider learns from prompts or pairs, and not from {unknown.pop()}")
    scorer, sheets = Scorer(), []
    kept = (f"{fact} kept" for fact in _KEPT)
    print_header("From", "The prompt names", "Strength", "Size changed", *kept)
    with scratch_folder() as scratch:
        for source in given.sources:
            own = [write_pairs(scratch / "photos")] if source == "pairs" else _PROMPTS
            adapter = train(scratch / source, [*own, *given.set])
            sheets.append(score(scorer, source, adapter, given.strengths))
    if given.sheet:
        as_image(torch.cat(sheets, 1)).save(given.sheet)


if __name__ == "__main__":
    main()
