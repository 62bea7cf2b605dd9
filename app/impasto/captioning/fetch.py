"""Finds a model's files: where the user says, in the Hugging Face cache, or by downloading them."""

import contextlib
import functools
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from impasto.captioning.messages import Cancelled
from impasto.captioning.models import NOUNS, PROSE_GRAPHS, TAG_LIST, Kind, WrongModel, known_models
from impasto.models.hub.download import download_failure, file_sizes
from impasto.models.hub.pinned import cached_snapshots, download_pinned
from impasto.models.hub.rate_limits import ask_hub
from impasto.models.hub.token import token_for_downloads
from impasto_system.errors import ImpastoError, Refused
from impasto_system.progress import Reporter

_STAGE = "Downloading the model"
_GRAPH = "model.onnx"
_WEIGHTS_BESIDE = ("_data", ".data")


class ModelFiles(NamedTuple):
    folder: Path
    # The ONNX file; for prose, the first of its three, or else its safetensors weights.
    main: Path


class _Lacking(Exception):
    pass


def find_model(kind: Kind, name: str | None, reporter: Reporter) -> ModelFiles:
    known = known_models(kind)
    name = name or next(iter(known))
    if name not in known and any(name in known_models(other) for other in NOUNS):
        raise WrongModel(name, kind, "it is of another kind")
    try:
        if model := known.get(name):
            return _from_hub(kind, model.hub_id, model.file, reporter)
        if (path := Path(name).expanduser().absolute()).exists():
            return _from_disk(kind, path)
        if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII) and not name.endswith(".onnx"):
            return _from_hub(kind, name, None, reporter)
    except _Lacking as lacking:
        raise WrongModel(name, kind, f"it has no {lacking}") from None
    raise Refused(
        f"There is no model {name}.",
        f"Give a folder, a Hugging Face id, or one of {', '.join(known)}.",
    )


def _needed(kind: Kind, names: Collection[str], file: str | None) -> list[str]:
    """Which of `names` make the model, the main file first."""
    if kind == "prose":
        needed = [*_prose_weights(names), "config.json", "tokenizer.json"]
    else:
        graphs = [name for name in names if name.endswith(".onnx")]
        usual = [name for name in (_GRAPH, f"onnx/{_GRAPH}") if name in graphs]
        needed = [file or next(iter(usual or graphs * (len(graphs) == 1)), _GRAPH)]
        if kind == "tags":
            needed.append(Path(needed[0]).with_name(TAG_LIST).as_posix())
    if missing := [name for name in needed if name not in names]:
        raise _Lacking(missing[0])
    # A large graph keeps its weights beside it.
    beside = {graph + ending for graph in needed for ending in _WEIGHTS_BESIDE}
    return [*needed, *(name for name in names if name in beside)]


def _prose_weights(names: Collection[str]) -> list[str]:
    """Safetensors first: they are half the size of the published graphs, and convert in seconds."""
    if "model.safetensors" in names:
        return ["model.safetensors"]
    for prefix in ("onnx/", ""):
        if prefix + PROSE_GRAPHS[0] in names:
            return [prefix + name for name in PROSE_GRAPHS]
    raise _Lacking(f"model.safetensors and no onnx/{PROSE_GRAPHS[0]}")


def _from_disk(kind: Kind, path: Path, file: str | None = None) -> ModelFiles:
    folder, file = (path, file) if path.is_dir() else (path.parent, path.name)
    found = (entry for pattern in ("*", "onnx/*") for entry in folder.glob(pattern))
    names = [entry.relative_to(folder).as_posix() for entry in found if entry.is_file()]
    return ModelFiles(folder, folder / _needed(kind, names, file)[0])


def _cached(kind: Kind, hub_id: str, file: str | None) -> ModelFiles | None:
    for folder in cached_snapshots(hub_id):
        with contextlib.suppress(OSError, _Lacking):
            return _from_disk(kind, folder, file)
    return None


def _from_hub(kind: Kind, hub_id: str, file: str | None, reporter: Reporter) -> ModelFiles:
    """What is in the cache is used as it is, with no network."""
    if cached := _cached(kind, hub_id, file):
        return cached
    from impasto.models.hub import resumable

    def report(before: int, total: int, of_this_file: int) -> None:
        reporter.progress(_STAGE, before + of_this_file, total)

    def download(revision: str | None) -> None:
        token, sizes = token_for_downloads(), file_sizes(hub_id, reporter, revision)
        needed = _needed(kind, sizes, file)
        done, total = 0, sum(sizes[name] for name in needed)
        # Nothing in the cache would tell that a graph's weights are yet to come.
        for name in sorted(needed, key=lambda name: not name.endswith(_WEIGHTS_BESIDE)):
            tell = functools.partial(report, done, total)
            call = functools.partial(resumable.download, hub_id, name, token, tell, revision)
            ask_hub(call, reporter)
            done += sizes[name]

    reporter.progress(_STAGE)
    try:
        download_pinned(hub_id, download, reporter)
    except (ImpastoError, Cancelled, _Lacking):
        raise
    except Exception as error:  # The hub's transports share no base class.
        instead = "Or download its files yourself, and give their folder as the model."
        raise download_failure(hub_id, error, "a model", instead) from error
    if cached := _cached(kind, hub_id, file):
        return cached
    raise ImpastoError(f"{hub_id} changed while it was being downloaded.", "Try again.")


def discard_download(file: Path) -> bool:
    """Delete a damaged file if it is the cache's, so that the next job downloads it again."""
    from huggingface_hub import constants

    if not file.is_relative_to(Path(constants.HF_HUB_CACHE).absolute()):
        return False
    try:
        file.resolve().unlink()
        file.unlink(missing_ok=True)
    except OSError:
        return False
    return True
