"""A family's real architecture with random weights, for benchmarks and tests."""

import json
import shutil
from pathlib import Path
from typing import Any

from impasto.models.folder import INDEX, RANDOM_WEIGHTS, VARIANT, ModelFolder
from impasto.models.specs import FamilySpec, overlay
from impasto_resources import VOCABULARIES

_CONFIG_FILES = {"index": INDEX, "scheduler": "scheduler/scheduler_config.json"}


def write_random_model(spec: FamilySpec, size: str, folder: Path) -> ModelFolder:
    """Write configs and vocabularies alone: the engine draws the weights as it loads them."""
    for configs in spec.config_folders:
        _copy(configs, folder)
    _amend(folder / INDEX, {RANDOM_WEIGHTS: True, VARIANT: spec.full_name})
    changes = overlay(spec.blueprint, {} if size == "full" else spec.sizes[size])
    for part, values in changes.items():
        _amend(folder / _CONFIG_FILES.get(part, f"{part}/config.json"), values)
    for expert in set(spec.components.experts.values()) - {spec.components.denoiser}:
        _copy(folder / spec.components.denoiser, folder / expert)
    model = ModelFolder.open(folder)
    for component in spec.components.text:
        kind, is_tokenizer, _ = model.class_of(component)[1].partition("Tokenizer")
        if is_tokenizer:
            _copy(VOCABULARIES / kind.lower(), folder / component)
    return model


def _copy(source: Path, folder: Path) -> None:
    shutil.copytree(source, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)


def _amend(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(overlay(json.loads(path.read_bytes()), values), indent=2))
