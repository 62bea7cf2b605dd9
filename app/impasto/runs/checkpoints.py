"""A run's saves. Neither file of one can be taken for a LoRA; `export` makes those.

The optimizer's file is written first, so a weights file marks a complete save.
"""

import contextlib
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.numpy
from pydantic import BaseModel, ConfigDict
from safetensors import SafetensorError

from impasto.models.tensors import TYPES, Arrays, Header, Storable, read_header, write_tensors
from impasto.runs.folder import RunFolder
from impasto.runs.noise_mix import NoiseMix
from impasto.settings.schema import Method
from impasto_system.errors import ImpastoError, Refused, require_known_format
from impasto_system.files import write_atomically

# 2 adds experts and every method but LoRA. A file has the lowest number that describes it.
FORMAT = 2
RESUMABLE = 2


class CheckpointMetadata(BaseModel):
    """All that an export needs, so that it works without the model and without torch."""

    model_config = ConfigDict(frozen=True)

    step: int
    family: str
    rank: int
    alpha: float
    prediction: str
    # Each adapted layer's name in diffusers, and its name in an exported file.
    export_names: dict[str, str]
    triggers: tuple[str, ...]
    pictures: int
    data_fingerprint: str
    validation_loss: float | None = None
    method: Method = "lora"
    # With several, each weight's name begins with its expert's and a slash.
    experts: tuple[str, ...] = ()
    # A digest for each component of the base model. 0.1.0 stored neither this nor the next.
    base_weights: dict[str, str] = {}
    # How the frozen model computed, which sways the loss: "bf16", or "bf16 with int8 weights".
    numerics: str | None = None
    noise_mix: NoiseMix = NoiseMix()


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    metadata: CheckpointMetadata

    @property
    def about(self) -> CheckpointMetadata:
        return self.metadata

    @property
    def step(self) -> int:
        return self.metadata.step

    def weights(self) -> Arrays:
        """Of an adapter, in fp32: `LAYER.down`, `LAYER.up` and any other factors."""
        try:
            return safetensors.numpy.load_file(self.path, backend="pread")
        except (OSError, SafetensorError) as error:
            raise ImpastoError(
                f"Could not read {self.path}: {error}.", "Use another checkpoint."
            ) from error

    @property
    def optimizer_path(self) -> Path:
        return self.path.with_suffix(".optimizer")

    def has_optimizer(self) -> bool:
        header = _header_of(self.optimizer_path)
        return header is not None and _fills_its_file(header)

    def optimizer(self) -> Arrays | None:
        try:
            return safetensors.numpy.load_file(self.optimizer_path, backend="pread")
        except (OSError, SafetensorError):
            return None


def numerics(plan: Mapping[str, Any]) -> str:
    """Describe the parts of a memory plan that change the numbers."""
    weights = plan.get("weights", "full")
    stored = "" if weights == "full" else f" with {weights} weights"
    return f"{plan.get('precision')}{stored}{' and products' if plan.get('products') else ''}"


def checkpoint_path(run: RunFolder, step: int) -> Path:
    return run.checkpoints / f"step-{step:06}.weights"


def write_checkpoint(
    run: RunFolder, about: CheckpointMetadata, weights: Storable, optimizer: Storable
) -> None:
    path = checkpoint_path(run, about.step)
    is_plain = about.method == "lora" and not about.experts
    header = {"impasto_format": str(1 if is_plain else FORMAT)}
    write_tensors(path.with_suffix(".optimizer"), optimizer, header)
    try:
        write_tensors(path, weights, header | {"impasto": about.model_dump_json(), "format": "pt"})
    finally:
        # On a full drive they would take the room that the next try needs.
        _delete(_halves_of_saves(run))


def list_checkpoints(run: RunFolder) -> list[Checkpoint]:
    """The readable ones, oldest first."""
    return sorted(read_checkpoints(run), key=lambda saved: saved.step)


def read_checkpoints(run: RunFolder) -> Iterator[Checkpoint]:
    """One at a time, in no order."""
    for path in run.checkpoints.glob("step-*.weights"):
        if header := _header_of(path):
            with contextlib.suppress(KeyError, ValueError):
                require_known_format(int(header.metadata["impasto_format"]), FORMAT, path)
                about = CheckpointMetadata.model_validate_json(header.metadata["impasto"])
                if re.fullmatch(r"step-\d+", path.stem) and _fills_its_file(header):
                    yield Checkpoint(path, about)


def keep(run: RunFolder, step: int) -> None:
    """Mark a checkpoint, so that `prune` spares it. The run may be going on meanwhile."""
    write_atomically(run.kept / f"step-{step:06}", b"")


def release(run: RunFolder, step: int) -> None:
    (run.kept / f"step-{step:06}").unlink(missing_ok=True)


def kept_steps(run: RunFolder) -> set[int]:
    marks = (re.fullmatch(r"step-(\d+)", path.name) for path in run.kept.glob("step-*"))
    steps = {int(mark[1]) for mark in marks if mark}
    return {step for step in steps if checkpoint_path(run, step).exists()}


def prune(run: RunFolder, newest: int, best: int | None = None) -> None:
    """Spare the newest, the kept and the step `best`. Two at most stay resumable."""
    checkpoints, spared = list_checkpoints(run), {*kept_steps(run), best}
    doomed = [saved.optimizer_path for saved in checkpoints[: -min(newest, RESUMABLE)]]
    _delete(doomed + [saved.path for saved in checkpoints[:-newest] if saved.step not in spared])


def _header_of(path: Path) -> Header | None:
    """The library would map the file. Windows then locks it, and counts all of it as memory."""
    with contextlib.suppress(Refused):
        return read_header(path)
    return None


def _fills_its_file(header: Header) -> bool:
    entries = header.tensors.values()
    with contextlib.suppress(KeyError, OSError):
        size = sum(TYPES[entry["dtype"]][1] * math.prod(entry["shape"]) for entry in entries)
        return header.data_start + size == header.path.stat().st_size
    return False


def _halves_of_saves(run: RunFolder) -> list[Path]:
    """Left by a kill or a failure between a save's two files."""
    found = run.checkpoints.glob("step-*.optimizer")
    ours = (path for path in found if re.fullmatch(r"step-\d+", path.stem))
    return [path for path in ours if not path.with_suffix(".weights").exists()]


def _delete(paths: list[Path]) -> None:
    for path in paths:
        # A file that a virus scanner holds open goes at the next save.
        with contextlib.suppress(OSError):
            path.unlink()
