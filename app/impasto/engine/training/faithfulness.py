"""Measures how near a quantized model's adapter gradient is to the exact model's.

The exact model may fit neither VRAM nor RAM, so each of its layers is read from the files when it
runs. A new adapter has a gradient only in the factors that start at zero. Those gradients are
random projections of the frozen weights' own, so they show the errors of both passes.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

from impasto.engine.adapters.flat import FlatWeights
from impasto.engine.device.block_swap import one_pass
from impasto.engine.device.blocks import BlockRunner
from impasto.engine.device.policy import DTYPES
from impasto.engine.loading.loader import weight_source
from impasto.engine.loading.quantized import QuantizedLinear
from impasto.engine.training.denoiser import Denoiser
from impasto.engine.training.loss import Batch
from impasto.engine.training.trainer import AdapterTrainer
from impasto.planning.faithfulness import FAITHFUL_ENOUGH
from impasto.planning.plan import Mode, Plan

_LOSS_SCALE_STEP = 64


def measure_cosines(trainer: AdapterTrainer, batch: Batch, plan: Plan) -> dict[Mode, float]:
    """Measure the plan's mode and, if its 8-bit backward pass may be to blame, the mode without.

    It changes no training state. The result is empty if the exact gradient overflows or is zero.
    """
    denoiser, mode = trainer.denoiser, plan.mode
    layers = {n: m for n, m in denoiser.module.named_modules() if isinstance(m, QuantizedLinear)}
    batch = batch.to(denoiser.runner.device)
    gradient = functools.partial(_gradient, denoiser, batch, trainer.optimizer.loss_scale.item())
    # Checkpointing makes room for the exact weights.
    runners = [BlockRunner.of(block) for block in denoiser.family.blocks(denoiser.module)]
    with _setting(runners, "gradient_checkpointing"):
        with _exact_weights(denoiser, layers, DTYPES[plan.precision]):
            exact = gradient()
        if not (exact.isfinite().all() and exact.any()):
            return {}
        cosines = {mode: mean_cosine(denoiser.adapter, gradient(), exact)}
        if cosines[mode] < FAITHFUL_ENOUGH and mode.products and not mode.exact_backward:
            with _setting(list(layers.values()), "exact_backward"):
                cosine = mean_cosine(denoiser.adapter, gradient(), exact)
            cosines[mode._replace(exact_backward=True)] = cosine
    return cosines


def _gradient(denoiser: Denoiser, batch: Batch, loss_scale: float) -> Tensor:
    """Return the adapter's gradient in RAM, at any scale, and leave its own buffer at zero."""
    adapter = denoiser.adapter
    while True:
        with one_pass(denoiser.module):
            adapter.add_gradient_of(denoiser.loss(batch) * loss_scale)
        gradient = adapter.gradient.to("cpu", copy=True)
        adapter.gradient.zero_()
        # In fp16 the first loss scale is often too large, which is no fault of the mode.
        loss_scale /= _LOSS_SCALE_STEP
        if loss_scale < 1 or gradient.isfinite().all():
            return gradient


def mean_cosine(adapter: FlatWeights, ours: Tensor, exact: Tensor) -> float:
    """Average the cosines of the adapter's tensors.

    Adam moves each about as far, however small its gradient. One cosine of all would hide a
    backward pass that has lost its way by the first blocks.
    """
    pairs = zip(*(adapter.split(each).values() for each in (ours, exact)), strict=True)
    cosines = [_unit(own) @ _unit(right) for own, right in pairs if right.any()]
    return round(torch.stack(cosines).nan_to_num(0).mean().item(), 4)


def _unit(tensor: Tensor) -> Tensor:
    unit: Tensor = (values := tensor.flatten().double()) / values.norm()
    return unit


@contextlib.contextmanager
def _setting(owners: list[Any], flag: str) -> Iterator[None]:
    """Turn a flag on for a while."""
    before = [getattr(owner, flag) for owner in owners]
    for owner in owners:
        setattr(owner, flag, True)
    try:
        yield
    finally:
        for owner, value in zip(owners, before, strict=True):
            setattr(owner, flag, value)


@contextlib.contextmanager
def _exact_weights(
    denoiser: Denoiser, layers: dict[str, QuantizedLinear], dtype: torch.dtype
) -> Iterator[None]:
    family, module = denoiser.family, denoiser.module
    source = weight_source(family.model, family.components.denoiser, denoiser.runner.device, dtype)
    for path, layer in layers.items():
        # An adapter holds the layer as its `base`, and so do frozen LoRAs.
        name = re.sub(r"(\.base)+$", "", path)
        read = functools.partial(source, f"{name}.weight", layer.shape)
        module.set_submodule(path, _LinearOnDisk(read, layer.bias))
    try:
        yield
    finally:
        for path, layer in layers.items():
            module.set_submodule(path, layer)


class _LinearOnDisk(nn.Module):
    """A frozen linear layer that reads its weight for each use."""

    def __init__(self, read: Callable[[], Tensor], bias: Tensor | None) -> None:
        super().__init__()
        self._read, self.bias = read, bias

    @property
    def weight(self) -> Tensor:
        return self._read()

    def forward(self, x: Tensor) -> Tensor:
        # Checkpoint, or autograd would keep the weight.
        output: Tensor = checkpoint(
            self._apply_to, x, use_reentrant=False, preserve_rng_state=False
        )
        return output

    def _apply_to(self, x: Tensor) -> Tensor:
        return linear(x, self.weight.to(x.dtype), self.bias)
