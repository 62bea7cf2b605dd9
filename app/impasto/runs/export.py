"""Writes a checkpoint as a LoRA file that ComfyUI and diffusers both load."""

import hashlib
import json
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import safetensors.numpy

from impasto import __version__
from impasto.catalog.families import AdapterForm, family_spec
from impasto.runs.checkpoints import Arrays, Description, Saved, best_of, list_checkpoints
from impasto.runs.folder import RunFolder
from impasto.settings.model import Settings
from impasto_common.errors import Refused
from impasto_common.files import write_atomically


def export_checkpoint(
    saved: Saved, settings: Settings, path: Path, overwrite: bool = False
) -> None:
    if path.exists() and not overwrite:
        raise Refused(
            f"{path} already exists.", "Choose another name, or replace it with --overwrite."
        )
    form = family_spec(saved.about.family).export.form
    tensors = _in_form(saved.weights(), saved.about, form)
    # Values past fp16's range would become infinite, so such a file stays in fp32.
    largest = max(float(np.abs(tensor).max()) for tensor in tensors.values())
    if settings.save.dtype == "fp16" and largest < float(np.finfo(np.float16).max):
        tensors = {key: t.astype(np.float16) if t.ndim else t for key, t in tensors.items()}
    metadata = _metadata(saved.about, settings, form) | _hashes(tensors)
    write_atomically(path, safetensors.numpy.save(tensors, metadata))


def export_results(run: RunFolder, settings: Settings) -> None:
    """The last checkpoint and the best one, side by side in the run folder."""
    checkpoints = list_checkpoints(run)
    name = adapter_name(run, settings)
    if best := best_of(checkpoints):
        export_checkpoint(best, settings, run.adapter(name, "best"), overwrite=True)
    if checkpoints:
        export_checkpoint(checkpoints[-1], settings, run.adapter(name), overwrite=True)


def export_path(run: RunFolder, settings: Settings, saved: Saved, wish: Path | None) -> Path:
    """`wish` names a file if it ends in .safetensors, and otherwise a folder."""
    default = run.adapter(adapter_name(run, settings), f"step-{saved.step:06}")
    if wish is None:
        return default
    wish = wish.expanduser().absolute()
    return wish if wish.suffix.lower() == ".safetensors" else wish / default.name


def adapter_name(run: RunFolder, settings: Settings) -> str:
    return settings.save.name or run.path.name


def _in_form(weights: Arrays, about: Description, form: AdapterForm) -> Arrays:
    tensors: Arrays = {}
    for layer, name in about.export_names.items():
        down, up = weights[f"{layer}.down"], weights[f"{layer}.up"]
        if form == "kohya":
            key = "lora_" + name.replace(".", "_")
            tensors[f"{key}.lora_down.weight"] = down
            tensors[f"{key}.lora_up.weight"] = up
            tensors[f"{key}.alpha"] = np.array(about.alpha, np.float32)
        else:
            # Loaders disagree about alpha in this form, so it is multiplied in.
            tensors[f"{name}.lora_A.weight"] = down
            tensors[f"{name}.lora_B.weight"] = up * np.float32(about.alpha / about.rank)
    return tensors


def _metadata(about: Description, settings: Settings, form: AdapterForm) -> dict[str, str]:
    """Adapters get shared, so this names no folder of the user's and no caption."""
    export = family_spec(about.family).export
    side, source = settings.data.resolution, settings.model.source or ""
    values = {
        "format": "pt",
        "impasto_version": __version__,
        "modelspec.sai_model_spec": "1.0.0",
        "modelspec.architecture": f"{export.architecture}/lora",
        "modelspec.implementation": export.implementation,
        "modelspec.title": settings.save.name,
        "modelspec.date": datetime.now(UTC).isoformat(timespec="seconds"),
        "modelspec.resolution": f"{side}x{side}",
        "modelspec.prediction_type": about.prediction if about.prediction != "flow" else None,
        "ss_base_model_version": export.base_version,
        "ss_sd_model_name": None if Path(source).is_absolute() else source,
        "ss_network_module": "networks.lora",
        "ss_network_dim": about.rank,
        "ss_network_alpha": about.alpha if form == "kohya" else about.rank,
        "ss_v2": False,
        "ss_output_name": settings.save.name,
        "ss_resolution": f"({side}, {side})",
        "ss_learning_rate": settings.train.learning_rate,
        "ss_steps": about.step,
        "ss_num_train_images": about.pictures,
    }
    if about.triggers:
        values["modelspec.trigger_phrase"] = ", ".join(about.triggers)
        values["ss_tag_frequency"] = json.dumps({f"1_{w}": {w: 1} for w in about.triggers})
    return {key: str(value) for key, value in values.items() if value is not None}


def _hashes(tensors: Arrays) -> dict[str, str]:
    content = memoryview(safetensors.numpy.save(tensors))
    digest = hashlib.sha256(content[8 + int.from_bytes(content[:8], "little") :]).hexdigest()
    return {"modelspec.hash_sha256": f"0x{digest}", "sshs_model_hash": digest}
