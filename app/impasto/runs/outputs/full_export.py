"""Writes a full fine-tune: one file for ComfyUI, and a folder for diffusers."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from impasto.models.folder import INDEX, SMALL_FILES, ModelFolder
from impasto.models.layouts import layouts
from impasto.models.lookup import describe_model
from impasto.models.single_file.reading import blueprint_folder
from impasto.models.single_file.writing import (
    Component,
    lazy_tensors,
    total_bytes,
    write_model_file,
)
from impasto.models.specs import FamilySpec, family_spec
from impasto.models.tensors import locate_weights, read_header, write_tensors
from impasto.runs.checkpoints import Checkpoint
from impasto.runs.folder import RunFolder
from impasto.runs.starting.provenance import check_weights
from impasto.settings.schema import Settings
from impasto_system.actions import action
from impasto_system.errors import ImpastoError, Refused
from impasto_system.files import partial_beside, refuse_to_replace, replacing, write_atomically

_WEIGHTS = {"diffusers": "diffusion_pytorch_model.safetensors", "transformers": "model.safetensors"}
# The header key in which an export stores the `_mark` of its source checkpoint.
_MARK_KEY = "impasto_weights"
_MARK_BYTES = 2**12


def export_denoiser(
    checkpoint: Checkpoint, path: Path, metadata: Mapping[str, str], overwrite: bool
) -> None:
    """Write the single-file model, and inside the run folder also a diffusers folder.

    The diffusers folder is written nowhere else, because ComfyUI would list its files as models.
    """
    run = RunFolder(checkpoint.path.parent.parent)
    settings, spec = run.settings(), family_spec(checkpoint.metadata.family)
    try:
        base = _base_model(settings)
    except ImpastoError as error:
        if _bundled_names(spec):
            raise _base_is_lost(run, settings.model.source, spec, error) from error
        base = None
    denoiser = spec.components.denoiser
    if base and (digests := checkpoint.metadata.base_weights):
        # The denoiser is the checkpoint's, and the other parts are the base model's.
        check_weights({n: d for n, d in digests.items() if n != denoiser}, base.weight_digests())
    in_run, mark = _is_in_run(path, run), _mark(checkpoint.path)
    inputs = [file for part in base.parts.values() for file in part.files] if base else []
    is_written = in_run and _mark(path) == mark
    refuse_to_replace(path, overwrite or is_written, inputs=inputs)
    folder = diffusers_folder(path)
    if base and in_run and folder.exists() and not overwrite:
        is_half_written = is_written and not (folder / INDEX).exists()
        if _mark(folder / denoiser / _WEIGHTS["diffusers"]) != mark and not is_half_written:
            replace_it = action("replace it", "option", "--overwrite")
            raise Refused(f"{folder} already exists.", "Move it.", replace_it)
    trained = _trained_components(checkpoint, denoiser)
    # Do not rewrite an identical file: the copy could use up the space that the folder needs.
    if overwrite or not is_written:
        if spec.name in layouts():
            model = base or _as_trained(blueprint_folder(spec), settings)
            components = {denoiser: trained[denoiser]}
            if base:
                bundled = _bundled(base).items()
                components = trained | {n: each | trained.get(n, {}) for n, each in bundled}
            write_model_file(path, model, components, {**metadata, _MARK_KEY: mark or ""})
        else:
            _link_or_copy(checkpoint.path, path)
    if base and in_run:
        _write_folder(base, checkpoint.path, trained, folder)


def fine_tune_warning(run: RunFolder, settings: Settings, path: Path) -> str | None:
    """Say what the export of a full fine-tune to `path` lacks, if it lacks anything."""
    try:
        base = _base_model(settings)
    except ImpastoError as error:
        if not _is_in_run(path, run):
            return None
        return (
            f"{path.name} is complete, but the folder for diffusers was not written. It needs the "
            f"model that the run began from: {error.cause} Download that model or relink the run "
            "to it, then export again."
        )
    if not base:
        return None
    trained = base.spec.components.trainable_text.values() if settings.train.trains_text else ()
    untrained = [name for name in _bundled_names(base.spec) if name not in trained]
    if pickled := [name for name in untrained if not base.has_tensors(name)]:
        return (
            f"{path.name} lacks these parts, because {base.path} holds them as pickled files: "
            f"{', '.join(sorted(pickled))}. Load them separately in ComfyUI. The run's folder for "
            "diffusers has them."
        )
    return None


def diffusers_folder(path: Path) -> Path:
    return path.with_name(f"{path.stem}-diffusers")


def export_bytes(run: RunFolder, settings: Settings, denoiser_bytes: int) -> int:
    """Count the bytes that one export takes. Weights on the run's drive are hard-linked, free."""
    try:
        model = _base_model(settings)
    except ImpastoError:
        model = None
    if not model:
        return denoiser_bytes
    total = denoiser_bytes + sum(map(total_bytes, _bundled(model).values()))
    # With text encoders in the checkpoint, the folder cannot link to it.
    total += denoiser_bytes if settings.train.trains_text else 0
    for name in {*model.spec.components.names()} - {model.spec.components.denoiser}:
        if name in model.parts:
            total += total_bytes(lazy_tensors(model.tensors(name)))
        else:
            stats = map(Path.stat, model.weight_files(name))
            total += sum(stat.st_size for stat in stats if stat.st_dev != run.path.stat().st_dev)
    return total


def _base_model(settings: Settings) -> ModelFolder | None:
    """Open the model that the run began from, or return None if its weights were random."""
    model = describe_model(settings.model.source or "", settings.model)
    model.check_complete()
    return None if model.has_random_weights else _as_trained(model, settings)


def _as_trained(model: ModelFolder, settings: Settings) -> ModelFolder:
    """Apply the run's prediction type and zero terminal SNR, which may override the model's."""
    own = settings.model
    return model.with_prediction(own.prediction == "v", bool(own.zero_terminal_snr))


def _base_is_lost(run: RunFolder, source: str, spec: FamilySpec, error: ImpastoError) -> Refused:
    if Path(source).is_absolute():
        find = action(f"say where {source} has moved", "relink", run.path, "OLD", "NEW")
    else:
        find = action("download the model", "models fetch", source)
    return Refused(
        f"A fine-tune of {spec.title} is exported with the other parts of the model that it "
        f"began from, and that model cannot be opened: {error.cause}",
        "The checkpoint is safe: export it again once the model is back.",
        find,
    )


def _is_in_run(path: Path, run: RunFolder) -> bool:
    return path.parent.resolve() == run.path.resolve()


def _mark(path: Path) -> str | None:
    """Hash the start of each of a checkpoint's tensors, since a run may train any few of them.

    For an export, return the hash in its header.
    """
    if not path.is_file():
        return None
    try:
        header = read_header(path)
        if _MARK_KEY in header.metadata:
            return header.metadata[_MARK_KEY]
        digest = hashlib.sha256()
        with path.open("rb") as file:
            for tensor in map(header.tensor, header.tensors):
                file.seek(tensor.offset)
                digest.update(file.read(min(tensor.nbytes, _MARK_BYTES)))
    except (Refused, OSError):
        return None
    return digest.hexdigest()


def _trained_components(checkpoint: Checkpoint, denoiser: str) -> dict[str, Component]:
    """Return the checkpoint's denoiser, and any text encoders that were trained with it."""
    components: dict[str, Component] = {denoiser: {}}
    for key, tensor in lazy_tensors(locate_weights([checkpoint.path])).items():
        component, _, name = key.rpartition("/")
        components.setdefault(component or denoiser, {})[name] = tensor
    return components


def _bundled_names(spec: FamilySpec) -> list[str]:
    """List the components that the single file holds besides the denoiser."""
    return [*layouts()[spec.name].bundled] if spec.name in layouts() else []


def _bundled(model: ModelFolder) -> dict[str, Component]:
    # Pickled components cannot be read without torch.
    names = filter(model.has_tensors, _bundled_names(model.spec))
    return {name: lazy_tensors(model.tensors(name)) for name in names}


def _write_folder(
    model: ModelFolder, checkpoint: Path, trained: dict[str, Component], folder: Path
) -> None:
    """Write the diffusers folder. The index comes last, so a folder that has one is whole."""
    (folder / INDEX).unlink(missing_ok=True)
    index, used = dict(model.index), model.spec.components.names()
    for name, entry in model.index.items():
        if not (isinstance(entry, list) and entry and isinstance(entry[0], str)):
            continue
        # Drop a modular index's third item: it names a repository to load instead of our files.
        index[name] = entry[:2]
        if name in used:
            _write_component(model, name, checkpoint, trained, folder / name)
        # Require an identifier, since a name that is a path could escape both folders.
        elif name.isidentifier() and "Processor" in entry[1] and (model.path / name).is_dir():
            _copy_small_files(model.path / name, folder / name)
        else:
            index[name] = [None, None]
    _write_json(folder / INDEX, index)


def _write_component(
    model: ModelFolder, name: str, checkpoint: Path, trained: dict[str, Component], folder: Path
) -> None:
    if name == "scheduler":
        _write_json(folder / "scheduler_config.json", model.config(name))
        return
    if not model.has_weights(name):
        _copy_small_files(model.folder_of(name), folder)
        return
    # With torch_dtype kept, transformers would cast the weights to the publisher's dtype.
    config = {key: value for key, value in model.config(name).items() if key != "torch_dtype"}
    _write_json(folder / "config.json", config if name in model.parts else model.config(name))
    library, class_name = model.class_of(name)
    if [name] == [*trained]:
        _link_or_copy(checkpoint, folder / _WEIGHTS[library])
    elif name in trained:
        metadata = {"format": "pt", _MARK_KEY: _mark(checkpoint) or ""}
        write_tensors(folder / _WEIGHTS[library], trained[name], metadata)
    elif name in model.parts:
        tensors: dict[str, Any] = lazy_tensors(model.tensors(name))
        for key, meaning in model.parts[name].layout.optional.items():
            if meaning == "identity" and class_name.endswith("WithProjection"):
                tensors.setdefault(key, np.eye(model.config(name)["hidden_size"], dtype=np.float32))
        write_tensors(folder / _WEIGHTS[library], tensors, {"format": "pt"})
    else:
        _link_weights(model, name, folder)


def _link_weights(model: ModelFolder, name: str, folder: Path) -> None:
    """Link weights without `.fp16` or `.bf16` in the name, so that diffusers needs no `variant`."""
    weights, source = model.weights(name), model.folder_of(name)
    entry = weights.files[0]
    if len(weights.files) > 1:
        for shard in weights.files:
            _link_or_copy(source / shard, folder / shard)
        indexes = (file for file in source.glob("*.json") if ".index." in file.name)
        entry = next(file.name for file in indexes if f'"{entry}"' in file.read_text("utf-8"))
    _link_or_copy(source / entry, folder / re.sub(r"\.(fp16|bf16)(?=\.)", "", entry))


def _copy_small_files(source: Path, folder: Path) -> None:
    for file in source.iterdir():
        if file.suffix in SMALL_FILES:
            write_atomically(folder / file.name, file.read_bytes())


def _write_json(path: Path, content: dict[str, Any]) -> None:
    # `_name_or_path` holds the model's path on its author's computer.
    public = {key: value for key, value in content.items() if key != "_name_or_path"}
    write_atomically(path, json.dumps(public, indent=2))


def _link_or_copy(source: Path, path: Path) -> None:
    partial = partial_beside(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        os.link(source.resolve(), partial)
        partial.replace(path)
    except OSError:
        with replacing(path) as copy, source.open("rb") as original:
            shutil.copyfileobj(original, copy, 2**24)
    finally:
        # If `path` was already a hard link to the same file, the rename leaves `partial` behind.
        partial.unlink(missing_ok=True)
