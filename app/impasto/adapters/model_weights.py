"""Opens a model whose weights an adapter is merged into, or extracted from."""

from pathlib import Path

from impasto.models.folder import ModelFolder
from impasto.models.lookup import describe_model, fetch_model, normalise_source
from impasto.models.single_file.reading import open_alone
from impasto.settings.schema import ModelSettings
from impasto_system.errors import Refused
from impasto_system.progress import Reporter


def open_model(source: str) -> ModelFolder:
    """Identify a model, and download no weights."""
    path = Path(source := normalise_source(source))
    return open_alone(path) if path.is_file() else describe_model(source, ModelSettings())


def with_weights(model: ModelFolder, source: str, reporter: Reporter) -> ModelFolder:
    # A single file's separate text encoders and VAE are not needed, so they are not downloaded.
    return model if model.checkpoint else fetch_model(source, reporter, ModelSettings())


def only_denoiser(model: ModelFolder) -> str:
    """Return the denoiser's component, and refuse a model that has several."""
    spec = model.spec
    if model.checkpoint or not spec.components.experts:
        return spec.components.denoiser
    cause = f"{spec.title} has two experts, each with its own adapter."
    raise Refused(cause, "Name the file of the expert that this adapter is for.")
