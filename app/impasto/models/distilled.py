"""Recognises a family's few-step model, and says whether a distilled model can be trained."""

from impasto.models.folder import ModelFolder
from impasto.models.single_file.lineage import DISTILLED, Derivative, derivative_of
from impasto.models.specs import DistilledSpec
from impasto.settings.schema import ModelSettings


def distilled_spec(model: ModelFolder, settings: ModelSettings) -> DistilledSpec | None:
    """Return the spec of the family's few-step model, if this is that one or a fine-tune of it."""
    spec, source = model.spec, (settings.source or "").lower()
    if not spec.distilled:
        return None
    # A plan has only the family's bundled configs, so the catalog has to tell.
    for listed in spec.models:
        if source == listed.hub_id.lower():
            return spec.distilled if listed.is_distilled else None
    config = model.config(spec.components.denoiser)
    if any(config.get(key) for key in spec.distilled.lacks):
        return None
    # Naming an adapter marks a fine-tune whose own name does not give it away.
    if settings.held_adapter and not settings.is_base:
        return spec.distilled
    derivative = derivative_of(model, settings.is_base)
    return spec.distilled if derivative and derivative.what == DISTILLED else None


def training_adapter_for(model: ModelFolder, settings: ModelSettings) -> str | None:
    """Return the training adapter that the user named, or else the one known for this model."""
    if settings.training_adapter:
        return settings.held_adapter
    distilled = distilled_spec(model, settings)
    return distilled.training_adapter if distilled else None


def untrainable(
    derivative: Derivative | None, model: ModelFolder, settings: ModelSettings
) -> Derivative | None:
    """Return the model's `derivative`, unless a training adapter makes it fit for training."""
    is_distilled = derivative and derivative.what == DISTILLED
    return None if is_distilled and training_adapter_for(model, settings) else derivative


def title_of(model: ModelFolder, settings: ModelSettings) -> str:
    """Name the model's family, or its few-step model."""
    distilled = distilled_spec(model, settings)
    return distilled.title if distilled else model.spec.title
