"""Which settings take effect, given the model and the other settings."""

from operator import attrgetter
from pathlib import Path

from impasto.adapters.shapes import ADAPTER_METHODS
from impasto.adapters.targets import extra_weights
from impasto.models.names import FILE_ENDINGS
from impasto.models.specs import FamilySpec
from impasto.planning.optimizers import OPTIMIZERS
from impasto.settings.schema import Settings

_FLOW_SETTINGS = ("noise.distribution", "noise.shift", "noise.logit_mean", "noise.logit_std")
_JUDGE_PROMPTS = ("judge.subject_prompts", "judge.scene_prompts", "judge.stranger_prompts")
SNR_SETTINGS = ("model.zero_terminal_snr", "noise.min_snr_gamma", "noise.debiased")
_ADAPTERS = "train.method", (*ADAPTER_METHODS, "slider")
_HUBER = "loss.function", ("huber", "smooth_l1")
_UP_AND_DOWN = "train.method", tuple(m for m in _ADAPTERS[1] if m not in ("loha", "lokr"))
_NOT_EMBEDDING = "train.method", (*_ADAPTERS[1], "full")
_NOT_FULL = "train.method", (*ADAPTER_METHODS, "slider", "embedding")
_SLIDER_PROMPTS = ("slider.less", "slider.more", "slider.neutral", "slider.guidance")
# A slider has no subject to name, to judge or to keep from others, and edits no picture.
_NOT_FOR_SLIDERS = (
    *("train.purpose", "train.until", "train.text_learning_rate", "prior.target", "prior.weight"),
    *("judge.rounds", "judge.model", *_JUDGE_PROMPTS, "sample.picture", "sample.references"),
)
# Settings that take effect only when another setting has one of these values.
ONLY_WITH: dict[str, tuple[str, tuple[object, ...]]] = {
    "noise.logit_mean": ("noise.distribution", ("logit_normal",)),
    "noise.logit_std": ("noise.distribution", ("logit_normal",)),
    "loss.huber_c": _HUBER,
    "loss.huber_schedule": _HUBER,
    "loss.huber_scale": ("loss.huber_schedule", ("exponential", "constant")),
    "train.cycles": ("train.schedule", ("cosine_restarts",)),
    "train.min_rate_ratio": (
        "train.schedule",
        ("linear", "cosine", "cosine_restarts", "polynomial"),
    ),
    "train.power": ("train.schedule", ("polynomial",)),
    "adapter.layers": _ADAPTERS,
    "adapter.include": _NOT_EMBEDDING,
    "adapter.exclude": _NOT_EMBEDDING,
    "adapter.start": _ADAPTERS,
    "adapter.conv_rank": _ADAPTERS,
    "adapter.extra_layers": _ADAPTERS,
    "adapter.dropout": _UP_AND_DOWN,
    "adapter.rank_dropout": _ADAPTERS,
    "adapter.module_dropout": _ADAPTERS,
    "adapter.max_norm": _ADAPTERS,
    "adapter.loraplus_ratio": _UP_AND_DOWN,
    "adapter.text_loraplus_ratio": _UP_AND_DOWN,
    "adapter.block_rates": _ADAPTERS,
    "adapter.factor": ("train.method", ("lokr",)),
    "embedding.tokens": ("train.method", ("embedding",)),
    "embedding.start": ("train.method", ("embedding",)),
    **dict.fromkeys((*_SLIDER_PROMPTS, "slider.strengths"), ("train.method", ("slider",))),
    "prior.target": _ADAPTERS,
    "prior.subject": ("prior.target", ("model",)),
    "train.text_learning_rate": _NOT_EMBEDDING,
    "train.ema": _NOT_FULL,
    "save.dtype": _NOT_FULL,
}
# Settings that take effect only when another setting is not zero.
_REFINES = {
    "adapter.conv_alpha": "adapter.conv_rank",
    "adapter.text_loraplus_ratio": "train.text_learning_rate",
    "noise.random_offset": "noise.offset",
    "noise.adaptive_offset": "noise.offset",
    "noise.pyramid_discount": "noise.pyramid_levels",
    "noise.random_perturbation": "noise.perturbation",
}
# These are unused too, but never refused, since every run's config holds them.
_ALWAYS_STORED = {"adapter.rank": _ADAPTERS, "adapter.alpha": _ADAPTERS}


def keys_of_other_models(spec: FamilySpec) -> list[str]:
    """List the settings that this family does not have."""
    components, source = spec.components, spec.source
    applies = {
        ("model.prediction", *SNR_SETTINGS): spec.objective == "diffusion",
        _FLOW_SETTINGS: spec.objective == "flow",
        ("sample.prompts", "sample.negative", "sample.guidance", *_JUDGE_PROMPTS): components.text,
        ("data.caption_dropout", "data.shuffle_tags", "data.tag_dropout"): components.text,
        _SLIDER_PROMPTS: components.text,
        ("train.text_learning_rate",): components.trainable_text,
        ("adapter.conv_rank",): components.denoiser == "unet",
        ("adapter.extra_layers",): extra_weights(spec),
        # A family has these two if its recipe names them.
        ("model.clip_skip",): "clip_skip" in spec.recipe.get("model", {}),
        ("train.guidance",): "guidance" in spec.recipe["train"],
        ("data.frames", "data.fps", "sample.frames"): spec.frame_step,
        ("sample.picture",): source,
        ("sample.references",): source and source.takes_several,
        ("train.expert_turn",): len(components.experts) > 1,
        ("noise.low_noise_shift",): "low_noise" in components.experts,
        ("model.image_to_video",): source and source.kind == "first_frame" and source.optional,
    }
    return [key for keys, holds in applies.items() if not holds for key in keys]


def unmet_needs(settings: Settings) -> dict[str, str]:
    """Name, by key, what a setting needs to be turned on in order to take effect."""
    data = settings.data
    needs = {key: other for key, other in _REFINES.items() if not attrgetter(other)(settings)}
    if not any(each.varies_tags for each in (data, *map(data.for_folder, data.folders))):
        needs["data.keep_tags"] = needs["data.tag_orders"] = "data.shuffle_tags or data.tag_dropout"
    return needs


def unused_by_slider(settings: Settings) -> dict[str, str]:
    """Name, by key, the kind of slider that a setting does nothing for, if this run is one."""
    if settings.train.method != "slider":
        return {}
    unused = dict.fromkeys(_NOT_FOR_SLIDERS, "a slider")
    if not settings.data.folders:
        keys = [
            f"data.{name}" for name, _ in settings.data if name not in ("folders", "resolution")
        ]
        unused |= dict.fromkeys([*keys, "validation.pictures"], "a slider without pictures")
    elif any(folder.before for folder in settings.data.folders):
        unused |= dict.fromkeys(_SLIDER_PROMPTS, "a slider that learns from pairs")
    return unused


def unused_settings(settings: Settings, spec: FamilySpec | None) -> dict[str, str]:
    """Say, by key, why each setting that has no effect on this run has none.

    `settings` should include the family's recipe. Without a `spec`, any model's settings apply.
    """
    optimizer = settings.train.optimizer
    unused = {
        key: f"It needs {other} to be {either(needed)}."
        for key, (other, needed) in (ONLY_WITH | _ALWAYS_STORED).items()
        if attrgetter(other)(settings) not in needed
    }
    unused |= {key: f"It needs {needed}." for key, needed in unmet_needs(settings).items()}
    for name in OPTIMIZERS[optimizer].ignores:
        unused[f"train.{name}"] = f"It does nothing with {optimizer}."
    for key, reason in OPTIMIZERS[optimizer].refuses.items():
        unused[key] = f"It cannot work with {optimizer}, {reason}."
    has_priors = any(folder.regularisation for folder in settings.data.folders)
    if not has_priors and settings.prior.target != "model":
        unused["prior.weight"] = "It needs regularisation pictures, or prior.target to be model."
    if not settings.model.loras:
        unused["model.lora_strengths"] = "It needs model.loras."
    unused |= {
        key: f"It does nothing for {run}." for key, run in unused_by_slider(settings).items()
    }
    if spec:
        keys = [*keys_of_other_models(spec), *_keys_of_missing_parts(settings, spec)]
        unused |= dict.fromkeys(keys, f"It does not apply to {spec.title}.")
        if Path(settings.model.source or "").suffix.lower() not in FILE_ENDINGS:
            for key in ("model.tokenizer", "model.low_noise", "model.variant"):
                unused.setdefault(key, "It is for a model that is given as a file.")
    return unused


def either(values: tuple[object, ...]) -> str:
    *most, last = (str(value).lower() for value in values)
    return f"{', '.join(most)} or {last}" if most else last


def _keys_of_missing_parts(settings: Settings, spec: FamilySpec) -> list[str]:
    """List the settings that the model's reader refuses, or that need what the model lacks."""
    components, edits = spec.components, spec.source and spec.source.kind == "before"
    applies = {
        "train.guidance": not any(
            each.is_distilled and settings.model.source in (each.name, each.hub_id)
            for each in spec.models
        ),
        "model.vae": components.autoencoder,
        "memory.vae_on_cpu": components.autoencoder,
        "model.text_encoders": components.text,
        # A file of Wan 2.2's expert is taken for Wan 2.1 until these say otherwise.
        "model.expert": spec.frame_step,
        "model.low_noise": spec.frame_step,
        "device.sequence_split": spec.split_heads,
        "sample.references": spec.source and spec.source.takes_several,
        "sample.picture": edits or spec.continues_first_frames(settings.model.image_to_video),
    }
    return [key for key, holds in applies.items() if not holds]
