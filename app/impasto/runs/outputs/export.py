"""Exports a checkpoint as a file that ComfyUI loads, and diffusers too where it can."""

import json
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path

from impasto.adapters.fused import as_written
from impasto.adapters.metadata import (
    KINDS,
    credit_entries,
    describe_adapter,
    describe_family,
    describe_triggers,
    title_entries,
)
from impasto.adapters.shapes import by_layer, method_of, scaled_by
from impasto.adapters.slider_tag import SLIDER_ENTRIES
from impasto.adapters.targets import rank_and_alpha
from impasto.adapters.writing import (
    exported_files,
    file_to_write,
    holds_adapter,
    layer_tensors,
    write_adapter,
)
from impasto.models.public_names import hub_id_of
from impasto.models.specs import family_spec
from impasto.models.tensors import Arrays
from impasto.runs.checkpoints import Checkpoint, CheckpointMetadata
from impasto.runs.folder import RunFolder
from impasto.runs.outputs.full_export import export_denoiser, fine_tune_warning
from impasto.settings.config_file import read_config
from impasto.settings.schema import Settings
from impasto_system.errors import Refused
from impasto_system.files import refuse_to_replace

NOUNS = KINDS | {"full": "fine-tune", "embedding": "embedding"}
_EMBEDDING = "embedding."


def export_checkpoint(
    checkpoint: Checkpoint,
    settings: Settings,
    path: Path,
    overwrite: bool = False,
    published: Mapping[str, str] | None = None,
) -> None:
    """Write the files that `exported_files` lists.

    Without `overwrite`, the only file that is replaced is an export of the same weights in the
    run's own folder. `published` has the entries that the user has approved for sharing. They
    take the place of the run's triggers and base model, and the file's name counts as public.
    """
    metadata, run = checkpoint.metadata, RunFolder(checkpoint.path.parent.parent)
    private = private_names(run, settings) if published is None else []
    told = _origin(metadata, settings) if published is None else dict(published)
    description = f"{family_spec(metadata.family).title} {NOUNS[metadata.method]}"
    if metadata.method == "full":
        titles = title_entries(path, private, description) | dict(published or {})
        export_denoiser(checkpoint, path, titles, overwrite)
        return
    weights = checkpoint.weights()
    if not _is_sound(weights, metadata):
        cause = f"{checkpoint.path} is damaged: its weights do not match its description."
        raise Refused(cause, "Export another checkpoint.")
    files = exported_files(path, metadata.experts)
    contents = {file: _tensors(weights, metadata, expert) for expert, file in files.items()}
    in_run = path.parent.resolve() == run.path.resolve()
    for file, tensors in contents.items():
        may_replace = overwrite or (in_run and holds_adapter(file, tensors))
        refuse_to_replace(file, may_replace, inputs=[Path(settings.model.source or "")])
    for file, tensors in contents.items():
        header = _header(metadata, settings) | title_entries(file, private, description) | told
        write_adapter(file, tensors, header, settings.save.dtype)


def export_warning(checkpoint: Checkpoint, settings: Settings, path: Path) -> str | None:
    """Say what the user has to know about the export that was written to `path`, if anything."""
    if checkpoint.metadata.method == "full":
        return fine_tune_warning(RunFolder(checkpoint.path.parent.parent), settings, path)
    return diffusers_warning(checkpoint.metadata)


def diffusers_warning(metadata: CheckpointMetadata) -> str | None:
    """Warn if diffusers does not load this checkpoint's export as it is."""
    encoders = family_spec(metadata.family).components.trainable_text
    if metadata.method == "embedding" and len(encoders) > 1:
        return (
            "ComfyUI reads this embedding as it is. In diffusers, call load_textual_inversion "
            "twice: with the file's clip_l for the first text encoder, and clip_g for the second."
        )
    return method_warning(metadata.method, metadata.family)


def method_warning(method: str, family: str) -> str | None:
    """Warn if diffusers does not load that kind of adapter for the family."""
    spec = family_spec(family)
    if method not in KINDS or method in spec.export.diffusers_loads:
        return None
    said = f"ComfyUI applies this {KINDS[method]}, but diffusers cannot load one for {spec.title}"
    return said + (": it may take it for a LoRA, and draw wrongly." if method == "dora" else ".")


def export_path(
    run: RunFolder, settings: Settings, checkpoint: Checkpoint, wish: Path | None
) -> Path:
    default = run.adapter(adapter_name(run, settings), f"step-{checkpoint.step:06}")
    return default if wish is None else file_to_write(wish, default.name)


def adapter_name(run: RunFolder, settings: Settings) -> str:
    return settings.save.name or run.path.name


def private_names(run: RunFolder, settings: Settings) -> list[str]:
    """List the names to keep out of metadata: the folders', and the run's unless user-chosen."""
    names = [folder.path.name for folder in settings.data.folders]
    try:
        is_chosen = bool(read_config(run.choices).get("save", {}).get("name"))
    except Refused:
        is_chosen = False
    return names if is_chosen else [*names, adapter_name(run, settings)]


def _is_sound(weights: Arrays, metadata: CheckpointMetadata) -> bool:
    # Expert names go into file names, so they must not hold path characters.
    if not all(map(str.isidentifier, metadata.experts)):
        return False
    if metadata.method == "embedding":
        return f"{_EMBEDDING}clip_l" in weights
    layers = by_layer(weights)
    return (
        {layer.rpartition("/")[0] for layer in layers} == set(metadata.experts or [""])
        and all(layer.rpartition("/")[2] in metadata.export_names for layer in layers)
        and all(map(method_of, layers.values()))
        and all(value.ndim >= 2 and value.size for value in weights.values())
        and 0 < metadata.rank < 2**32
        and 0 < metadata.alpha < 2**32
        and all(0 < size < 2**32 for size in (metadata.conv_rank or 1, metadata.conv_alpha or 1))
    )


def _tensors(weights: Arrays, metadata: CheckpointMetadata, expert: str) -> Arrays:
    """Return the tensors of one expert's file, or of the only file."""
    if metadata.method == "embedding":
        vectors = {name.removeprefix(_EMBEDDING): value for name, value in weights.items()}
        # diffusers takes the trigger word from a lone tensor's name, and ComfyUI from the file's.
        word = next(iter(metadata.triggers), "emb_params")
        return vectors if len(vectors) > 1 else {word: vectors["clip_l"]}
    spec, layers, ranks = family_spec(metadata.family), {}, {}
    for path, factors in by_layer(weights).items():
        owner, _, layer = path.rpartition("/")
        if owner == expert:
            name = metadata.export_names[layer]
            ranks[name], alpha = rank_and_alpha(layer, metadata)
            # Every layer is stored with the same alpha, since diffusers uses one for a whole UNet.
            layers[name] = scaled_by(factors, alpha / metadata.alpha)
    tensors: Arrays = {}
    for name, factors in as_written(layers, spec).items():
        rank = ranks.get(name, metadata.rank)
        tensors |= layer_tensors(name, factors, rank, metadata.alpha, spec.export.form)
    return tensors


def _origin(metadata: CheckpointMetadata, settings: Settings) -> dict[str, str]:
    """Return the entries for the run's triggers, and for its base model if that is a public one."""
    model = hub_id_of(settings.model.source or "", family_spec(metadata.family))
    return describe_triggers(metadata.triggers) | credit_entries(model=model or "")


def _header(metadata: CheckpointMetadata, settings: Settings) -> dict[str, str]:
    """Build the file's metadata. Adapters get shared, so it names no folder and no caption."""
    spec, prediction = family_spec(metadata.family), metadata.prediction
    side = settings.data.resolution
    values = {
        **describe_family(spec, metadata.method, metadata.is_distilled),
        **describe_adapter(spec, metadata.method, metadata.rank, metadata.alpha),
        **(SLIDER_ENTRIES if settings.train.method == "slider" else {}),
        "modelspec.date": datetime.now(UTC).isoformat(timespec="seconds"),
        "modelspec.resolution": f"{side}x{side}",
        "modelspec.prediction_type": prediction if prediction != "flow" else None,
        "ss_v2": False,
        "ss_resolution": f"({side}, {side})",
        "ss_learning_rate": settings.train.learning_rate,
        "ss_optimizer": settings.train.optimizer,
        "ss_lr_scheduler": settings.train.schedule,
        "ss_clip_skip": settings.model.clip_skip if settings.model.clip_skip > 1 else None,
        "ss_steps": metadata.step,
        "ss_num_train_images": metadata.pictures or None,
    }
    if rank := metadata.conv_rank:
        arguments = {"conv_dim": rank, "conv_alpha": metadata.conv_alpha or rank}
        others = json.loads(str(values.get("ss_network_args", "{}")))
        values["ss_network_args"] = json.dumps(others | arguments)
    return {key: str(value) for key, value in values.items() if value is not None}
