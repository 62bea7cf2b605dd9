"""Finds a model's files: where the user says, in the Hugging Face cache, or by downloading them."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from impasto.captioning.models import (
    NOUNS,
    PROSE_GRAPHS,
    TAG_LIST,
    Kind,
    KnownModel,
    WrongModel,
    known_models,
)
from impasto.models.hub.storage import models_folder
from impasto.settings.values import is_hub_id
from impasto_system.errors import Refused
from impasto_system.progress import SILENT, Reporter

_GRAPH = "model.onnx"


class ModelFiles(NamedTuple):
    folder: Path
    # The ONNX file; for prose, the first of its three, or else its safetensors weights.
    main: Path


def find_model(kind: Kind, name: str | None, reporter: Reporter) -> ModelFiles:
    """Find a model by a name from `known_models`, a path or a Hugging Face id."""
    known = known_models(kind)
    name = name or next(iter(known))
    if model := known.get(name):
        return _from_hub(kind, model.hub_id, model.file, reporter)
    if any(name in known_models(other) for other in NOUNS):
        raise WrongModel(name, kind, "it is of another kind")
    if (path := Path(name).expanduser().absolute()).exists():
        folder, file = (path, None) if path.is_dir() else (path.parent, path.name)
        return _in_folder(kind, folder, file)
    if is_hub_id(name) and not name.endswith(".onnx"):
        return _from_hub(kind, name, None, reporter)
    raise Refused(
        f"There is no model {name}.",
        f"Give a folder, a Hugging Face id, or one of {', '.join(known)}.",
    )


def fetch_config(hub_id: str) -> Path:
    """Return a folder with a captioner's config.json, which tells what has to run it."""
    from impasto.models.hub.pinned import fetch_pinned

    def choose(names: Collection[str]) -> list[str]:
        if "config.json" not in names:
            raise WrongModel(hub_id, "prose", "it has no config.json")
        return ["config.json"]

    return fetch_pinned(hub_id, choose, SILENT)


def is_downloaded(model: KnownModel) -> bool:
    from impasto.models.hub.pinned import cached_snapshot

    kind, hub_id = model.kind, model.hub_id
    return bool(cached_snapshot(hub_id, lambda names: _needed(kind, hub_id, names, model.file)))


def discard_download(file: Path) -> bool:
    """Delete a damaged file if it is in the Hugging Face cache, so it is downloaded again."""
    if not file.is_relative_to(models_folder()):
        return False
    try:
        file.resolve().unlink()
        file.unlink(missing_ok=True)
    except OSError:
        return False
    return True


def _in_folder(kind: Kind, folder: Path, file: str | None) -> ModelFiles:
    found = (entry for pattern in ("*", "onnx/*") for entry in folder.glob(pattern))
    names = [entry.relative_to(folder).as_posix() for entry in found if entry.is_file()]
    return ModelFiles(folder, folder / _needed(kind, folder, names, file)[0])


def _from_hub(kind: Kind, hub_id: str, file: str | None, reporter: Reporter) -> ModelFiles:
    from impasto.models.hub.pinned import fetch_pinned

    def choose(names: Collection[str]) -> list[str]:
        needed = _needed(kind, hub_id, names, file)
        # A large graph has external weight files. Download them first, since a cached graph
        # without them would look complete.
        weights = (graph + ending for graph in needed for ending in ("_data", ".data"))
        return [*(name for name in weights if name in names), *needed]

    return _in_folder(kind, fetch_pinned(hub_id, choose, reporter), file)


def _needed(kind: Kind, source: Path | str, names: Collection[str], file: str | None) -> list[str]:
    """Choose those of `names` that make the model, the main file first."""
    if kind == "prose":
        needed = [*_prose_weights(source, names), "config.json", "tokenizer.json"]
    else:
        graphs = [name for name in names if name.endswith(".onnx")]
        usual = f"onnx/{_GRAPH}" if _GRAPH not in graphs and f"onnx/{_GRAPH}" in graphs else _GRAPH
        needed = [file or (graphs[0] if len(graphs) == 1 else usual)]
        if kind == "tags":
            needed.append(Path(needed[0]).with_name(TAG_LIST).as_posix())
    if missing := [name for name in needed if name not in names]:
        raise WrongModel(source, kind, f"it has no {missing[0]}")
    return needed


def _prose_weights(source: Path | str, names: Collection[str]) -> list[str]:
    # Safetensors are half the size of the published graphs, and convert in seconds.
    if "model.safetensors" in names:
        return ["model.safetensors"]
    for prefix in ("onnx/", ""):
        if prefix + PROSE_GRAPHS[0] in names:
            return [prefix + name for name in PROSE_GRAPHS]
    raise WrongModel(source, "prose", f"it has no model.safetensors and no onnx/{PROSE_GRAPHS[0]}")
