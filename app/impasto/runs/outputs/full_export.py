"""Writes a full fine-tune: one file for ComfyUI, and a folder for diffusers."""

import contextlib
import hashlib
import json
import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from impasto.models.folder import INDEX, SMALL_FILES, ModelFolder
from impasto.models.layouts import layouts
from impasto.models.lookup import describe_model
from impasto.models.single_file.reading import blueprint_folder
from impasto.models.single_file.writing import (
    Component,
    deferred,
    size_of,
    stored_component,
    write_model_file,
)
from impasto.models.specs import family_spec
from impasto.models.tensors import read_header, stored_tensors, write_tensors
from impasto.runs.checkpoints import Checkpoint
from impasto.runs.folder import RunFolder
from impasto.runs.starting.provenance import check_weights
from impasto.settings.schema import Settings
from impasto_system.errors import ImpastoError, Refused
from impasto_system.files import partial_beside, refuse_to_replace, replacing, write_atomically
from impasto_system.paths import quoted_if_need_be

_WEIGHTS = {"diffusers": "diffusion_pytorch_model.safetensors", "transformers": "model.safetensors"}
# In an export's header: the `_mark` of the checkpoint that it was made of.
_MARK_KEY = "impasto_weights"
_MARK_BYTES = 2**22


def export_denoiser(
    saved: Checkpoint, path: Path, metadata: Mapping[str, str], overwrite: bool
) -> None:
    """Write the one file, and in the run's own folder the diffusers folder too.

    ComfyUI would list the files in that folder, so it is written nowhere else.
    """
    run = RunFolder(saved.path.parent.parent)
    settings, spec = run.settings(), family_spec(saved.about.family)
    try:
        base = _base_model(settings)
    except ImpastoError as error:
        if spec.name in layouts() and layouts()[spec.name].bundled:
            cause = (
                f"A fine-tune of {spec.title} is exported with the other parts of the model that "
                f"it began from, and that model cannot be opened: {error.cause}"
            )
            remedy = f"The checkpoint is safe. {_finding_the_base(run, settings)}"
            raise Refused(cause, remedy) from error
        base = None
    if base and saved.about.base_weights:
        # The denoiser is the checkpoint's, and the other parts are the base model's.
        others = {
            n: d for n, d in saved.about.base_weights.items() if n != spec.components.denoiser
        }
        check_weights(others, base.weight_digests())
    model = base or _with_noise(blueprint_folder(spec), settings)
    in_run, mark = path.parent.resolve() == run.path.resolve(), _mark(saved.path)
    inputs = [file for part in base.parts.values() for file in part.files] if base else []
    is_written = in_run and _mark(path) == mark
    refuse_to_replace(path, overwrite or is_written, inputs=inputs)
    folder = diffusers_folder(path) if base and in_run else None
    if folder and folder.exists() and not overwrite:
        weights = folder / spec.components.denoiser / _WEIGHTS["diffusers"]
        is_half_written = is_written and not (folder / INDEX).exists()
        if _mark(weights) != mark and not is_half_written:
            raise Refused(f"{folder} already exists.", "Move it, or replace it with --overwrite.")
    # A second copy might take the room that the folder is waiting for.
    if overwrite or not is_written:
        _write_file(model, base, saved, path, {**metadata, _MARK_KEY: mark or ""})
    if base and folder:
        _write_folder(base, saved, folder)


def fine_tune_warning(run: RunFolder, settings: Settings, path: Path) -> str | None:
    """Say what the export of a full fine-tune to `path` lacks, if it lacks anything."""
    try:
        base = _base_model(settings)
    except ImpastoError as error:
        if path.parent.resolve() != run.path.resolve():
            return None
        return (
            f"{path.name} is complete, but the folder for diffusers was not written. It needs the "
            f"model that the run began from: {error.cause} {_finding_the_base(run, settings)}"
        )
    layout = layouts().get(base.spec.name) if base else None
    if base and layout and (lacking := layout.bundled.keys() - _bundled(base).keys()):
        return (
            f"{path.name} lacks these parts, because {base.path} holds them as pickled files: "
            f"{', '.join(sorted(lacking))}. Load them separately in ComfyUI. The run's folder for "
            "diffusers has them."
        )
    return None


def diffusers_folder(path: Path) -> Path:
    return path.with_name(f"{path.stem}-diffusers")


def export_bytes(run: RunFolder, settings: Settings, denoiser_bytes: int) -> int:
    """Of one export. A file of the model's own on the run's drive is linked, and costs nothing."""
    model = None
    with contextlib.suppress(ImpastoError):
        model = _base_model(settings)
    if not model:
        return denoiser_bytes
    components = [*_bundled(model).values()]
    total, drive = denoiser_bytes, run.path.stat().st_dev
    for name in filter(model.has_weights, model.spec.components.names()):
        if name == model.spec.components.denoiser:
            continue
        if name in model.parts:
            components.append(deferred(stored_component(model, name)))
        else:
            stats = [(model.folder_of(name) / file).stat() for file in model.weights(name).files]
            total += sum(stat.st_size for stat in stats if stat.st_dev != drive)
    return total + sum(map(size_of, components))


def _base_model(settings: Settings) -> ModelFolder | None:
    """Open the model that the run began from. A stand-in has no weights to give, and is None."""
    model = describe_model(settings.model.source or "", settings.model)
    model.check_complete()
    return None if model.has_random_weights else _with_noise(model, settings)


def _finding_the_base(run: RunFolder, settings: Settings) -> str:
    source = settings.model.source or ""
    if Path(source).is_absolute():
        way = f"If the model has moved, use `{run.command_line('relink')} OLD NEW`"
        way += f", where OLD is {quoted_if_need_be(Path(source))} and NEW is its new place"
    else:
        way = f"Download the model with `impasto models fetch {source}`"
    return f"{way}. Then use `{run.command_line('export')}`."


def _mark(path: Path) -> str | None:
    """Identify a checkpoint's weights by their beginning and end, or an export by its header."""
    if not path.is_file():
        return None
    with contextlib.suppress(Refused, OSError), path.open("rb") as file:
        header = read_header(path)
        if _MARK_KEY in header.metadata:
            return header.metadata[_MARK_KEY]
        digest = hashlib.sha256()
        for start in (header.data_start, path.stat().st_size - _MARK_BYTES):
            file.seek(max(start, header.data_start))
            digest.update(file.read(_MARK_BYTES))
        return digest.hexdigest()
    return None


def _with_noise(model: ModelFolder, settings: Settings) -> ModelFolder:
    """What the run trained with, which may not be what the model said."""
    if model.spec.objective != "diffusion":
        return model
    scheduler = {
        "prediction_type": "v_prediction" if settings.model.prediction == "v" else "epsilon",
        "rescale_betas_zero_snr": bool(settings.model.zero_terminal_snr),
    }
    return replace(model, scheduler=scheduler)


def _bundled(model: ModelFolder) -> dict[str, Component]:
    """Return the parts that go into the one file. Pickled ones cannot be read without torch."""
    layout = layouts().get(model.spec.name)
    return {
        name: deferred(stored_component(model, name))
        for name in (layout.bundled if layout else ())
        if name in model.parts or model.weights(name).is_safetensors
    }


def _write_file(
    model: ModelFolder,
    base: ModelFolder | None,
    saved: Checkpoint,
    path: Path,
    metadata: Mapping[str, str],
) -> None:
    if model.spec.name in layouts():
        denoiser = {
            model.spec.components.denoiser: deferred(stored_tensors(read_header(saved.path)))
        }
        write_model_file(path, model, denoiser | (_bundled(base) if base else {}), metadata)
    else:
        _link_or_copy(saved.path, path)


def _write_folder(model: ModelFolder, saved: Checkpoint, folder: Path) -> None:
    """The index is written last, so a folder that has one is whole."""
    (folder / INDEX).unlink(missing_ok=True)
    index, used = dict(model.index), model.spec.components.names()
    for name, entry in model.index.items():
        if not (isinstance(entry, list) and entry and isinstance(entry[0], str)):
            continue
        # A modular index goes on to name the repository that it would load in place of ours.
        index[name] = entry[:2]
        if name in used:
            _write_component(model, name, saved, folder / name)
        # A name that is a path would lead out of both folders.
        elif name.isidentifier() and "Processor" in entry[1] and (model.path / name).is_dir():
            _copy_small_files(model.path / name, folder / name)
        else:
            index[name] = [None, None]
    _write_json(folder / INDEX, index)


def _write_component(model: ModelFolder, name: str, saved: Checkpoint, folder: Path) -> None:
    if name == "scheduler":
        _write_json(folder / "scheduler_config.json", model.config(name))
        return
    if not model.has_weights(name):
        _copy_small_files(model.folder_of(name), folder)
        return
    # transformers would round the weights to the type that the publisher's had.
    config = {key: value for key, value in model.config(name).items() if key != "torch_dtype"}
    _write_json(folder / "config.json", config if name in model.parts else model.config(name))
    library, class_name = model.class_of(name)
    if name == model.spec.components.denoiser:
        _link_or_copy(saved.path, folder / _WEIGHTS[library])
    elif name in model.parts:
        tensors: dict[str, Any] = deferred(stored_component(model, name))
        for key, meaning in model.parts[name].layout.optional.items():
            if meaning == "identity" and class_name.endswith("WithProjection"):
                tensors.setdefault(key, np.eye(model.config(name)["hidden_size"], dtype=np.float32))
        write_tensors(folder / _WEIGHTS[library], tensors, {"format": "pt"})
    else:
        _link_weights(model, name, folder)


def _link_weights(model: ModelFolder, name: str, folder: Path) -> None:
    """Under names without `fp16`, which diffusers would have to be told to look for."""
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
    # The libraries note here where on its author's computer the model lay.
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
        # Renaming one link of a file over another leaves both.
        partial.unlink(missing_ok=True)
