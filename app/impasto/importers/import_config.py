"""Imports another trainer's config: converts it, and fits the result to its model and pictures."""

import functools
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path

from impasto.dataset.examples.sampler import BatchSampler
from impasto.dataset.examples.training_set import TrainingSet, build_training_set
from impasto.importers.conversion import Choice, Conversion, Epochs, ShareOfRun
from impasto.importers.fit_folders import fit_folders
from impasto.importers.fit_layers import fit_layers
from impasto.importers.recognise import convert_file
from impasto.importers.report import Entry
from impasto.importers.shared import forget_rates
from impasto.models import library
from impasto.models.lookup import describe_model
from impasto.models.specs import FamilySpec, catalog_models, spec_of_catalog_model
from impasto.planning.resolve import resolve_recipe
from impasto.planning.validate import possible_sizes
from impasto.runs.processes.ranks import usable_gpus
from impasto.settings.overrides import BadSetting, Overrides, build_settings
from impasto.settings.schema import MAX_RANK
from impasto_system.errors import Refused
from impasto_system.progress import SILENT, Reporter

# Other names that the trainers use for models in the catalog.
_SAME_MODELS = {
    "runwayml/stable-diffusion-v1-5": "sd15",
    "lodestones/chroma": "chroma1-hd",
    "ai-toolkit/wan2.2-t2v-a14b-diffusers-bf16": "wan2.2-t2v-a14b",
    "ai-toolkit/wan2.2-i2v-a14b-diffusers-bf16": "wan2.2-i2v-a14b",
}
_ANY_MODELS_NAME = re.compile(r"(diffusion_pytorch_)?model\.", re.I)
# They go with the config's own model, not with the catalog's.
_PARTS = ("model.vae", "model.text_encoders")


@dataclass(frozen=True)
class Imported:
    tool: str
    # The catalog's model that the settings were checked against.
    like: str
    layer: Overrides
    entries: list[Entry]
    # What the config never said, and a run needs.
    missing: list[str]
    # Plain statements of what will be trained differently: captions, pictures, masks or layers.
    differences: list[str]
    # The config, and those that were read along with it.
    files: list[Path]


class _ThisMachine:
    @functools.cached_property
    def _library(self) -> list[Path]:
        return library.files_in(library.library_folders())

    def model_file(self, name: str) -> Path | None:
        found = [file for file in self._library if file.name.casefold() == name.casefold()]
        return found[0] if len(found) == 1 and not _ANY_MODELS_NAME.match(name) else None

    def gpus(self) -> list[int]:
        usable = usable_gpus()
        teams = ([each.number for each in usable if each.team == gpu.team] for gpu in usable)
        return max(teams, key=len, default=[])


def import_config(path: Path, reporter: Reporter = SILENT) -> Imported:
    """It reads no weights and uses no network."""
    conversion = convert_file(path, _identify, _ThisMachine())
    # A data set alone suits any model.
    conversion.like = conversion.like or "sdxl"
    spec = spec_of_catalog_model(catalog_models()[conversion.like].hub_id)
    assert spec is not None
    _check_model(conversion)
    _fit_sizes(conversion, spec)
    fit_layers(conversion, spec)
    fit_folders(conversion, spec, reporter)
    _count_steps(conversion, _fit_data(conversion, spec, reporter))
    _withdraw_what_is_refused(conversion)
    lacks = {"model.source": conversion.value("model.source"), "data.folders": conversion.folders}
    missing = [key for key, value in lacks.items() if not value]
    entries = conversion.entries()
    return Imported(
        conversion.tool,
        conversion.like,
        _layer(conversion),
        entries,
        missing,
        conversion.differences(entries),
        [path, *conversion.companions],
    )


def _catalog_name(source: str) -> str | None:
    names = {model.hub_id.lower(): name for name, model in catalog_models().items()}
    return (names | _SAME_MODELS).get(source.lower())


def _is_here(path: str) -> bool:
    return Path(path).is_absolute() and os.path.exists(path)  # noqa: PTH110 (it never raises)


def _identify(source: str) -> str | None:
    if not _is_here(source):
        return _catalog_name(source)
    try:
        spec = describe_model(source).spec
    except Refused:
        return None
    return next((model.name for model in spec.models if model.variant == spec.variant), None)


def _check_model(conversion: Conversion) -> None:
    if (choice := conversion.choices.get("model.source")) is None:
        return
    if name := _catalog_name(choice.value):
        is_same = catalog_models()[name].hub_id.lower() == choice.value.lower()
        conversion.change(
            "model.source",
            name,
            "Impasto downloads its own catalog's release of this model." * (not is_same),
        )
        return
    doubt = f"Or choose the model {conversion.like}, which Impasto downloads."
    if _is_here(choice.value):
        try:
            describe_model(choice.value)
            return
        except Refused as error:
            doubt = f"{error.cause} {error.remedy} {doubt}"
    elif not conversion.is_flagged(choice.sources):
        doubt = (
            f"Impasto has not looked at this model, and takes it for one like {conversion.like}."
        )
    conversion.mark(choice.sources, "attention", doubt)


def _fit_data(conversion: Conversion, spec: FamilySpec, reporter: Reporter) -> TrainingSet | None:
    """Returns what the run will train on, if all of that is here."""

    def build() -> TrainingSet:
        layer = _layer(conversion)
        tables: Overrides = {name: layer[name] for name in ("data", "prior") if name in layer}
        tables["validation"] = {"pictures": conversion.value("validation.pictures", 0)}
        return build_training_set(build_settings(spec.recipe, tables), spec.bucket_step, reporter)

    if not conversion.folders or not all(_is_here(folder.path) for folder in conversion.folders):
        return None
    try:
        data = build()
        if share := conversion.held_out:
            count = round(share.value * len({example.digest for example in data.own}))
            conversion.choices["validation.pictures"] = Choice(count, share.sources)
            # Holding pictures out changes no noise in that trainer.
            conversion.choices["noise.mix"] = Choice("fixed", share.sources)
            data = build()
    except Refused as error:
        # A value that is refused is dealt with further on.
        if not isinstance(error, BadSetting):
            conversion.mark([conversion.folders[0].source], "attention", str(error))
        if conversion.held_out:
            conversion.choices.pop("validation.pictures", None)
        return None
    priors = sum(example.repeats for example in data.train if example.is_prior)
    is_kohya = conversion.tool in ("sd-scripts", "kohya_ss")
    if is_kohya and priors > sum(example.repeats for example in data.own):
        conversion.differs(
            "The run goes through all the regularisation pictures. "
            "sd-scripts would use only the first ones, as many as an epoch needs."
        )
    return data


def _count_steps(conversion: Conversion, data: TrainingSet | None) -> None:
    value = conversion.value
    batch_size = max(1, value("train.batch_size", 1)) * conversion.gpu_count
    batches = data and BatchSampler(data.train, batch_size, 0).batches_per_epoch
    epoch = batches and batches / max(1, value("train.accumulation", 1))
    total = value("train.steps") or (epoch and epoch * value("train.epochs", 1))
    for key, choice in list(conversion.choices.items()):
        match choice.value:
            case Epochs(count) if epoch:
                note = f"Impasto counts steps, and an epoch has {math.ceil(epoch)}."
                conversion.change(key, max(1, round(count * epoch)), note)
            case ShareOfRun(share) if total:
                choice.value = round(share * total)
            case Epochs() | ShareOfRun():
                cause = "It takes the pictures to turn this into steps, so Impasto chooses"
                conversion.withdraw(key, f"{cause} {key}. Import again once they are here.")


def _fit_sizes(conversion: Conversion, spec: FamilySpec) -> None:
    for key, sizes in possible_sizes(spec).items():
        if (size := conversion.value(key)) and size not in sizes:
            conversion.change(key, sizes.nearest(size), f"The nearest that {spec.title} takes.")
    if (rank := conversion.value("adapter.rank", 0)) > MAX_RANK:
        conversion.change("adapter.rank", MAX_RANK, "Impasto's highest rank.")
        if alpha := conversion.value("adapter.alpha"):
            # Such a rank asks LoKr for whole factors, which are not scaled.
            scale = 1 if conversion.value("train.method") == "lokr" else alpha / rank
            conversion.change(
                "adapter.alpha", MAX_RANK * scale, "At that rank, it is as strong as before."
            )


def _withdraw_what_is_refused(conversion: Conversion) -> None:
    """Asks the checks that a run will meet, so that the rules live in one place."""
    while True:
        # An adapter that is not here has been flagged, and stays for its path to be corrected.
        absent = [] if _is_here(conversion.value("adapter.start", "")) else ["adapter.start"]
        layer = _layer(conversion, *_PARTS, *absent)
        layer.setdefault("model", {})["source"] = conversion.like
        try:
            build_settings(_layer(conversion))
            resolve_recipe(layer)
            return
        except BadSetting as error:
            if (
                error.key in ("train.method", "adapter.include")
                or error.key not in conversion.choices
            ):
                cause = f"{conversion.file.name} cannot be imported. {error.cause}"
                raise Refused(cause, error.remedy) from error
            limit = f" {error.remedy}" if error.remedy.startswith("It ") else ""
            if error.key == "train.optimizer":
                forget_rates(conversion, "It was tuned for the optimizer that is left out.")
            conversion.withdraw(error.key, error.cause + limit)


def _layer(conversion: Conversion, *without: str) -> Overrides:
    layer: Overrides = {}
    for key, choice in conversion.choices.items():
        if key not in without:
            table, name = key.split(".")
            layer.setdefault(table, {})[name] = choice.value
    if conversion.folders:
        layer.setdefault("data", {})["folders"] = [folder.layer() for folder in conversion.folders]
    return layer
