"""Finds what a bench's entries name: runs' checkpoints and adapter files, each on its model."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from impasto.adapters.block_strengths import Block, as_text, blocks_of, strengths_of
from impasto.adapters.convert import Recipe
from impasto.adapters.layer_names import is_text_layer, layer_names
from impasto.adapters.matching import require_fit
from impasto.adapters.metadata import triggers_in
from impasto.adapters.reading import read_adapter
from impasto.adapters.shapes import ADAPTER_METHODS
from impasto.adapters.slider_tag import is_slider
from impasto.models.folder import SMALL_FILES
from impasto.models.lookup import normalise_source
from impasto.models.specs import FamilySpec, family_spec
from impasto.planning.adapter_start import start_file
from impasto.planning.resolve import resolve_sketch
from impasto.runs.checkpoints import Checkpoint, list_checkpoints
from impasto.runs.folder import RunFolder
from impasto.runs.outputs.choosing import find_checkpoint
from impasto.runs.outputs.reworking import Order, Source
from impasto.runs.outputs.samples import shareable_name
from impasto.runs.starting.relinking import require_in_place
from impasto.runs.testbench.form import BenchForm, Entry
from impasto.settings.overrides import BadSetting, changed
from impasto.settings.resolved import ResolvedSettings
from impasto.settings.slider import USUAL_STRENGTHS
from impasto_system.actions import action
from impasto_system.errors import Refused

_MODEL_SUFFIXES = (".safetensors", ".bin", *SMALL_FILES)


class Variant(BaseModel, frozen=True):
    """What draws a column: a checkpoint or an adapter file at one strength, or the base model."""

    settings: ResolvedSettings
    family: str
    triggers: tuple[str, ...]
    # None for the base model.
    file: Path | None = None
    # Set if the file is a run's checkpoint.
    run: Path | None = None
    step: int | None = None
    strength: float = 1
    # The blocks that the adapter has, and rules for those whose strength is not 1.
    own_blocks: tuple[Block, ...] = ()
    blocks: str = ""
    # What a picture's parameters call the adapter.
    public_name: str = ""
    adapts_text: bool = False
    # Those that it is drawn at if none are asked for.
    usual_strengths: tuple[float, ...] = (1,)

    @property
    def spec(self) -> FamilySpec:
        return family_spec(self.family)

    @property
    def is_adapter(self) -> bool:
        """False for a fine-tune and an embedding, which have no strength."""
        return self.settings.train.kind in ADAPTER_METHODS

    @property
    def title(self) -> str:
        if self.file is None:
            return "Base model"
        return self.run.name if self.run else self.file.stem

    @property
    def weight_files(self) -> list[Path]:
        """The checkpoint, or each expert's adapter file."""
        if self.file is None:
            return []
        return [self.file] if self.run else _expert_files(self.file, self.spec)

    @property
    def source(self) -> Source:
        """The checkpoint or the file, for the adapter tools."""
        assert self.file
        return Source(self.run, str(self.step)) if self.run else Source(self.file)

    def order_to_save(self) -> Order:
        """Ask for a file that draws this column's pictures at strength 1."""
        name, recipe = f"{self.title}-scaled.safetensors", Recipe(self.strength, self.blocks)
        return Order([self.source], Path(name), recipe, self.family, pairs_files=True)

    def base_model(self) -> "Variant":
        settings = changed(self.settings, {"train": {"method": "lora", "text_learning_rate": 0}})
        return Variant(settings=settings, family=self.family, triggers=self.triggers, strength=0)


class _FileFacts(NamedTuple):
    triggers: tuple[str, ...]
    has_text_layers: bool
    blocks: tuple[Block, ...]
    # The name that the file gives itself. An export whose name is private has none.
    name: str | None
    is_slider: bool


def find_variants(form: BenchForm) -> list[Variant]:
    """List the variants in the order of the entries, then the steps, then the strengths."""
    if not form.entries:
        raise BadSetting("entries", "There is nothing to try.", "Add a run or a LoRA file.")
    with _about("entries"):
        of_runs = {e.path: list(_of_run(e)) for e in form.entries if not e.is_file}
    found: list[Variant] = []
    for entry in form.entries:
        if entry.is_file:
            with _about("model"):
                base = _base_for_files(form.model, [each[0] for each in of_runs.values()])
            with _about("entries"):
                own = [_of_file(entry.path.expanduser().absolute(), base)]
        else:
            own = of_runs[entry.path]
        with _about("entries"):
            found += [_with_blocks(each, entry.blocks) for each in own]
    strengths = form.strength_values()
    if strengths != [1] and (whole := next((v for v in found if not v.is_adapter), None)):
        cause = f"{whole.title} is not a LoRA, so it has no strength."
        raise BadSetting("strengths", cause, "Leave the strength at 1.")
    return [
        each.model_copy(update={"strength": value})
        for each in found
        for value in form.strength_values(each.usual_strengths)
    ]


def blocks_of_entry(form: BenchForm, entry: Entry) -> tuple[Block, ...]:
    """List the blocks that one of a form's entries adapts."""
    plain = [Entry(path=each.path) for each in form.entries]
    found = find_variants(BenchForm(entries=plain, model=form.model, strengths="1"))
    own = found[[each.path for each in plain].index(entry.path)]
    _require_adapter(own)
    return own.own_blocks


def _require_adapter(variant: Variant) -> None:
    if not variant.is_adapter:
        raise Refused(f"{variant.title} is not a LoRA, so it has no blocks.", "Choose a LoRA.")


def _with_blocks(variant: Variant, text: str) -> Variant:
    if not text.strip():
        return variant
    _require_adapter(variant)
    return variant.model_copy(update={"blocks": as_text(strengths_of(variant.own_blocks, text))})


@contextlib.contextmanager
def _about(field: str) -> Iterator[None]:
    try:
        yield
    except Refused as error:
        raise BadSetting(field, error.cause, error.advice, *error.actions) from error


def _of_run(entry: Entry) -> Iterator[Variant]:
    run = RunFolder.open(entry.path)
    settings = run.settings()
    require_in_place(run, {}, ("model", "sample"))
    for checkpoint in _checkpoints(run, entry.steps or ["last"]):
        layers = checkpoint.metadata.export_names
        yield Variant(
            own_blocks=tuple(blocks_of(layers, family_spec(checkpoint.metadata.family))),
            settings=settings,
            family=checkpoint.metadata.family,
            triggers=checkpoint.metadata.triggers,
            file=checkpoint.path,
            run=run.path,
            step=checkpoint.step,
            public_name=shareable_name(run, settings, checkpoint.step),
            adapts_text=settings.train.text_learning_rate > 0,
            usual_strengths=settings.sample_strengths,
        )


def _checkpoints(run: RunFolder, names: Sequence[str]) -> list[Checkpoint]:
    chosen = [find_checkpoint(run, "last" if name == "all" else name) for name in names]
    chosen += list_checkpoints(run) if "all" in names else []
    return [each for _, each in sorted({each.step: each for each in chosen}.items())]


def _base_for_files(model: str, of_runs: Sequence[Variant]) -> Variant:
    if of_runs:
        return of_runs[0].base_model()
    if not model.strip():
        name_one = action("name it", "option", "--model")
        raise Refused("A LoRA file needs the model that it was made for.", "", name_one)
    sketch, _ = resolve_sketch({"model": {"source": normalise_source(model.strip())}})
    spec = sketch.model.spec
    if sketch.settings.sample.picture:
        cause = f"{spec.title} starts from a picture, which the bench takes from a run."
        raise Refused(cause, "Add a run of this model too.")
    # The sketch's prompts are those of pictures that it made up.
    prompts = {"prompts": [""]} if spec.components.text else {}
    settings = changed(sketch.settings, {"sample": prompts})
    return Variant(settings=settings, family=spec.full_name, triggers=())


def _of_file(path: Path, base: Variant) -> Variant:
    spec = base.spec
    facts = [_read_facts(file, stamp_of(file), base.family) for file in _expert_files(path, spec)]
    own = {
        "file": path,
        "own_blocks": facts[0].blocks,
        "triggers": facts[0].triggers or base.triggers,
        "public_name": path.stem if facts[0].name == path.stem else "lora",
        "usual_strengths": USUAL_STRENGTHS if facts[0].is_slider else (1,),
        "adapts_text": facts[0].has_text_layers and bool(spec.components.trainable_text),
    }
    return base.model_copy(update=own)


def _expert_files(path: Path, spec: FamilySpec) -> list[Path]:
    return [start_file(path, spec, expert) for expert in spec.components.experts or [""]]


@functools.lru_cache(64)
def _read_facts(path: Path, _stamp: object, family: str) -> _FileFacts:
    file = read_adapter(path)
    require_fit(file, spec := family_spec(family))
    names = layer_names(spec.name)
    blocks = blocks_of((names.in_diffusers(layer)[0] for layer in file.layers), spec)
    has_text_layers, name = (
        any(map(is_text_layer, file.layers)),
        file.metadata.get("ss_output_name"),
    )
    triggers = tuple(triggers_in(file.metadata))
    return _FileFacts(triggers, has_text_layers, tuple(blocks), name, is_slider(file.metadata))


def model_stamps(settings: ResolvedSettings) -> list[tuple[int, int] | None]:
    """Return something that changes with any of the base model's files, also inside a folder."""
    model, files = settings.model, list[Path]()
    given = model.source, model.low_noise, model.vae, model.tokenizer, *model.text_encoders
    for path in map(Path, filter(None, (*given, *model.loras, settings.sample.speed_lora))):
        # A diffusers folder has a folder for each component.
        inside = (*path.glob("*"), *path.glob("*/*"))
        own = sorted(file for file in inside if file.suffix in _MODEL_SUFFIXES)
        files += own or [path]
    return list(map(stamp_of, files))


def stamp_of(file: Path | None) -> tuple[int, int] | None:
    """Return something that changes when the file does."""
    try:
        return (file.stat().st_size, file.stat().st_mtime_ns) if file else None
    except OSError:
        return None
