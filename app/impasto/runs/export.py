"""Writes a checkpoint as a file that ComfyUI applies, and diffusers wherever it can."""

import json
from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from impasto.catalog.families import AdapterForm, family_spec
from impasto.runs.adapter_file import method_of
from impasto.runs.adapter_forms import (
    describe_adapter,
    file_to_write,
    layer_tensors,
    refuse_to_replace,
    write_adapter,
)
from impasto.runs.checkpoints import Arrays, Description, Saved
from impasto.runs.folder import RunFolder
from impasto.runs.full_export import export_denoiser
from impasto.settings.model import Settings
from impasto_common.errors import Refused

_KINDS = {"lora": "LoRA", "dora": "DoRA", "loha": "LoHa", "lokr": "LoKr"}
_EMBEDDING = "embedding."


def export_checkpoint(
    saved: Saved, settings: Settings, path: Path, overwrite: bool = False
) -> None:
    """Writes the files that `exported_files` lists."""
    about = saved.about
    if not all(map(str.isidentifier, about.experts)):
        raise _damaged(saved)
    files = exported_files(path, about.experts)
    for file in files.values():
        refuse_to_replace(file, overwrite)
    if about.method == "full":
        export_denoiser(saved, path)
        return
    weights, form = saved.weights(), family_spec(about.family).export.form
    if not _is_sound(weights, about):
        raise _damaged(saved)
    metadata = _metadata(about, settings)
    for expert, file in files.items():
        if about.method == "embedding":
            tensors = _embedding(weights, about)
        else:
            tensors = _in_form(weights, about, form, f"{expert}/" if expert else "")
        write_adapter(file, tensors, metadata, settings.save.dtype)


def exported_files(path: Path, experts: Sequence[str]) -> dict[str, Path]:
    """By expert. Each has its own file, named after `path`; a model with none has just that."""
    return {name: path.with_stem(f"{path.stem}-{name}") for name in experts} or {"": path}


def diffusers_warning(about: Description) -> str | None:
    """What to tell the user if diffusers does not load this checkpoint's export as it is."""
    if about.method == "embedding" and len(_text_encoders(about)) > 1:
        return (
            "ComfyUI reads this embedding as it is. In diffusers, call load_textual_inversion "
            "twice: with the file's clip_l for the first text encoder, and clip_g for the second."
        )
    return method_warning(about.method, about.family)


def method_warning(method: str, family: str) -> str | None:
    spec = family_spec(family)
    if method not in _KINDS or method in spec.export.diffusers_loads:
        return None
    said = f"ComfyUI applies this {_KINDS[method]}, but diffusers cannot load one for {spec.title}"
    return said + (": it may take it for a LoRA, and draw wrongly." if method == "dora" else ".")


def export_path(run: RunFolder, settings: Settings, saved: Saved, wish: Path | None) -> Path:
    default = run.adapter(adapter_name(run, settings), f"step-{saved.step:06}")
    return default if wish is None else file_to_write(wish, default.name)


def adapter_name(run: RunFolder, settings: Settings) -> str:
    return settings.save.name or run.path.name


def _damaged(saved: Saved) -> Refused:
    cause = f"{saved.path} is damaged: its weights do not match its description."
    return Refused(cause, "Export another checkpoint.")


def _is_sound(weights: Arrays, about: Description) -> bool:
    if about.method == "embedding":
        return f"{_EMBEDDING}clip_l" in weights
    experts = {name.rpartition("/")[0] for name in weights}
    factors: dict[str, set[str]] = defaultdict(set)
    for name in weights:
        layer, _, factor = name.rpartition(".")
        factors[layer].add(factor)
    return (
        experts == set(about.experts or [""])
        and all(layer.rpartition("/")[2] in about.export_names for layer in factors)
        and all(map(method_of, factors.values()))
        and all(value.ndim >= 2 and value.size for value in weights.values())
        and 0 < about.rank < 2**32
        and 0 < about.alpha < 2**32
    )


def _in_form(weights: Arrays, about: Description, form: AdapterForm, prefix: str) -> Arrays:
    layers: dict[str, Arrays] = defaultdict(dict)
    for name, value in weights.items():
        if name.startswith(prefix):
            layer, _, factor = name.removeprefix(prefix).rpartition(".")
            layers[layer][factor] = value
    tensors: Arrays = {}
    for layer, factors in layers.items():
        tensors |= layer_tensors(about.export_names[layer], factors, about.rank, about.alpha, form)
    return tensors


def _embedding(weights: Arrays, about: Description) -> Arrays:
    vectors = {name.removeprefix(_EMBEDDING): value for name, value in weights.items()}
    if len(vectors) > 1:
        return vectors
    # diffusers takes a lone tensor's name for the word, and ComfyUI the file's name.
    return {next(iter(about.triggers), "emb_params"): vectors["clip_l"]}


def _text_encoders(about: Description) -> list[str]:
    return [name for name in family_spec(about.family).components.text if "encoder" in name]


def _metadata(about: Description, settings: Settings) -> dict[str, str]:
    """Adapters get shared, so this names no folder of the user's and no caption."""
    side, source = settings.data.resolution, settings.model.source or ""
    values = describe_adapter(about.family, about.method, about.rank, about.alpha) | {
        "modelspec.title": settings.save.name,
        "modelspec.date": datetime.now(UTC).isoformat(timespec="seconds"),
        "modelspec.resolution": f"{side}x{side}",
        "modelspec.prediction_type": about.prediction if about.prediction != "flow" else None,
        "ss_sd_model_name": None if Path(source).is_absolute() else source,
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
