"""Fills in every setting that the user left to Impasto, and refuses those that cannot work."""

from dataclasses import dataclass
from pathlib import Path

from impasto.adapters.shapes import ADAPTER_METHODS
from impasto.dataset.examples.buckets import centred
from impasto.dataset.examples.split import EarlierSplit
from impasto.dataset.examples.training_set import Example, TrainingSet, build_training_set
from impasto.dataset.folders.scan import Reference
from impasto.dataset.media.parts import span_of
from impasto.models.folder import ModelFolder
from impasto.models.habits import habits_of, with_quality_tags
from impasto.models.lookup import (
    catalog_blueprint,
    check_base_model,
    chosen_files,
    describe_model,
    normalise_source,
    sketch_model,
)
from impasto.models.single_file.parts import check_can_edit
from impasto.models.specs import FamilySpec
from impasto.planning.adapter_layers import check_layers
from impasto.planning.adapter_start import start_settings
from impasto.planning.forecast import most_sources
from impasto.planning.frozen_loras import check_frozen_loras, chosen_loras, few_step_samples
from impasto.planning.judge_prompts import default_judge_prompts, sample_prompts, why_not_judged
from impasto.planning.length import fit_to_minutes, length_settings
from impasto.planning.optimizers import OPTIMIZERS
from impasto.planning.prompt_sizes import check_prompt_sizes
from impasto.planning.quality import small_copy_options
from impasto.planning.slider import check_pairs, check_slider, slider_recipe
from impasto.planning.validate import (
    check_applies,
    check_data,
    check_gpus,
    check_guidance,
    check_judging,
    check_references,
    check_small_copies,
    check_timesteps,
    check_together,
)
from impasto.settings.noise import TEXTURE_SETTINGS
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
from impasto.settings.prompts import run_prompts, without_options
from impasto.settings.resolved import RecipeSettings, ResolvedSettings
from impasto.settings.schema import Settings
from impasto_system.actions import action
from impasto_system.errors import Refused
from impasto_system.progress import SILENT, Reporter

TYPICAL_PICTURES = 20
_SAMPLE_PROMPTS = 3
# Multiply the recipe's learning rate, which is for a LoRA.
_RATE_FACTORS = {"full": 0.1, "embedding": 10, "slider": 5}


@dataclass(frozen=True)
class ResolvedRun:
    settings: ResolvedSettings
    model: ModelFolder
    data: TrainingSet
    # The settings as they were before Impasto chose the rest.
    given: Settings


def resolve(
    overrides: Overrides, reporter: Reporter = SILENT, earlier: EarlierSplit | None = None
) -> ResolvedRun:
    """Read the model and the pictures, and choose every value that `overrides` leaves open.

    Resolving what is already resolved changes nothing, so a resumed run keeps its values.
    """
    given = build_settings(overrides)
    source = _source(given)
    if not given.data.folders and given.train.method != "slider":
        if given.slider.has_prompts:
            cause = f"A slider's prompts are set, but the method is {given.train.method}."
            raise BadSetting("train.method", cause, 'Set train.method to "slider".')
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

    data = build_training_set(
        recipe, spec.bucket_step, reporter, earlier, lengths=spec.clip_lengths
    )
    check_data(recipe, data)
    return _for_data(given, recipe, model, data)


def resolve_sketch(
    overrides: Overrides,
    vram_gib: float | None = None,
    ram_gib: float | None = None,
    reporter: Reporter = SILENT,
) -> tuple[ResolvedRun, bool]:
    """Resolve a run for a plan alone, with no weights. Also tell whether its pictures were read.

    If they cannot be, TYPICAL_PICTURES at full size stand in for them.
    """
    spec, recipe = resolve_recipe(overrides)
    try:
        data = build_training_set(recipe, spec.bucket_step, reporter, lengths=spec.clip_lengths)
        is_read = True
    except Refused:
        data, is_read = _typical_pictures(recipe, spec), False
    model = sketch_model(recipe.model.source, recipe.model)
    return _for_data(build_settings(overrides), recipe, model, data, vram_gib, ram_gib), is_read


def _typical_pictures(recipe: RecipeSettings, spec: FamilySpec) -> TrainingSet:
    side = max(1, recipe.data.resolution // spec.bucket_step) * spec.bucket_step
    file, square = Path("typical.png"), (side, side)
    sources = most_sources(spec, recipe)
    example = Example(
        file=file,
        digest="",
        framing=centred(square, square),
        repeats=1,
        captions=("",),
        frames=recipe.data.frames or 1,
        before=file if sources else None,
        references=(Reference(file, "", square),) * (sources - 1),
    )
    return TrainingSet((example,) * TYPICAL_PICTURES, (example,), (), (), "", withheld=())


def resolve_recipe(overrides: Overrides) -> tuple[FamilySpec, RecipeSettings]:
    """Resolve the settings that need no dataset. A catalog model needs no network either."""
    given = build_settings(overrides)
    source = _source(given)
    model = catalog_blueprint(source) or describe_model(source, given.model)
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
    named = changed(given, {"model": {"source": _source(given)}})
    habits = habits_of(_source(given), model.spec)
    settings = build_settings(
        _from_model(model),
        _from_recipe(given, model.spec),
        {"sample": habits.sample} if habits else {},
        few_step_samples(named, model),
        defaults_for(given.train.method, given.train.optimizer),
        given.model_dump(exclude_none=True, exclude_unset=True),
        _from_start_file(given, model.spec),
        chosen_loras(named, model),
    )
    if settings.train.method == "slider":
        check_slider(settings, model.spec)
    check_frozen_loras(settings, model.spec)
    check_together(settings, model.spec)
    check_timesteps(settings, model)
    check_guidance(named, model)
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
        "data": purpose.data_for(spec.recipe.get("data", {}), spec.clip_lengths),
        "adapter": {"rank": round(spec.recipe["adapter"]["rank"] * purpose.rank_factor)},
        "train": {"learning_rate": float(f"{OPTIMIZERS[given.train.optimizer].rate(rate):.3g}")},
    }
    # A shift that the user set applies to both experts.
    if given.noise.shift or "low_noise" not in spec.components.experts:
        scaled["noise"] = {"low_noise_shift": None}
    own = slider_recipe(given, spec) if given.train.method == "slider" else {}
    return merge(spec.recipe, purpose.settings, scaled, own)


def _from_start_file(given: Settings, spec: FamilySpec) -> Overrides:
    adapter = given.adapter
    # A resumed run already has the file's rank and alpha, and the file may be gone by now.
    is_taken = adapter.rank and adapter.alpha
    is_gone = adapter.start and not adapter.start.expanduser().exists()
    return {} if is_taken and is_gone else start_settings(given, spec)


def _for_data(
    given: Settings,
    recipe: RecipeSettings,
    model: ModelFolder,
    data: TrainingSet,
    vram_gib: float | None = None,
    ram_gib: float | None = None,
) -> ResolvedRun:
    """Choose the values that depend on the pictures."""
    spec = model.spec
    if recipe.train.method == "slider":
        check_pairs(data)
    else:
        check_references(spec, data)
        if recipe.sample.picture or any(folder.before for folder in recipe.data.folders):
            check_can_edit(model)
    settings = build_settings(
        _from_data(recipe, spec, data) | _noise_mix(given, spec, data),
        recipe.model_dump(exclude_none=True),
        length_settings(recipe, spec, data),
        small_copy_options(recipe, data)[0],
    )
    check_judging(settings, why_not_judged(settings, spec, data))
    resolved = require_filled(ResolvedSettings, settings)
    if recipe.train.minutes:
        resolved = fit_to_minutes(recipe, resolved, model, data, vram_gib, ram_gib)
    check_small_copies(resolved)
    check_prompt_sizes(run_prompts(resolved.sample.prompts or (), resolved), resolved, spec)
    return ResolvedRun(resolved, model, data, given)


def _from_data(settings: RecipeSettings, spec: FamilySpec, data: TrainingSet) -> Overrides:
    """Return the defaults that follow from the dataset."""
    side = max(1, settings.data.resolution // spec.bucket_step) * spec.bucket_step
    sample: Overrides = {"width": side, "height": side}
    pixels = (settings.sample.width or side) * (settings.sample.height or side)
    judge = default_judge_prompts(settings, spec, data, pixels)
    if spec.components.text:
        habits = habits_of(settings.model.source, spec)
        for key in judge.keys() - {"rounds"}:
            judge[key] = [with_quality_tags(prompt, habits) for prompt in judge[key]]
        captions = [example.captions[0] for example in (*data.validation, *data.own)]
        written = [caption for caption in dict.fromkeys(captions) if caption]
        if settings.train.method == "slider":
            # One prompt is drawn at each of several strengths.
            written = [settings.slider.subject] if settings.slider.subject else written[:1]
        own = settings.judge.model_dump(exclude_none=True)
        # Only samples that are drawn as the run trains can double as the judge's pictures.
        judged = sample_prompts(judge | own) if settings.sample.every != 0 else []
        sample["prompts"] = judged or [
            with_quality_tags(prompt, habits) for prompt in written[:_SAMPLE_PROMPTS] or [""]
        ]
    sample |= _like_an_example(settings, spec, data)
    if "prompts" in sample:
        # A caption may end in another program's options, such as Midjourney's `--s 750`.
        sample["prompts"] = list(map(without_options, sample["prompts"]))
    return {"adapter": {"alpha": settings.adapter.rank}, "sample": sample, "judge": judge}


def _noise_mix(given: Settings, spec: FamilySpec, data: TrainingSet) -> Overrides:
    """Choose the adaptive noise mix where it is proved to help, unless the user set the levels."""
    is_chosen = given.noise.model_dump(exclude_defaults=True).keys() - TEXTURE_SETTINGS
    is_proved = given.train.method in ADAPTER_METHODS and not spec.frame_step
    is_proved &= data.held_out and not any(example.before for example in data.own)
    adapts = is_proved and not is_chosen and given.train.revision > 1
    return {"noise": {"mix": "adaptive" if adapts else "fixed"}}


def _like_an_example(settings: Settings, spec: FamilySpec, data: TrainingSet) -> Overrides:
    """Return sample settings for video and editing: a dataset example's size and source image."""
    # Samples start from a whole file, which a crop's or a late cut's caption would not suit.
    examples = sorted(
        (*data.validation, *data.own), key=lambda each: (span_of(each.part)[0], bool(each.part))
    )
    example = max(examples, key=lambda each: (len(each.source_digests), each.frames > 1))
    continues = spec.continues_first_frames(settings.model.image_to_video)
    source = example.file if continues else example.before
    sample: Overrides = {"frames": settings.data.frames} if spec.frame_step else {}
    if source or example.frames > 1:
        width, height = example.framing.bucket
        sample |= {"width": width, "height": height}
    if source and not settings.sample.picture:
        sample |= {"picture": source, "prompts": [example.captions[0]]}
        sample["references"] = [each.file for each in example.references] or None
    return sample
