"""Fills in every setting that the user left to Impasto, and refuses those that cannot work."""

import math
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar

from impasto.catalog.families import FamilySpec, spec_of_catalog_model
from impasto.catalog.model_folder import ModelFolder
from impasto.catalog.sources import describe_model, normalise_source
from impasto.catalog.standin import BLUEPRINTS
from impasto.dataset.order import Order
from impasto.dataset.training_set import TrainingSet, build_training_set
from impasto.settings.layers import BadSetting, Layer, build_settings, merge
from impasto.settings.model import Settings
from impasto_common.progress import SILENT, Reporter

T = TypeVar("T")
_SAMPLE_PROMPTS = 3
_ONLY_FOR = {
    "diffusion": ("model.prediction", "model.zero_terminal_snr", "noise.min_snr_gamma"),
    "flow": ("noise.distribution", "noise.shift", "noise.logit_mean", "noise.logit_std"),
    "text": ("sample.prompts", "sample.guidance", "data.caption_dropout", "data.shuffle_tags"),
}
_ONLY_WITH = {
    "noise.logit_mean": ("noise.distribution", "logit_normal"),
    "noise.logit_std": ("noise.distribution", "logit_normal"),
    "train.cycles": ("train.schedule", "cosine_restarts"),
    "train.power": ("train.schedule", "polynomial"),
    "data.keep_tags": ("data.shuffle_tags", True),
    "data.tag_orders": ("data.shuffle_tags", True),
}


@dataclass(frozen=True)
class Resolved:
    settings: Settings
    model: ModelFolder
    data: TrainingSet


def resolved(value: T | None) -> T:
    """A setting that `resolve` has filled in."""
    assert value is not None, "The run's settings were not resolved."
    return value


def resolve(layer: Layer, reporter: Reporter = SILENT) -> Resolved:
    """Resolving what is already resolved changes nothing, so a resumed run keeps its values."""
    given = build_settings(layer)
    source = _source(given)
    if not given.data.folders:
        raise BadSetting("data.folders", "No pictures were chosen.", "Name a folder with --data.")
    reporter.progress("Reading the model")
    model = describe_model(source)
    _check_applies(given, model.spec)
    folders = [
        folder.model_dump(exclude_none=True) | {"path": Path(folder.path).expanduser().absolute()}
        for folder in given.data.folders
    ]
    chosen = merge(
        given.model_dump(exclude_none=True),
        {"model": {"source": source}, "data": {"folders": folders}},
    )
    chosen = merge(_from_model(model), model.spec.recipe, chosen)
    settings = build_settings(chosen)
    _check_together(settings, model.spec)
    data = build_training_set(settings, model.spec.bucket_step, reporter)
    steps = _steps(settings, model.spec, data)
    derived = _derived(settings, model.spec, data, steps)
    return Resolved(build_settings(derived, chosen, {"train": {"steps": steps}}), model, data)


def resolve_recipe(layer: Layer) -> tuple[FamilySpec, Settings]:
    """As far as it goes without pictures. A catalog model needs no network either."""
    source = _source(build_settings(layer))
    if spec := spec_of_catalog_model(source):
        model = replace(ModelFolder.open(BLUEPRINTS / spec.name), spec=spec)
    else:
        model = describe_model(source)
    return model.spec, build_settings(_from_model(model), model.spec.recipe, layer)


def _source(given: Settings) -> str:
    if not given.model.source:
        raise BadSetting("model.source", "No model was chosen.", "Name one, like --model sdxl.")
    return normalise_source(given.model.source)


def _from_model(model: ModelFolder) -> Layer:
    layer: Layer = {}
    if not model.spec.components.autoencoder:
        size = model.config(model.spec.components.denoiser).get("sample_size") or 64
        layer["data"] = {"resolution": size if isinstance(size, int) else min(size)}
    if model.spec.objective == "diffusion":
        scheduler = model.config("scheduler")
        kind = scheduler.get("prediction_type", "epsilon")
        layer["model"] = {
            "prediction": "v" if kind == "v_prediction" else kind,
            "zero_terminal_snr": bool(scheduler.get("rescale_betas_zero_snr")),
        }
    return layer


def _steps(settings: Settings, spec: FamilySpec, data: TrainingSet) -> int:
    train = settings.train
    if train.steps:
        return train.steps
    batch_size = resolved(train.batch_size)
    epoch = Order(data.train, batch_size, train.seed).batches_per_epoch / train.accumulation
    if train.epochs:
        return math.ceil(train.epochs * epoch)
    # More pictures need more steps, but fewer looks at each. Repeats only set the mix.
    steps = spec.step_budget * math.sqrt(len(data.train) / (batch_size * train.accumulation))
    unit = 100 if steps >= 500 else 10
    return unit * max(1, round(steps / unit), math.ceil(epoch / unit))


def _derived(settings: Settings, spec: FamilySpec, data: TrainingSet, steps: int) -> Layer:
    save_every = math.ceil(steps / 10) if settings.save.every is None else settings.save.every
    side = max(1, resolved(settings.data.resolution) // spec.bucket_step) * spec.bucket_step
    sample: dict[str, Any] = {"every": save_every or steps, "width": side, "height": side}
    if spec.components.text:
        captions = [example.captions[0] for example in (*data.validation, *data.train)]
        written = [caption for caption in dict.fromkeys(captions) if caption]
        sample["prompts"] = written[:_SAMPLE_PROMPTS] or [""]
    return {
        "adapter": {"alpha": settings.adapter.rank},
        "train": {"warmup_steps": min(100, steps // 20)},
        "save": {"every": save_every},
        "validation": {"every": save_every},
        "sample": sample,
    }


def _check_applies(given: Settings, spec: FamilySpec) -> None:
    values, defaults = given.model_dump(), Settings().model_dump()
    traits = {spec.objective, "text" if spec.components.text else ""}
    for key in (key for trait, keys in _ONLY_FOR.items() if trait not in traits for key in keys):
        table, name = key.split(".")
        if values[table][name] not in (defaults[table][name], 0 if "snr" in key else None):
            raise BadSetting(key, f"{key} does not apply to {spec.title}.", "Remove it.")


def _check_together(settings: Settings, spec: FamilySpec) -> None:
    for key, (other, needed) in _ONLY_WITH.items():
        read, read_other = attrgetter(key), attrgetter(other)
        if read(settings) != read(Settings()) and read_other(settings) != needed:
            cause = f"{key} does nothing unless {other} is {str(needed).lower()}."
            raise BadSetting(key, cause, f"Remove it, or set {other}.")
    if settings.model.zero_terminal_snr and settings.model.prediction != "v":
        raise BadSetting(
            "model.zero_terminal_snr",
            "model.zero_terminal_snr needs a model that predicts v.",
            "Set model.prediction to v if this one does, or turn it off.",
        )
    for name, side in (("width", settings.sample.width), ("height", settings.sample.height)):
        if side and side % (step := spec.bucket_step):
            raise BadSetting(
                f"sample.{name}",
                f"sample.{name} must be a multiple of {step} for {spec.title}.",
                f"Use {max(1, round(side / step)) * step}.",
            )
    if settings.sample.prompts == ():
        raise BadSetting(
            "sample.prompts", "sample.prompts is empty.", "Add one, or set sample.every to 0."
        )
