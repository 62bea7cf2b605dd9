"""Tells apart models with the same layers: base, distilled, v-prediction and other relatives."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from impasto.models.folder import VARIANT, ModelFolder
from impasto.models.layouts import layouts
from impasto.models.names import (
    is_plain_klein,
    model_name,
    says_de_distilled,
    says_distilled,
    words,
)
from impasto.models.single_file.recognition import contents_of
from impasto.models.specs import Config, FamilySpec, blueprint_config
from impasto.settings.overrides import BadSetting

DISTILLED = "a distilled model"
# What the index of a few-step model sets. Qwen-Image 2.1 Turbo's lists its steps.
_FEW_STEP_KEYS = ("is_distilled", "sample_sigmas")


@dataclass(frozen=True)
class Derivative:
    """A model that loads as its family's base does, but cannot be trained in the same way."""

    spec: FamilySpec
    what: str = DISTILLED
    # The evidence, if this is only a guess.
    guessed_from: str | None = None

    def refusal(self, subject: object) -> BadSetting:
        base = self.spec.base_model
        by = f", by {self.guessed_from}," if self.guessed_from else ""
        cause = (
            f"{subject} is{by} {self.what}, which Impasto cannot train. "
            f"Its base is {base.title} ({base.name})."
        )
        advice = f"Train on {base.name} or an ordinary fine-tune of it."
        if self.what == DISTILLED:
            advice += " Training a distilled model undoes its distillation."
        if self.guessed_from:
            advice += " If this is an ordinary model, set model.is_base to true."
        return BadSetting("model.source", cause, advice)


def derivative_of(model: ModelFolder, is_base: bool = False) -> Derivative | None:
    """Detect a distilled model or another relative of the base. `is_base` turns guessing off."""
    spec = model.spec
    config = model.config(spec.components.denoiser)
    networks = [model.parts[name] for name in spec.components.denoisers if name in model.parts]
    if relative := next((each.relative for each in networks if each.relative), None):
        return Derivative(spec, relative)
    # A family whose own index sets such a key has no other base.
    usual = blueprint_config(spec, "full", "index")
    marks = (model.index.get(key) for key in _FEW_STEP_KEYS if not usual.get(key))
    # Only a latent consistency model has `time_cond_proj_dim`.
    if any(marks) or config.get("time_cond_proj_dim"):
        return Derivative(spec)
    if is_base or spec.name not in layouts() or model.has_random_weights:
        return None
    files = [network.place for network in networks]
    names = [model_name(place) for place in files or [model.path]]
    for pattern, what in layouts()[spec.name].relative_names.items():
        if any(re.search(pattern, words(name)) for name in names):
            return Derivative(spec, what, "its name")
    evidence = _sign_of_distillation(model, files, names)
    return Derivative(spec, guessed_from=evidence) if evidence else None


def _sign_of_distillation(model: ModelFolder, files: list[Path], names: list[str]) -> str | None:
    if any(map(says_de_distilled, names)):
        return None
    # A klein folder needs no guess: its index says which it is.
    if any(map(says_distilled, names)) or (files and any(map(is_plain_klein, names))):
        return "its name"
    if any(contents_of(file).is_marked_distilled for file in files):
        return "its metadata"
    if model.config("scheduler").get("_class_name") in ("LCMScheduler", "TCDScheduler"):
        return "its scheduler"
    denoiser = model.spec.components.denoiser
    # LTX-2.5's folders keep the distilled model under the usual name, and the base beside it.
    if model.spec.distilled and (base := model.spec.subfolders.get(denoiser)):
        is_ours = files or VARIANT in model.index
        if not is_ours and model.folder_of(denoiser).name != base:
            return f"its lack of a {base} folder"
    if model.spec.name == "flux1" and not model.config("transformer").get("guidance_embeds"):
        return "its lack of a guidance layer"
    return None


def with_named_scheduler(model: ModelFolder, hub_id: str | None = None) -> ModelFolder:
    """Override the scheduler's config with what the model's name implies, such as `vpred`.

    A blueprint has no name, so it goes by the `hub_id` of the model that it stands for.
    """
    layout, file = layouts().get(model.spec.name), model.checkpoint
    is_ours = contents_of(file).variant if file else VARIANT in model.index and not hub_id
    # A diffusion model that Impasto wrote records how it was trained, whatever it is called.
    if layout is None or (is_ours and model.spec.objective == "diffusion"):
        return model
    name, config = words(hub_id or model_name(file or model.path)), model.config("scheduler")
    said: Config = {}
    for pattern, values in layout.scheduler_names.items():
        if re.search(pattern, name):
            said |= {key: value for key, value in values.items() if config.get(key) != value}
    return replace(model, scheduler=model.scheduler | said, is_noise_guessed=bool(said))
