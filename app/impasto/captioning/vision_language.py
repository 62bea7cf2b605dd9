"""Finds the files of a vision-language model that transformers runs, or downloads them."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from impasto.captioning.encoders import ENCODER, open_encoder
from impasto.captioning.models import (
    DamagedModel,
    WrongModel,
    known_encoders,
    known_models,
    read_config,
)
from impasto.models.folder import SMALL_FILES, check_vocabulary, choose_weights
from impasto.models.single_file.vocabularies import TOKENIZER, with_vocabulary
from impasto.models.tensors import StoredTensor, locate_weights, read_header
from impasto_system.errors import Refused
from impasto_system.progress import Reporter

# By `model_type` in config.json. JoyCaption is a LLaVA, and SmolVLM an Idefics3.
QWEN_TYPES = "qwen3_vl", "qwen2_5_vl"
LARGE_TYPES = *QWEN_TYPES, "llava"
MODEL_TYPES = *LARGE_TYPES, "idefics3"
_PROCESSOR_CONFIGS = {"preprocessor_config.json", "processor_config.json"}


class VisionLanguageFiles(NamedTuple):
    config: dict[str, Any]
    tensors: Mapping[str, StoredTensor]
    # Holds the tokenizer, and but for Qwen's models the processor.
    folder: Path


def find_vision_language_model(name: str, reporter: Reporter) -> VisionLanguageFiles:
    """Find a model by a name from `known_models`, a folder, an encoder or a Hugging Face id."""
    known, path = known_models("prose").get(name), Path(name).expanduser().absolute()
    if known or not path.exists():
        from impasto.models.hub.pinned import fetch_pinned

        hub_id = known.hub_id if known else name
        return _in_folder(fetch_pinned(hub_id, lambda names: _needed(hub_id, names), reporter))
    if (encoder := open_encoder(path)) is None:
        return _in_folder(path if path.is_dir() else path.parent)
    config = encoder.config(ENCODER)
    config["tie_word_embeddings"] = known_encoders()[encoder.spec.name].has_tied_head
    vocabulary = with_vocabulary(encoder, None).folder_of(TOKENIZER)
    return VisionLanguageFiles(config, encoder.tensors(ENCODER), vocabulary)


def _in_folder(folder: Path) -> VisionLanguageFiles:
    config = read_config(folder)
    if (found := config.get("model_type")) not in MODEL_TYPES:
        raise WrongModel(folder, "prose", f"its config.json says {found}")
    if "quantization_config" in config:
        raise Refused(
            f"{folder} is quantized in a way that Impasto does not read.",
            "Use the 16-bit model, which is quantized as it loads if the card needs that.",
        )
    names = _needed(folder, [file.name for file in folder.iterdir() if file.is_file()])
    check_vocabulary(folder)
    weights = [folder / name for name in names if name.endswith(".safetensors")]
    if damaged := [file for file in weights if not read_header(file).is_whole]:
        raise DamagedModel(damaged[0])
    return VisionLanguageFiles(config, locate_weights(weights), folder)


def _needed(source: Path | str, names: Collection[str]) -> list[str]:
    """Choose the model's files. The weights come last, so whole weights mean a whole download."""
    weights = choose_weights(names)
    if not (weights and weights.is_safetensors):
        raise WrongModel(source, "prose", "it has no complete set of .safetensors weights")
    if _PROCESSOR_CONFIGS.isdisjoint(names):
        raise WrongModel(source, "prose", "it has no preprocessor_config.json")
    small = (name for name in names if "/" not in name and name.endswith(SMALL_FILES))
    return [*sorted(small, key=_PROCESSOR_CONFIGS.__contains__), *weights.files]


def is_downloaded(hub_id: str) -> bool:
    from impasto.models.hub.pinned import cached_snapshot

    return cached_snapshot(hub_id, lambda names: _needed(hub_id, names)) is not None
