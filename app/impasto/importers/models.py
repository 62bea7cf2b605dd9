"""Finds the model that a config names: in the catalog, at its path, or in the user's library."""

import re
from collections.abc import Sequence
from pathlib import Path

from impasto.importers.conversion import Conversion
from impasto.importers.files import find, is_here, tidy_path
from impasto.importers.section import Section
from impasto.models import library
from impasto.models.lookup import describe_model
from impasto.models.specs import catalog_models, family_spec
from impasto.settings.schema import ModelSettings
from impasto.settings.values import as_list, is_hub_file, is_hub_id
from impasto_system.errors import Refused

# Other names that the trainers use for models in the catalog.
_SAME_MODELS = {
    "runwayml/stable-diffusion-v1-5": "sd15",
    "comfy-org/qwen-image-2.1": "qwen-image-2.1",
    "black-forest-labs/flux-3-image-klein-comfy": "flux3-klein",
    "lightricks/ltx-2.3/ltx-2.3-22b-dev.safetensors": "ltx-2.3",
    "lightricks/ltx-2.5": "ltx-2.5",
    "comfy-org/minimax-h3-image": "minimax-h3-image",
    "comfy-org/minimax-h3": "minimax-h3",
    "lodestones/chroma": "chroma1-hd",
    "calamitousfelicitousness/ideogram-4-bf16-diffusers": "ideogram4",
    "ai-toolkit/wan2.2-t2v-a14b-diffusers-bf16": "wan2.2-t2v-a14b",
    "ai-toolkit/wan2.2-i2v-a14b-diffusers-bf16": "wan2.2-i2v-a14b",
}
# The settings that say what a model's file is.
_DESCRIBING = ("variant", "expert", "low_noise")
_ANY_MODELS_NAME = re.compile(r"(diffusion_pytorch_)?model\.", re.I)
_TRAINING_ADAPTER = re.compile(r"training.?adapter", re.I)
# The file that ai-toolkit takes from a folder or a repository.
_USUAL_LORA = "pytorch_lora_weights.safetensors"
_NOT_FOUND = (
    "Not found on this machine. Correct the path, or add its folder to your model library and "
    "import again."
)


def put_model(section: Section, key: str, default: str = "") -> str:
    """Choose the model, and return its Hugging Face id or its path."""
    written = section.text(key, default)
    is_hub_name = is_hub_id(written) or written.lower() in _SAME_MODELS
    is_on_hub = is_hub_name and not find(written, section.conversion.file)
    if source := written if is_on_hub else locate(section, key):
        section.put("model.source", source, key)
    return source


def put_variant(section: Section, source: str, *keys: str) -> None:
    """Name the variant that the config is for, if the model's file would be taken for another."""
    like = section.conversion.like
    spec, is_file = family_spec(like), is_here(source) and Path(source).is_file()
    if is_file and spec.variant and identify(source) != like:
        section.put("model.variant", spec.full_name, *keys)


def put_parts(section: Section, vae: str, encoders: Sequence[str] = ()) -> None:
    """Choose the files that replace the model's own VAE and text encoders."""
    section.idle(vae, *encoders)
    advice = f"{_NOT_FOUND} Or remove it, and Impasto finds or downloads one."
    if section.text(vae):
        section.put("model.vae", locate(section, vae, advice), vae)
    if keys := list(filter(section.text, encoders)):
        section.put("model.text_encoders", [locate(section, key, advice) for key in keys], *keys)


def put_training_adapter(section: Section, key: str) -> None:
    """Choose a training adapter that is given as a file, a folder, or either on Hugging Face."""
    if not (written := section.text(key)):
        return
    found = find(written, section.conversion.file)
    if not found and (is_hub_id(written) or is_hub_file(written)):
        source = written if is_hub_file(written) else f"{written}/{_USUAL_LORA}"
    else:
        source = str(found / _USUAL_LORA) if found and found.is_dir() else section.path(key)
    section.put("model.training_adapter", source, key)


def put_base_weights(section: Section, key: str, multipliers: str) -> None:
    """Choose the LoRAs that kohya's trainers merge into the model before training."""
    section.idle(key, multipliers)
    given = as_list(section.get(multipliers, []))
    loras, strengths = [], []
    for place, written in enumerate(map(str, as_list(section.get(key, [])))):
        if not (found := find(written, section.conversion.file)):
            section.mark("attention", "Not found on this machine. Correct the path.", key)
        path = str(found or tidy_path(written))
        strength = given[place] if place < len(given) else 1
        # It is how musubi-tuner trains a distilled model.
        if _TRAINING_ADAPTER.search(Path(path).name) and strength in (1, "1", "1.0"):
            section.put("model.training_adapter", path, key, note="Samples are drawn without it.")
        else:
            loras.append(path)
            strengths.append(strength)
    if loras:
        section.put("model.loras", loras, key)
    if loras and given:
        section.put("model.lora_strengths", strengths, multipliers)


def identify(source: str) -> str | None:
    """Return the catalog model with the same architecture as a hub id or a path, or None."""
    if not is_here(source):
        return _catalog_name(source)
    try:
        spec = describe_model(source, ModelSettings()).spec
    except Refused:
        return None
    return next((model.name for model in spec.models if model.variant == spec.variant), None)


def check_model(conversion: Conversion) -> None:
    """Replace a catalog model's hub id with its name. Flag a model that cannot be checked."""
    if (choice := conversion.choices.get("model.source")) is None:
        return
    doubt = f"Or choose the model {conversion.like}, which Impasto downloads."
    if name := _catalog_name(choice.value):
        is_same = catalog_models()[name].hub_id.lower() == choice.value.lower()
        note = "" if is_same else "Impasto downloads its own catalog's release of this model."
        conversion.change("model.source", name, note)
    elif is_here(choice.value):
        try:
            told = {key: conversion.value(f"model.{key}") for key in _DESCRIBING}
            describe_model(choice.value, ModelSettings(**told))
        except Refused as error:
            conversion.mark(choice.sources, "attention", f"{error.cause} {error.advice} {doubt}")
    elif conversion.is_flagged(*choice.sources):
        conversion.mark(choice.sources, "attention", doubt)
    else:
        guess = f"Impasto has not looked at this model, and takes it for one like {conversion.like}"
        conversion.mark(choice.sources, "attention", f"{guess}.")


def _catalog_name(source: str) -> str | None:
    names = {model.hub_id.lower(): name for name, model in catalog_models().items()}
    return (names | _SAME_MODELS).get(source.lower())


def locate(section: Section, key: str, advice: str = _NOT_FOUND) -> str:
    """Find a model file at its path, or else by its name in the model library."""
    written = section.text(key)
    if not written or find(written, section.conversion.file):
        return section.path(key)
    name = Path(tidy_path(written)).name.casefold()
    files = library.files_in(library.library_folders())
    found = [file for file in files if file.name.casefold() == name]
    if len(found) == 1 and not _ANY_MODELS_NAME.match(name):
        section.mark("changed", "It is not at that path. Your library has one of that name.", key)
        return str(found[0])
    section.mark("attention", advice, key)
    return tidy_path(written)
