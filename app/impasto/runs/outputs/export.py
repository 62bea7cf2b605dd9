"""Writes a checkpoint as a file that ComfyUI applies, and diffusers wherever it can."""

import contextlib
from collections import defaultdict
from datetime import UTC, datetime
from pathlib import Path

from impasto.adapters.metadata import title_entries
from impasto.adapters.reading import method_of
from impasto.adapters.writing import (
    KINDS,
    describe_adapter,
    describe_triggers,
    exported_files,
    file_to_write,
    holds_adapter,
    layer_tensors,
    write_adapter,
)
from impasto.models.specs import AdapterForm, family_spec
from impasto.models.tensors import Arrays
from impasto.runs.checkpoints import Checkpoint, CheckpointMetadata
from impasto.runs.folder import RunFolder
from impasto.runs.outputs.full_export import export_denoiser, fine_tune_warning
from impasto.settings.config_file import read_config
from impasto.settings.schema import Settings
from impasto_system.errors import Refused
from impasto_system.files import refuse_to_replace

_OTHER_KINDS = {"full": "fine-tune", "embedding": "embedding"}
_EMBEDDING = "embedding."


def export_checkpoint(
    saved: Checkpoint, settings: Settings, path: Path, overwrite: bool = False
) -> None:
    """Write the files that `exported_files` lists.

    Without `overwrite`, the only file that is replaced is an export of the same weights in the
    run's own folder.
    """
    about, run = saved.about, RunFolder(saved.path.parent.parent)
    if not all(map(str.isidentifier, about.experts)):
        raise _damaged(saved)
    spec, private_names = family_spec(about.family), _private_names(run, settings)
    description = f"{spec.title} {KINDS.get(about.method) or _OTHER_KINDS[about.method]}"
    if about.method == "full":
        export_denoiser(saved, path, title_entries(path, private_names, description), overwrite)
        return
    weights = saved.weights()
    if not _is_sound(weights, about):
        raise _damaged(saved)
    contents = {
        file: _embedding(weights, about)
        if about.method == "embedding"
        else _in_form(weights, about, spec.export.form, f"{expert}/" if expert else "")
        for expert, file in exported_files(path, about.experts).items()
    }
    in_run = path.parent.resolve() == run.path.resolve()
    for file, tensors in contents.items():
        may_replace = overwrite or (in_run and holds_adapter(file, tensors))
        refuse_to_replace(file, may_replace, inputs=[Path(settings.model.source or "")])
    metadata = _metadata(about, settings)
    for file, tensors in contents.items():
        titles = title_entries(file, private_names, description)
        write_adapter(file, tensors, metadata | titles, settings.save.dtype)


def export_warning(saved: Checkpoint, settings: Settings, path: Path) -> str | None:
    """Say what the user has to know about the export that was written to `path`, if anything."""
    if saved.about.method == "full":
        return fine_tune_warning(RunFolder(saved.path.parent.parent), settings, path)
    return diffusers_warning(saved.about)


def diffusers_warning(about: CheckpointMetadata) -> str | None:
    """What to tell the user if diffusers does not load this checkpoint's export as it is."""
    if about.method == "embedding" and len(_text_encoders(about)) > 1:
        return (
            "ComfyUI reads this embedding as it is. In diffusers, call load_textual_inversion "
            "twice: with the file's clip_l for the first text encoder, and clip_g for the second."
        )
    return method_warning(about.method, about.family)


def method_warning(method: str, family: str) -> str | None:
    spec = family_spec(family)
    if method not in KINDS or method in spec.export.diffusers_loads:
        return None
    said = f"ComfyUI applies this {KINDS[method]}, but diffusers cannot load one for {spec.title}"
    return said + (": it may take it for a LoRA, and draw wrongly." if method == "dora" else ".")


def export_path(run: RunFolder, settings: Settings, saved: Checkpoint, wish: Path | None) -> Path:
    default = run.adapter(adapter_name(run, settings), f"step-{saved.step:06}")
    return default if wish is None else file_to_write(wish, default.name)


def adapter_name(run: RunFolder, settings: Settings) -> str:
    return settings.save.name or run.path.name


def _private_names(run: RunFolder, settings: Settings) -> list[str]:
    """List the names that come from the user's folders, as the run's does unless it was chosen."""
    names = [folder.path.name for folder in settings.data.folders]
    with contextlib.suppress(Refused):
        if read_config(run.choices).get("save", {}).get("name"):
            return names
    return [*names, adapter_name(run, settings)]


def _damaged(saved: Checkpoint) -> Refused:
    cause = f"{saved.path} is damaged: its weights do not match its description."
    return Refused(cause, "Export another checkpoint.")


def _is_sound(weights: Arrays, about: CheckpointMetadata) -> bool:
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


def _in_form(weights: Arrays, about: CheckpointMetadata, form: AdapterForm, prefix: str) -> Arrays:
    layers: dict[str, Arrays] = defaultdict(dict)
    for name, value in weights.items():
        if name.startswith(prefix):
            layer, _, factor = name.removeprefix(prefix).rpartition(".")
            layers[layer][factor] = value
    tensors: Arrays = {}
    for layer, factors in layers.items():
        tensors |= layer_tensors(about.export_names[layer], factors, about.rank, about.alpha, form)
    return tensors


def _embedding(weights: Arrays, about: CheckpointMetadata) -> Arrays:
    vectors = {name.removeprefix(_EMBEDDING): value for name, value in weights.items()}
    if len(vectors) > 1:
        return vectors
    # diffusers takes a lone tensor's name for the word, and ComfyUI the file's name.
    return {next(iter(about.triggers), "emb_params"): vectors["clip_l"]}


def _text_encoders(about: CheckpointMetadata) -> list[str]:
    return [name for name in family_spec(about.family).components.text if "encoder" in name]


def _metadata(about: CheckpointMetadata, settings: Settings) -> dict[str, str]:
    """Adapters get shared, so this names no folder of the user's and no caption."""
    side, source = settings.data.resolution, settings.model.source or ""
    values = describe_adapter(about.family, about.method, about.rank, about.alpha) | {
        "modelspec.date": datetime.now(UTC).isoformat(timespec="seconds"),
        "modelspec.resolution": f"{side}x{side}",
        "modelspec.prediction_type": about.prediction if about.prediction != "flow" else None,
        "ss_sd_model_name": None if Path(source).is_absolute() else source,
        "ss_v2": False,
        "ss_resolution": f"({side}, {side})",
        "ss_learning_rate": settings.train.learning_rate,
        "ss_steps": about.step,
        "ss_num_train_images": about.pictures,
    }
    values |= describe_triggers(about.triggers)
    return {key: str(value) for key, value in values.items() if value is not None}
