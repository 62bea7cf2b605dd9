"""Max-norm regularisation: a limit on the Frobenius norm of each layer's change to its weight."""

from collections import defaultdict

import torch
from torch.linalg import matrix_norm

from impasto.adapters.shapes import by_layer
from impasto.engine.adapters.adapter import Adapter
from impasto.engine.tensors import Tensors


class MaxNorm:
    """Scales down the layers that are over the limit, each of their factors alike.

    A DoRA's magnitudes are neither counted nor scaled.
    """

    def __init__(self, adapter: Adapter, limit: float) -> None:
        self._limit = limit
        # Layers of one scale and shape are stacked, to save thousands of kernels.
        self._stacks: dict[tuple[float, object], list[Tensors]] = defaultdict(list)
        for layer, factors in by_layer(adapter.split(adapter.master)).items():
            matrices = {k: view.flatten(1) for k, view in factors.items() if k != "magnitude"}
            shapes = frozenset((kind, matrix.shape) for kind, matrix in matrices.items())
            self._stacks[adapter.scales[layer], shapes].append(matrices)

    def apply(self, skipped: torch.Tensor) -> None:
        for (scale, _), layers in self._stacks.items():
            views = {kind: [layer[kind] for layer in layers] for kind in layers[0]}
            stacks = {kind: torch.stack(each) for kind, each in views.items()}
            excess = (scale * _norms(stacks) / self._limit).clamp(min=1)
            divisor = torch.where(skipped, 1, excess ** (1 / len(stacks)))[:, None, None]
            for kind, stack in stacks.items():
                torch._foreach_copy_(views[kind], stack.div_(divisor).unbind())


def _norms(stacks: Tensors) -> torch.Tensor:
    """Return the norm of each layer's change, before its scale."""
    norms: torch.Tensor
    if "mask_up" in stacks:
        # One layer at a time, since a LoHa's change has to be built.
        layers = zip(*(stacks[k] for k in ("up", "down", "mask_up", "mask_down")), strict=True)
        return torch.stack([matrix_norm((a @ b).mul_(c @ d)) for a, b, c, d in layers])
    if "whole" in stacks:
        norms = matrix_norm(stacks["whole"])
    else:
        up, down = stacks["up"], stacks["down"]
        norms = ((up.mT @ up) * (down @ down.mT)).sum((1, 2)).clamp(min=0).sqrt()
    return norms * matrix_norm(stacks["mix"]) if "mix" in stacks else norms
