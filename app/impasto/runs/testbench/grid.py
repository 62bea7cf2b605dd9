"""Lays out a bench's grid: a row for each prompt and seed, a column for each variant."""

import dataclasses
import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel

from impasto.planning.judge_prompts import with_triggers
from impasto.planning.prompt_sizes import check_prompt_sizes
from impasto.planning.validate import possible_sizes
from impasto.runs.folder import RunFolder, file_name
from impasto.runs.testbench.form import BenchForm
from impasto.runs.testbench.variants import Variant, find_variants, model_stamps, stamp_of
from impasto.settings.overrides import BadSetting, changed
from impasto.settings.prompts import KEY, PromptLine, parse_prompt, run_prompts
from impasto_system.home import data_folder

_MOST_PICTURES = 2000


class Cell(BaseModel, frozen=True):
    """One picture or clip. Its file is named after all that decides it."""

    file: Path
    prompt: str
    negative: str | None
    seed: int
    steps: int
    size: tuple[int, int]
    frames: int
    guidance: float

    @property
    def result(self) -> Path:
        """The picture, or the clip whose first frame is `file`."""
        return self.file.with_suffix(".mp4") if self.frames > 1 else self.file


class Column(BaseModel, frozen=True):
    variant: Variant
    cells: tuple[Cell, ...]


def bench_folder() -> Path:
    return data_folder() / "test-bench"


def lay_out(form: BenchForm, folder: Path | None = None) -> list[Column]:
    """Return the columns that a form asks for. Raises BadSetting, with the name of a field.

    Without a `folder`, a run's pictures lie with its samples.
    """
    variants = find_variants(form)
    first = variants[0]
    variants = [first.base_model(), *variants] if form.shows_base else variants
    seeds = form.seed_values() or [first.settings.sample.seed]
    try:
        rows = _rows(form, first, seeds)
        if (count := len(rows) * len(variants)) > _MOST_PICTURES:
            advice = f"Ask for at most {_MOST_PICTURES:,}: fewer prompts, seeds or checkpoints."
            raise BadSetting(KEY, f"That makes {count:,} pictures.", advice)
        ready = [_ready_to_draw(each, variants, form) for each in variants]
        for each in ready:
            check_prompt_sizes(rows, each.settings, each.spec)
    except BadSetting as error:
        key = "prompts" if error.key == KEY else error.key
        raise BadSetting(key, error.cause, error.advice) from None
    columns = []
    for each in ready:
        home, weights = folder or _folder_of(each.run if each.file else first.run), _weights(each)
        columns.append(
            Column(variant=each, cells=tuple(_cell(each, weights, row, home) for row in rows))
        )
    return columns


def _folder_of(run: Path | None) -> Path:
    return RunFolder(run).bench if run else bench_folder() / "pictures"


def _rows(form: BenchForm, first: Variant, seeds: Sequence[int]) -> list[PromptLine]:
    typed, negative = [line.strip() for line in form.prompts if line.strip()], form.negative.strip()
    if not first.spec.components.text and (typed or negative):
        raise BadSetting(KEY, "This model reads no text.", "Draw without a prompt.")
    negative = negative or first.settings.sample.negative or ""
    own = run_prompts(first.settings.sample.prompts or [""], first.settings)
    rows = (
        dataclasses.replace(line, seed=seed, negative=line.negative or negative or None)
        for line in list(map(parse_prompt, typed)) or own
        for seed in (seeds if line.seed is None else [line.seed])
    )
    return list(dict.fromkeys(rows))


def _ready_to_draw(variant: Variant, variants: Sequence[Variant], form: BenchForm) -> Variant:
    """Give the variants of one model the same sample settings, so that they can be compared."""
    alike = [each for each in variants if each.settings.model == variant.settings.model]
    settings = variant.settings.model_copy(update={"sample": alike[0].settings.sample})
    changes, spec = form.sample_changes(), variant.spec
    for name in ("width", "height"):
        sizes = possible_sizes(spec)[f"sample.{name}"]
        if name in changes and (side := int(changes[name])) not in sizes:
            cause = f"The {name} must be {sizes} for {spec.title}."
            raise BadSetting(name, cause, f"Use {sizes.nearest(side)}.")
    update = {
        "settings": changed(settings, {"sample": changes}),
        # If one needs the text encoders in the pass, all have them, so that the model loads once.
        "adapts_text": any(each.adapts_text for each in alike),
    }
    return variant.model_copy(update=update)


def _cell(variant: Variant, weights: object, row: PromptLine, folder: Path) -> Cell:
    sample, triggers = variant.settings.sample, variant.triggers
    cell = Cell(
        file=Path(),
        prompt=with_triggers(row.text, triggers),
        negative=row.negative and with_triggers(row.negative, triggers),
        seed=row.seed or 0,
        steps=row.steps or sample.steps,
        size=(row.width or sample.width, row.height or sample.height),
        frames=sample.frames or 1,
        guidance=(sample.guidance or 0) if row.guidance is None else row.guidance,
    )
    return cell.model_copy(update={"file": folder / f"{_stem(variant, weights, cell)}.png"})


def _stem(variant: Variant, weights: object, cell: Cell) -> str:
    recipe = ascii((cell.model_dump(exclude={"file"}), weights, variant.strength))
    recipe += variant.blocks
    if variant.file is None:
        who = "base"
    else:
        name = f"step-{variant.step:06}" if variant.run else file_name(variant.title)[:40]
        who = f"{name}-x{variant.strength:g}"
    words = re.findall(r"[a-z0-9]+", cell.prompt.lower()[:32])
    digest = hashlib.sha256(recipe.encode()).hexdigest()[:10]
    return "-".join([who, *words, f"seed{cell.seed}", digest])


def _weights(variant: Variant) -> object:
    """Return something that changes with any file that the variant draws with."""
    # A run's pictures stay good when it is renamed, or its project is moved.
    own = [
        (file.name if variant.run else str(file), stamp_of(file)) for file in variant.weight_files
    ]
    settings = variant.settings
    model = settings.model.model_dump(), model_stamps(settings), settings.train.revision
    further = map(stamp_of, settings.sample.pictures[1:])
    return own, model, stamp_of(settings.sample.picture), *further
