"""Fills in every setting that the user left to Impasto, and refuses those that cannot work."""

import math
from dataclasses import dataclass
from pathlib import Path

from impasto.adapters.shapes import ADAPTER_METHODS
from impasto.dataset.examples.sampler import BatchSampler
from impasto.dataset.examples.split import EarlierSplit
from impasto.dataset.examples.training_set import TrainingSet, build_training_set
from impasto.models.folder import ModelFolder
from impasto.models.lookup import check_base_model, chosen_files, describe_model, normalise_source
from impasto.models.single_file.reading import blueprint_folder
from impasto.models.specs import FamilySpec, spec_of_catalog_model
from impasto.planning.adapter_start import start_settings
from impasto.planning.judge_prompts import default_judge_prompts, sample_prompts, why_not_judged
from impasto.planning.optimizers import OPTIMIZERS
from impasto.planning.validate import (
    check_applies,
    check_data,
    check_gpus,
    check_judging,
    check_layers,
    check_together,
)
from impasto.settings.overrides import (
    BadSetting,
    Overrides,
    build_settings,
    changed,
    merge,
    require_filled,
)
from impasto.settings.paths import with_absolute_paths
from impasto.settings.presets import defaults_for, purposes
from impasto.settings.resolved import RecipeSettings, ResolvedSettings
from impasto.settings.schema import Settings
from impasto_system.actions import action
from impasto_system.progress import SILENT, Reporter

_SAMPLE_PROMPTS = 3
# With train.until = "good", the limit is this many times the usual length.
_PATIENT_FACTOR = 4
# A change of expert reads a model from the disk, so turns are long.
LONGEST_TURN = 50
# Multiply the recipe's learning rate, which is for a LoRA.
_RATE_FACTORS = {"full": 0.1, "embedding": 10}


@dataclass(frozen=True)
class ResolvedRun:
    settings: ResolvedSettings
    model: ModelFolder
    data: TrainingSet


def resolve(
    overrides: Overrides, reporter: Reporter = SILENT, earlier: EarlierSplit | None = None
) -> ResolvedRun:
    """Read the model and the pictures, and choose every value that `overrides` leaves open.

    Resolving what is already resolved changes nothing, so a resumed run keeps its values.
    """
    given = build_settings(overrides)
    source = _source(given)
    if not given.data.folders:
        name_some = action("name a folder", "option", "--data")
        raise BadSetting("data.folders", "No pictures were chosen.", "", name_some)

    reporter.progress("Reading the model")
    model = describe_model(source, given.model)
    spec, recipe = model.spec, _apply_recipe(given, model)
    chosen = merge(
        with_absolute_paths(recipe.model_dump(exclude_none=True), Path()),
        {"model": {"source": source} | chosen_files(model, given.model)},
    )
    recipe = changed(recipe, chosen)

    data = build_training_set(recipe, spec.bucket_step, reporter, earlier)
    check_data(recipe, data)
    steps = _steps(recipe, spec, data)
    derived = _from_data(recipe, spec, data, steps) | _noise_mix(given, spec, data)
    if recipe.train.until == "good" and not (recipe.train.steps or recipe.train.epochs):
        steps *= _PATIENT_FACTOR
    settings = build_settings(derived, chosen, {"train": {"steps": steps}})
    check_judging(settings, why_not_judged(settings, spec, data))
    return ResolvedRun(require_filled(ResolvedSettings, settings), model, data)


def resolve_recipe(overrides: Overrides) -> tuple[FamilySpec, RecipeSettings]:
    """Resolve the settings that need no dataset. A catalog model needs no network either."""
    given = build_settings(overrides)
    source = _source(given)
    spec = spec_of_catalog_model(source)
    model = blueprint_folder(spec, "full") if spec else describe_model(source, given.model)
    return model.spec, _apply_recipe(given, model)


def check_new_model(overrides: Overrides) -> None:
    """Refuse a base model that is unfit for a new run. Existing runs on it may still resume."""
    model = build_settings(overrides).model
    if model.source:
        check_base_model(model.source, model)


def _source(given: Settings) -> str:
    if not given.model.source:
        name_one = action("name one, such as sdxl", "option", "--model")
        raise BadSetting("model.source", "No model was chosen.", "", name_one)
    return normalise_source(given.model.source)


def _apply_recipe(given: Settings, model: ModelFolder) -> RecipeSettings:
    """Merge the user's settings over the model's defaults, and validate the result."""
    check_applies(given, model.spec)
    settings = build_settings(
        _from_model(model),
        _from_recipe(given, model.spec),
        defaults_for(given.train.method, given.train.optimizer),
        given.model_dump(exclude_none=True, exclude_unset=True),
        _from_start_file(given, model.spec),
    )
    check_together(settings, model.spec)
    check_gpus(settings, model)
    check_layers(settings, model)
    return require_filled(RecipeSettings, settings)


def _from_model(model: ModelFolder) -> Overrides:
    overrides: Overrides = {}
    if not model.spec.components.autoencoder:
        overrides["data"] = {"resolution": model.pixel_side()}
    if model.spec.objective == "diffusion":
        scheduler = model.config("scheduler")
        kind = scheduler.get("prediction_type", "epsilon")
        overrides["model"] = {
            "prediction": "v" if kind == "v_prediction" else kind,
            "zero_terminal_snr": bool(scheduler.get("rescale_betas_zero_snr")),
        }
    return overrides


def _from_recipe(given: Settings, spec: FamilySpec) -> Overrides:
    """Return the family's recipe as the run's purpose, method and optimizer change it."""
    purpose = purposes()[given.train.purpose]
    rate = spec.recipe["train"]["learning_rate"] * _RATE_FACTORS.get(given.train.method, 1)
    scaled: Overrides = {
        "adapter": {"rank": round(spec.recipe["adapter"]["rank"] * purpose.rank_factor)},
        "train": {"learning_rate": float(f"{OPTIMIZERS[given.train.optimizer].rate(rate):.3g}")},
    }
    # A shift that the user set applies to both experts.
    if given.noise.shift or "low_noise" not in spec.components.experts:
        scaled["noise"] = {"low_noise_shift": None}
    return merge(spec.recipe, purpose.settings, scaled)


def _from_start_file(given: Settings, spec: FamilySpec) -> Overrides:
    adapter = given.adapter
    # A resumed run already has the file's rank and alpha, and the file may be gone by now.
    is_taken = adapter.rank and adapter.alpha
    is_gone = adapter.start and not adapter.start.expanduser().exists()
    return {} if is_taken and is_gone else start_settings(given, spec)


def _steps(settings: RecipeSettings, spec: FamilySpec, data: TrainingSet) -> int:
    train = settings.train
    if train.steps:
        return train.steps
    batch_size = train.batch_size * settings.device.replicas
    epoch = BatchSampler(data.train, batch_size, train.seed).batches_per_epoch / train.accumulation
    if train.epochs:
        return math.ceil(train.epochs * epoch)
    # A larger dataset needs more steps, but fewer epochs. Repeats only weigh the folders.
    steps = spec.step_budget * math.sqrt(len(data.own) / (batch_size * train.accumulation))
    # Prior examples take every other batch.
    steps *= 1 if len(data.own) == len(data.train) else 2
    # Each expert learns only in its own turns.
    steps *= len(spec.components.experts) or 1
    unit = 100 if steps >= 500 else 10
    return unit * max(1, round(steps / unit), math.ceil(epoch / unit))


def _from_data(
    settings: RecipeSettings, spec: FamilySpec, data: TrainingSet, steps: int
) -> Overrides:
    """Return the defaults that follow from the dataset and the length of the run."""
    save_every = math.ceil(steps / 10) if settings.save.every is None else settings.save.every
    side = max(1, settings.data.resolution // spec.bucket_step) * spec.bucket_step
    sample: Overrides = {"every": save_every or steps, "width": side, "height": side}
    pixels = (settings.sample.width or side) * (settings.sample.height or side)
    judge = default_judge_prompts(settings, spec, data, pixels)
    if spec.components.text:
        captions = [example.captions[0] for example in (*data.validation, *data.own)]
        written = [caption for caption in dict.fromkeys(captions) if caption]
        own = settings.judge.model_dump(exclude_none=True)
        # Only samples that are drawn as the run trains can double as the judge's pictures.
        judged = sample_prompts(judge | own) if settings.sample.every != 0 else []
        sample["prompts"] = judged or written[:_SAMPLE_PROMPTS] or [""]
    sample |= _like_an_example(settings, spec, data)
    return {
        "adapter": {"alpha": settings.adapter.rank},
        "train": {
            "warmup_steps": min(100, steps // 20),
            "expert_turn": even_expert_turn(spec, steps),
        },
        "save": {"every": save_every},
        "validation": {"every": save_every},
        "sample": sample,
        "judge": judge,
    }


def _noise_mix(given: Settings, spec: FamilySpec, data: TrainingSet) -> Overrides:
    """Choose the adaptive noise mix where it is proved to help, unless the user set the noise."""
    is_chosen = given.noise.model_dump(exclude_defaults=True).keys() - {"offset"}
    is_proved = given.train.method in ADAPTER_METHODS and not spec.frame_step
    is_proved &= data.held_out and not any(example.before for example in data.own)
    adapts = is_proved and not is_chosen and given.train.revision > 1
    return {"noise": {"mix": "adaptive" if adapts else "fixed"}}


def even_expert_turn(spec: FamilySpec, steps: int) -> int | None:
    """Return the steps per expert's turn: the most that gives each about an equal share."""
    if (count := len(spec.components.experts)) < 2:
        return None
    rounds = math.ceil(steps / (count * LONGEST_TURN))
    return math.ceil(steps / (count * rounds))


def _like_an_example(settings: Settings, spec: FamilySpec, data: TrainingSet) -> Overrides:
    """Return sample settings for video and editing: a dataset example's size and source image."""
    examples = (*data.validation, *data.own)
    example = max(examples, key=lambda each: (each.before is not None, each.frames > 1))
    continues = spec.continues_first_frames(settings.model.image_to_video)
    source = example.file if continues else example.before
    sample: Overrides = {"frames": settings.data.frames} if spec.frame_step else {}
    if source or example.frames > 1:
        width, height = example.framing.bucket
        sample |= {"width": width, "height": height}
    if source and not settings.sample.picture:
        sample |= {"picture": source, "prompts": [example.captions[0]]}
    return sample
