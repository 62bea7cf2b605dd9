"""Refuses settings that do nothing or cannot work, for this model or beside each other."""

from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path

from impasto.adapters.fused import FUSABLE_METHODS
from impasto.adapters.shapes import ADAPTER_METHODS
from impasto.dataset.examples.buckets import SMALL_COPY_STEP
from impasto.dataset.examples.training_set import TrainingSet
from impasto.dataset.media.formats import is_clip
from impasto.dataset.media.pictures import read_picture
from impasto.models.distilled import distilled_spec
from impasto.models.folder import ModelFolder
from impasto.models.specs import FamilySpec
from impasto.planning.applicability import (
    ONLY_WITH,
    SNR_SETTINGS,
    either,
    keys_of_other_models,
    unmet_needs,
    unused_by_slider,
)
from impasto.planning.judge_prompts import steps_between_judgements
from impasto.planning.optimizers import OPTIMIZERS
from impasto.settings.noise import TIMESTEPS
from impasto.settings.overrides import BadSetting
from impasto.settings.resolved import ResolvedSettings
from impasto.settings.schema import Settings
from impasto_system.errors import ImpastoError
from impasto_system.text import listed

_LEAST_PRODIGY_FACTOR = 0.01
_TAKE_SEVERAL = "FLUX.2 klein or Qwen-Image-Edit 2511"


@dataclass(frozen=True)
class Sizes:
    """The allowed sizes: multiples of `step`, plus `rest`. A length may also be 1, a picture."""

    step: int
    rest: int = 0

    def __contains__(self, size: int) -> bool:
        return (size - self.rest) % self.step == 0 or (size == 1 and self.rest > 0)

    def __str__(self) -> str:
        multiple = f"a multiple of {self.step}"
        more = "one" if self.rest == 1 else self.rest
        return f"{more} more than {multiple}" if self.rest else multiple

    def nearest(self, size: int) -> int:
        return max(1, round((size - self.rest) / self.step)) * self.step + self.rest


def possible_sizes(spec: FamilySpec) -> dict[str, Sizes]:
    """Return the sizes that the model can take, by the setting's key."""
    side, length = Sizes(spec.bucket_step), Sizes(spec.frame_step or 1, spec.first_frames)
    return {
        "sample.width": side,
        "sample.height": side,
        "data.frames": length,
        "sample.frames": length,
    }


def check_applies(given: Settings, spec: FamilySpec) -> None:
    """Refuse settings that do not apply to this model. Call it before the recipe is merged in."""
    if given.train.purpose == "motion" and not spec.frame_step:
        cause = f"{spec.title} makes pictures, and cannot learn a motion."
        raise BadSetting("train.purpose", cause, "Choose a video model, or another purpose.")
    for key in keys_of_other_models(spec):
        # Turning the SNR settings off is harmless with any model.
        if _is_set(given, key) and (key not in SNR_SETTINGS or attrgetter(key)(given)):
            raise BadSetting(key, f"{key} does not apply to {spec.title}.", "Remove it.")


def check_together(settings: Settings, spec: FamilySpec) -> None:
    """Refuse settings that contradict each other, or that another one leaves without effect."""
    _check_slider_uses(settings)
    _check_needs(settings)
    if settings.model.zero_terminal_snr and settings.model.prediction != "v":
        cause = "model.zero_terminal_snr needs a model that predicts v."
        advice = "Set model.prediction to v if this one does, or turn it off."
        raise BadSetting("model.zero_terminal_snr", cause, advice)
    can_adapt = not spec.components.experts and settings.train.revision >= 2
    if settings.noise.mix == "adaptive" and not can_adapt:
        cause = "noise.mix cannot be adaptive for experts, nor with train.revision 1."
        raise BadSetting("noise.mix", cause, "Remove it.")
    if settings.sample.prompts == ():
        advice = "Add one, or set sample.every to 0."
        raise BadSetting("sample.prompts", "sample.prompts is empty.", advice)
    for key, sizes in possible_sizes(spec).items():
        if (value := attrgetter(key)(settings)) and value not in sizes:
            cause = f"{key} must be {sizes} for {spec.title}."
            raise BadSetting(key, cause, f"Use {sizes.nearest(value)}.")
    _check_method(settings, spec)
    _check_rates(settings)
    _check_idle(settings)
    if settings.train.method != "slider":
        _check_sources(settings, spec)


def check_timesteps(settings: Settings, model: ModelFolder) -> None:
    """Refuse a range of timesteps that is empty, or that leaves an expert with none."""
    noise, experts = settings.noise, model.spec.components.experts
    if noise.min_timestep >= noise.max_timestep:
        cause = f"noise.min_timestep must be lower than noise.max_timestep, {noise.max_timestep}."
        raise BadSetting("noise.min_timestep", cause, "Change one of the two.")
    if not (experts and (ratio := model.index.get("boundary_ratio"))):
        return
    boundary = round(ratio * TIMESTEPS)
    for key, idle, other, is_idle in (
        ("noise.max_timestep", "high_noise", "low_noise", noise.max_timestep <= boundary),
        ("noise.min_timestep", "low_noise", "high_noise", noise.min_timestep >= boundary),
    ):
        if is_idle and idle in experts:
            cause = f"{key} leaves the {idle} expert nothing to train: the two meet at {boundary}."
            raise BadSetting(key, cause, f"Widen the range, or set model.expert to {other}.")


def check_guidance(settings: Settings, model: ModelFolder) -> None:
    """Refuse train.guidance for those of a family's models that have lost that input."""
    if not _is_set(settings, "train.guidance"):
        return
    config = model.config(model.spec.components.denoiser)
    if distilled_spec(model, settings.model) or not config.get("guidance_embeds"):
        cause = "train.guidance does nothing, since this model has no guidance input."
        raise BadSetting("train.guidance", cause, "Remove it.")


def check_gpus(settings: Settings, model: ModelFolder) -> None:
    count, split, spec = settings.device.count, settings.device.sequence_split, model.spec
    if count > 1 and settings.train.method == "full" and settings.memory.stream:
        cause = "A full fine-tune on several GPUs is sharded, and cannot be streamed as well."
        raise BadSetting("memory.stream", cause, "Remove memory.stream, or use one GPU.")
    for key in ("adapter.include", "adapter.exclude", "train.text_learning_rate"):
        if count > 1 and settings.train.method == "full" and _is_set(settings, key):
            cause = "A full fine-tune on several GPUs trains the whole denoiser, and nothing else."
            raise BadSetting(key, cause, f"Remove {key}, or use one GPU.")
    if split == 1:
        return
    key = "device.sequence_split"
    if spec.split_heads is None:
        raise BadSetting(key, f"{spec.title} cannot split its tokens across GPUs.", "Remove it.")
    heads = model.config(spec.components.denoiser)[spec.split_heads]
    possible = tuple(n for n in range(1, count + 1) if not (heads % n or count % n))
    for number, what in ((heads, f"attention heads of {spec.title}"), (count, "GPUs")):
        if number % split:
            cause = f"{key} = {split} does not divide the number of {what}, which is {number}."
            raise BadSetting(key, cause, f"With these GPUs it can be {either(possible)}.")


def check_data(settings: Settings, data: TrainingSet) -> None:
    if settings.train.purpose == "motion" and all(example.frames == 1 for example in data.own):
        cause = "Motion is learned from clips, and this run has only stills."
        raise BadSetting("train.purpose", cause, "Add clips, or choose another purpose.")
    if settings.train.method == "embedding" and len(data.triggers) != 1:
        cause = f"An embedding learns one trigger word, and the data has {len(data.triggers)}."
        advice = "Set data.trigger, and give no folder a trigger of its own."
        raise BadSetting("data.trigger", cause, advice)
    if _is_set(settings, "prior.weight") and len(data.own) == len(data.train):
        cause = "prior.weight does nothing without regularisation pictures."
        advice = "Remove it, add a folder with regularisation = true, or set prior.target to model."
        raise BadSetting("prior.weight", cause, advice)


def check_judging(settings: Settings, obstacle: str | None) -> None:
    """Refuse judging that cannot work, and `train.until` in a run with no earlier verdict."""
    if obstacle and settings.judge.rounds:
        raise BadSetting("judge.rounds", obstacle, "Remove judge.rounds.")
    every = steps_between_judgements(settings)
    if settings.train.until == "good" and not 0 < every < (settings.train.steps or 0):
        cause = obstacle or "train.until does nothing in a run that is not judged before its end."
        otherwise = "" if obstacle else ", or set sample.every and judge.rounds"
        raise BadSetting("train.until", cause, f"Remove train.until{otherwise}.")


def check_small_copies(settings: ResolvedSettings) -> None:
    data, key = settings.data, "data.small_resolution"
    if data.small_share and data.small_resolution is None:
        cause = f"data.small_share does nothing without {key}."
        raise BadSetting("data.small_share", cause, f"Remove it, or set {key}.")
    if data.small_resolution and not SMALL_COPY_STEP <= data.small_resolution < data.resolution:
        cause = f"{key} must be {SMALL_COPY_STEP} or more, and lower than data.resolution."
        raise BadSetting(key, cause, f"With {data.resolution} px, use about half, or 0 for off.")


def _check_slider_uses(settings: Settings) -> None:
    for key, run in unused_by_slider(settings).items():
        # Turning one off is harmless, and a run stores that it is not judged.
        if _is_set(settings, key) and attrgetter(key)(settings) not in (0, "none"):
            raise BadSetting(key, f"{key} does nothing for {run}.", "Remove it.")


def _check_needs(settings: Settings) -> None:
    for key, (other, needed) in ONLY_WITH.items():
        if _is_set(settings, key) and attrgetter(other)(settings) not in needed:
            cause = f"{key} does nothing unless {other} is {either(needed)}."
            raise BadSetting(key, cause, f"Remove it, or set {other}.")
    for key, lacking in unmet_needs(settings).items():
        if _is_set(settings, key):
            cause = f"{key} does nothing without {lacking}."
            raise BadSetting(key, cause, f"Remove it, or set {lacking}.")
    optimizer = settings.train.optimizer
    for key in (f"train.{name}" for name in OPTIMIZERS[optimizer].ignores):
        if _is_set(settings, key):
            raise BadSetting(key, f"{key} does nothing with {optimizer}.", "Remove it.")
    for key, reason in OPTIMIZERS[optimizer].refuses.items():
        if _is_set(settings, key):
            cause = f"{key} cannot work with {optimizer}, {reason}."
            raise BadSetting(key, cause, "Remove it, or use another optimizer.")


def _check_rates(settings: Settings) -> None:
    is_prodigy = settings.train.optimizer == "prodigy"
    for key in ("train.learning_rate", "train.text_learning_rate"):
        if is_prodigy and 0 < (attrgetter(key)(settings) or 0) < _LEAST_PRODIGY_FACTOR:
            cause = f"With prodigy {key} is a factor on the rate that it finds, so this would "
            raise BadSetting(key, cause + "train nothing.", "Use 1, or 0.5 for half of that rate.")
    if not is_prodigy and settings.train.text_learning_rate > _LEAST_PRODIGY_FACTOR:
        key = "train.text_learning_rate"
        cause = f"So high a {key} suits only prodigy, and would wreck the encoders."
        raise BadSetting(key, cause, "Use about 5e-5.")


def _check_idle(settings: Settings) -> None:
    every = settings.save.every if settings.validation.every is None else settings.validation.every
    if settings.validation.patience and every == 0 and not settings.validation.every_epochs:
        cause = "validation.patience does nothing in a run that validates only at its end."
        raise BadSetting("validation.patience", cause, "Remove it, or set validation.every.")
    if not any(folder.regularisation for folder in settings.data.folders):
        return
    if settings.train.method == "embedding":
        cause = "An embedding leaves the model as it is, so regularisation pictures do nothing."
        raise BadSetting("data.folders", cause, "Remove their folder.")
    if settings.prior.subject:
        cause = "prior.subject does nothing when there are regularisation pictures."
        raise BadSetting("prior.subject", cause, "Remove it.")


def _check_method(settings: Settings, spec: FamilySpec) -> None:
    train, components = settings.train, spec.components
    lacks = {name: spec.export.fuses and name not in FUSABLE_METHODS for name in ADAPTER_METHODS}
    lacks |= {"embedding": not components.trainable_text, "full": bool(components.experts)}
    if lacks.get(train.method):
        methods = [name for name in lacks if not lacks[name]]
        cause = f"{spec.title} cannot be trained with train.method = {train.method}."
        raise BadSetting("train.method", cause, f"Use {either(tuple(methods))}.")
    if train.method != "full":
        return
    by_tensor = tuple(name for name, facts in OPTIMIZERS.items() if facts.by_tensor)
    for key, possible in (
        ("train.optimizer", by_tensor),
        ("train.precision", ("bf16", "fp32")),
        ("memory.weights", ("full",)),
        ("memory.products", (False,)),
    ):
        if (value := attrgetter(key)(settings)) not in (None, *possible):
            cause = f"A full fine-tune cannot have {key} = {str(value).lower()}."
            raise BadSetting(key, cause, f"Remove it, or set {key} to {either(possible)}.")


def _check_sources(settings: Settings, spec: FamilySpec) -> None:
    source = spec.source if spec.source and spec.source.kind == "before" else None
    for folder in settings.data.folders:
        if folder.before and not source:
            cause = f"{folder.path} has a `before` folder, but {spec.title} cannot edit pictures."
            advice = "Remove `before`, or use FLUX.2 klein, FLUX.1 Kontext or Qwen-Image-Edit."
            raise BadSetting("data.folders", cause, advice)
        if source and not source.optional and not folder.before:
            cause = f"{spec.title} learns from pairs, and {folder.path} has no `before` folder."
            advice = "Name the folder of the pictures before the edit as its `before`."
            raise BadSetting("data.folders", cause, advice)
        if folder.references and not (source and source.takes_several):
            cause = f"{folder.path} has `references`, but {spec.title} takes no further pictures."
            raise BadSetting("data.folders", cause, f"Remove them, or use {_TAKE_SEVERAL}.")
    picture, references = settings.sample.picture, settings.sample.references or ()
    if references and not (picture or any(folder.before for folder in settings.data.folders)):
        cause = "sample.references come after sample.picture, and there is none."
        raise BadSetting("sample.references", cause, "Name the picture that is edited.")
    if picture and not source and not spec.continues_first_frames(settings.model.image_to_video):
        cause = "sample.picture does nothing unless model.image_to_video is true."
        raise BadSetting("sample.picture", cause, "Remove it, or set model.image_to_video.")
    if picture:
        _check_picture("sample.picture", picture, may_be_clip=True)
    for file in references:
        _check_picture("sample.references", file)


def _check_picture(key: str, picture: Path, may_be_clip: bool = False) -> None:
    if not picture.expanduser().is_file():
        cause = f"{key} is {picture}, and there is no such file."
        raise BadSetting(key, cause, "Name a picture, or set it to auto.")
    if not (may_be_clip and is_clip(picture.name)):
        try:
            read_picture(picture.expanduser(), (32, 32))
        except ImpastoError as error:
            raise BadSetting(key, f"{key}: {error.cause}", error.advice, *error.actions) from None


def check_references(spec: FamilySpec, data: TrainingSet) -> None:
    """Refuse numbered before pictures, which only the files show, if the model takes one."""
    several = (each for each in (*data.train, *data.validation) if each.references)
    if not (spec.source and spec.source.takes_several) and (example := next(several, None)):
        names = listed([each.file.name for each in example.references])
        raise BadSetting(
            "data.folders",
            f"{example.file} has further references ({names}), but {spec.title} takes none.",
            f"Keep one before picture for each, or use {_TAKE_SEVERAL}.",
        )


def _is_set(settings: Settings, key: str) -> bool:
    return bool(attrgetter(key)(settings) != attrgetter(key)(Settings()))
