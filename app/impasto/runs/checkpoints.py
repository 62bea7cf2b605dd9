"""A run's checkpoints: a weights file and an optimizer file each, named unlike a finished LoRA.

The optimizer's file is written first, so a weights file marks a complete save.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from impasto.models.tensors import (
    Arrays,
    Header,
    Storable,
    read_header,
    read_tensors,
    write_tensors,
)
from impasto.runs.folder import RunFolder
from impasto.runs.noise_mix import NoiseMix
from impasto.settings.schema import Method
from impasto_system.errors import ImpastoError, Refused, require_known_format
from impasto_system.files import write_atomically

# Format 2 adds experts and every method but LoRA. Format 3 adds the convolutions' own rank and
# alpha, and a fine-tune's text encoders, whose weights' names begin with "COMPONENT/".
# A file gets the lowest format that describes it.
FORMAT = 3
# How many of the newest checkpoints keep their optimizer's file.
RESUMABLE = 2
_STEP_NAME = re.compile(r"step-(\d+)")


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
    # With several experts, each weight's name begins with "EXPERT/".
    experts: tuple[str, ...] = ()
    # A digest for each component of the base model. Impasto 0.1.0 stored no digests or `numerics`.
    base_weights: dict[str, str] = {}
    # The frozen model's dtype and quantization, which affect the loss: "bf16 with int8 weights".
    numerics: str | None = None
    noise_mix: NoiseMix = NoiseMix()
    # Whether the base model is the family's few-step one.
    is_distilled: bool = False
    conv_rank: int | None = None
    conv_alpha: float | None = None


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    metadata: CheckpointMetadata

    @property
    def step(self) -> int:
        return self.metadata.step

    def weights(self) -> Arrays:
        """Read the weights. An adapter's are in fp32: `LAYER.down`, `LAYER.up` and any others."""
        try:
            return read_tensors(self.path)
        except Refused as error:
            raise ImpastoError(error.cause, "Use another checkpoint.") from error

    @property
    def optimizer_path(self) -> Path:
        return self.path.with_suffix(".optimizer")

    def has_optimizer(self) -> bool:
        header = _header_of(self.optimizer_path)
        return header is not None and header.is_whole

    def optimizer(self) -> Arrays | None:
        """Read the optimizer's state, or return None if it was pruned or is damaged."""
        try:
            return read_tensors(self.optimizer_path)
        except Refused:
            return None


def numerics(plan: Mapping[str, Any]) -> str:
    """Describe the parts of a memory plan that change the numbers."""
    weights = plan.get("weights", "full")
    stored = "" if weights == "full" else f" with {weights} weights"
    return f"{plan.get('precision')}{stored}{' and products' if plan.get('products') else ''}"


def checkpoint_path(run: RunFolder, step: int) -> Path:
    return run.checkpoints / f"step-{step:06}.weights"


def write_checkpoint(
    run: RunFolder, metadata: CheckpointMetadata, weights: Storable, optimizer: Storable
) -> None:
    path = checkpoint_path(run, metadata.step)
    header = {"impasto_format": str(_lowest_format(metadata, weights))}
    write_tensors(path.with_suffix(".optimizer"), optimizer, header)
    try:
        header |= {"impasto": metadata.model_dump_json(), "format": "pt"}
        write_tensors(path, weights, header)
    finally:
        # Delete optimizer files that a failed save left without weights: a retry needs the space.
        halves = _files(run, ".optimizer")
        _delete([half for half in halves if not half.with_suffix(".weights").exists()])


def _lowest_format(metadata: CheckpointMetadata, weights: Storable) -> int:
    if metadata.conv_rank or (metadata.method == "full" and any("/" in name for name in weights)):
        return FORMAT
    return 1 if metadata.method == "lora" and not metadata.experts else 2


def list_checkpoints(run: RunFolder) -> list[Checkpoint]:
    """Return the readable checkpoints, oldest first."""
    return sorted(read_checkpoints(run), key=lambda checkpoint: checkpoint.step)


def last_checkpoint(run: RunFolder) -> Checkpoint | None:
    return max(read_checkpoints(run), key=lambda checkpoint: checkpoint.step, default=None)


def read_checkpoints(run: RunFolder) -> Iterator[Checkpoint]:
    """Yield the readable checkpoints in no order, reading each header only when it is asked for."""
    for header in filter(None, map(_header_of, _files(run, ".weights"))):
        try:
            require_known_format(int(header.metadata["impasto_format"]), FORMAT, header.path)
            metadata = CheckpointMetadata.model_validate_json(header.metadata["impasto"])
        except (KeyError, ValueError):
            continue
        if header.is_whole:
            yield Checkpoint(header.path, metadata)


def keep(run: RunFolder, step: int) -> None:
    """Mark a checkpoint so that `prune` spares it. This is safe while the run is training."""
    write_atomically(run.kept / f"step-{step:06}", b"")


def release(run: RunFolder, step: int) -> None:
    (run.kept / f"step-{step:06}").unlink(missing_ok=True)


def kept_steps(run: RunFolder) -> set[int]:
    marks = (_STEP_NAME.fullmatch(path.name) for path in run.kept.glob("step-*"))
    steps = {int(mark[1]) for mark in marks if mark}
    return {step for step in steps if checkpoint_path(run, step).exists()}


def prune(run: RunFolder, newest: int, best: int | None) -> None:
    """Delete all but the `newest` checkpoints, the kept ones and that of the step `best`."""
    checkpoints, spared = list_checkpoints(run), {*kept_steps(run), best}
    _delete([each.optimizer_path for each in checkpoints[: -min(newest, RESUMABLE)]])
    _delete([each.path for each in checkpoints[:-newest] if each.step not in spared])


def _files(run: RunFolder, suffix: str) -> list[Path]:
    return [path for path in run.checkpoints.glob(f"*{suffix}") if _STEP_NAME.fullmatch(path.stem)]


def _header_of(path: Path) -> Header | None:
    try:
        return read_header(path)
    except Refused:
        return None


def _delete(paths: list[Path]) -> None:
    for path in paths:
        # If a virus scanner holds the file open, the next save deletes it.
        with contextlib.suppress(OSError):
            path.unlink()
