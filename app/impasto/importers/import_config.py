"""Imports another trainer's config: converts it, and fits the result to its model and pictures."""

from dataclasses import dataclass
from pathlib import Path

from impasto.dataset.examples.sampler import BatchSampler
from impasto.dataset.examples.training_set import TrainingSet, build_training_set
from impasto.importers import ai_toolkit, kohya, kohya_gui, musubi, onetrainer
from impasto.importers.conversion import Choice, Conversion, ShareOfRun
from impasto.importers.files import is_here, read_document
from impasto.importers.fit_folders import fit_folders
from impasto.importers.fit_layers import fit_layers
from impasto.importers.folders import settle_folders
from impasto.importers.models import check_model
from impasto.importers.prompts import write_prompts
from impasto.importers.recognise import recognise_tool
from impasto.importers.report import Entry, list_differences, list_entries
from impasto.models.specs import FamilySpec, catalog_models, spec_of_catalog_model
from impasto.planning.resolve import resolve_recipe
from impasto.planning.validate import possible_sizes
from impasto.settings.adapter import MAX_RANK
from impasto.settings.overrides import BadSetting, Overrides, build_settings
from impasto.settings.values import as_list
from impasto_system.errors import Refused
from impasto_system.progress import SILENT, Reporter

_CONVERTERS = {
    "sd-scripts": kohya.convert,
    "kohya_ss": kohya_gui.convert,
    "musubi-tuner": musubi.convert,
    "OneTrainer": onetrainer.convert,
    "ai-toolkit": ai_toolkit.convert,
}
# Never drop these settings: a run without them would train something else altogether.
_ESSENTIAL = ("train.method", "adapter.include", "slider.less", "slider.more")
_RANKS_AND_ALPHAS = (("adapter.rank", "adapter.alpha"), ("adapter.conv_rank", "adapter.conv_alpha"))
_LORAS_WITH_STRENGTHS = ["model.loras", "model.lora_strengths"]


@dataclass(frozen=True)
class Imported:
    tool: str
    # The catalog's model that the settings were checked against.
    like: str
    overrides: Overrides
    entries: list[Entry]
    # The keys that a run needs and the config lacks.
    missing: list[str]
    # Plain statements of what will be trained differently: captions, pictures, masks or layers.
    differences: list[str]
    # The config, and those that were read along with it.
    files: list[Path]


def import_config(path: Path, reporter: Reporter = SILENT) -> Imported:
    """Convert a config and report on it, with no network and without reading any weights."""
    document = read_document(path)
    conversion = Conversion(path, recognise_tool(path, document))
    _CONVERTERS[conversion.tool](conversion, document)
    settle_folders(conversion)
    conversion.like = conversion.like or _model_for_data(conversion)
    spec = spec_of_catalog_model(catalog_models()[conversion.like].hub_id)
    assert spec is not None
    write_prompts(conversion, spec)
    check_model(conversion)
    _fit_sizes(conversion, spec)
    fit_layers(conversion, spec)
    fit_folders(conversion, spec, reporter)
    _count_steps(conversion, _fit_data(conversion, spec, reporter))
    _withdraw_what_is_refused(conversion)
    needed = {"model.source": conversion.value("model.source"), "data.folders": conversion.folders}
    if conversion.value("slider.more"):
        del needed["data.folders"]
    entries = list_entries(conversion)
    return Imported(
        tool=conversion.tool,
        like=conversion.like,
        overrides=conversion.overrides(),
        entries=entries,
        missing=[key for key, value in needed.items() if not value],
        differences=list_differences(conversion, entries),
        files=[path, *conversion.companions],
    )


def _model_for_data(conversion: Conversion) -> str:
    """Choose a model to check a dataset config against, since it names none."""
    if conversion.value("data.frames"):
        return "wan2.1-t2v-14b"
    has_pairs = any("before" in folder.options for folder in conversion.folders)
    return "flux2-klein-4b" if has_pairs else "sdxl"


def _fit_data(conversion: Conversion, spec: FamilySpec, reporter: Reporter) -> TrainingSet | None:
    """Build the training set, or return None if its folders are missing or unusable."""

    def build() -> TrainingSet:
        tables = {name: conversion.overrides().get(name, {}) for name in ("data", "prior")}
        tables["validation"] = {"pictures": conversion.value("validation.pictures", 0)}
        return build_training_set(
            build_settings(spec.recipe, tables),
            spec.bucket_step,
            reporter,
            lengths=spec.clip_lengths,
        )

    if not conversion.folders or not all(is_here(folder.path) for folder in conversion.folders):
        return None
    try:
        data = build()
        if share := conversion.held_out:
            count = round(share.value * len({example.digest for example in data.own}))
            conversion.choices["validation.pictures"] = Choice(count, share.sources)
            # Keep the adaptive noise mix off: in the other trainer, validation does not affect it.
            conversion.choices["noise.mix"] = Choice("fixed", share.sources)
            data = build()
    except Refused as error:
        # `_withdraw_what_is_refused` handles a BadSetting later.
        if not isinstance(error, BadSetting):
            reason = f"{error.cause} {error.advice}".strip()
            conversion.mark([conversion.folders[0].source], "attention", reason)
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
    """Convert values that are given as a share of the run to steps."""
    value = conversion.value
    batch_size = max(1, value("train.batch_size", 1)) * conversion.gpu_count
    batches = data and BatchSampler(data.train, batch_size, 0).batches_per_epoch
    epoch = batches and batches / max(1, value("train.accumulation", 1))
    total = value("train.steps") or (epoch and epoch * value("train.epochs", 1))
    for key, choice in list(conversion.choices.items()):
        if isinstance(choice.value, ShareOfRun) and total:
            choice.value = round(choice.value.share * total)
        elif isinstance(choice.value, ShareOfRun):
            cause = "It takes the pictures to turn this into steps, so Impasto chooses"
            conversion.withdraw(key, f"{cause} {key}. Import again once they are here.")


def _fit_sizes(conversion: Conversion, spec: FamilySpec) -> None:
    for key, sizes in possible_sizes(spec).items():
        if (size := conversion.value(key)) and size not in sizes:
            conversion.change(key, sizes.nearest(size), f"The nearest that {spec.title} takes.")
    for rank_key, alpha_key in _RANKS_AND_ALPHAS:
        if (rank := conversion.value(rank_key, 0)) > MAX_RANK:
            conversion.change(rank_key, MAX_RANK, "Impasto's highest rank.")
            if alpha := conversion.value(alpha_key):
                # In LoKr such a rank asks for full-rank factors, which alpha does not scale.
                scale = 1 if conversion.method == "lokr" else alpha / rank
                note = "At that rank, it is as strong as before."
                conversion.change(alpha_key, MAX_RANK * scale, note)


def _withdraw_what_is_refused(conversion: Conversion) -> None:
    """Drop the settings that a run's validation refuses, so that the rules live in one place."""
    # These belong to the config's model, so they cannot be checked against the catalog's.
    unchecked = ["model.vae", "model.text_encoders", "model.training_adapter"]
    unchecked += ["model.variant", "model.low_noise"]
    # A missing adapter file was flagged already. Keep it, so that the user can correct the path.
    for key, *others in (["adapter.start"], ["sample.speed_lora"], _LORAS_WITH_STRENGTHS):
        if not all(map(is_here, as_list(conversion.value(key, "")))):
            unchecked += [key, *others]
    while True:
        overrides = conversion.overrides(*unchecked)
        overrides.setdefault("model", {})["source"] = conversion.like
        try:
            build_settings(conversion.overrides())
            resolve_recipe(overrides)
            return
        except BadSetting as error:
            if error.key in _ESSENTIAL or error.key not in conversion.choices:
                cause = f"{conversion.file.name} cannot be imported. {error.cause}"
                raise Refused(cause, error.advice, *error.actions) from error
            limit = f" {error.advice}" if error.advice.startswith("It ") else ""
            if error.key == "train.optimizer":
                conversion.withdraw_rates("It was tuned for the optimizer that is left out.")
            conversion.withdraw(error.key, error.cause + limit)
