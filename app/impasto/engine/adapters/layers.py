"""The adapted layers: LoRA, DoRA, LoHa and LoKr, each around a frozen linear or convolution."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, linear
from torch.utils.checkpoint import checkpoint

from impasto.engine.adapters.dropout import LayerDropout
from impasto.engine.device.saved_tensors import SavedTensors
from impasto.engine.loading import products
from impasto.engine.loading.products import frozen_weight

# A column of zeros has no direction, and stays zero.
_LEAST_SQUARE = 1e-24


class AdaptedLayer(nn.Module):
    """A frozen layer, and `scale` times a trained change to its weight.

    Each of the factors that `shapes_for` names becomes an attribute.
    """

    down: Tensor
    up: Tensor

    def __init__(self, base: Any, scale: float, factors: Mapping[str, nn.Parameter]) -> None:
        super().__init__()
        self.base, self.scale, self.is_on = base, scale, True
        self.dropout: LayerDropout | None = None
        for name, factor in factors.items():
            self.register_parameter(name, factor)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.adapted(x) if self.is_on else self.base(x)
        return output

    def adapted(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        """Apply another weight as the frozen layer applies its own, with no bias."""
        base = self.base
        if isinstance(base, nn.Conv2d):
            return conv2d(x, weight, None, base.stride, base.padding, base.dilation)
        return linear(x, weight)

    def plus(self, change: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Add `change` to the frozen output. It is recomputed in the backward pass to save VRAM."""
        added = checkpoint(change, x, use_reentrant=False, preserve_rng_state=False)
        if self.dropout:
            added = self.by_channel(self.dropout.on_outputs, added)
        return torch.add(self.base(x), added, alpha=self.scale)

    def by_channel(self, change: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Apply a function that takes channels last, as a convolution does not have them."""
        is_convolution = isinstance(self.base, nn.Conv2d)
        return change(x.movedim(1, -1)).movedim(-1, 1) if is_convolution else change(x)


class LoraLayer(AdaptedLayer):
    """LoRA (Hu et al., 2021): the change is `scale * up @ down`."""

    # A slider's signed strength. It is on the device, so that a graph reads it at each replay.
    strength: Tensor | None = None

    @property
    def signed_scale(self) -> float | Tensor:
        return self.scale if self.strength is None else self.scale * self.strength

    def adapted(self, x: Tensor) -> Tensor:
        base = self.base
        if isinstance(base, nn.Conv2d):
            hidden = self.product(x, self.down)
            if self.dropout:
                hidden = self.by_channel(self.dropout.on_hidden, hidden)
            hidden = hidden if self.strength is None else hidden * self.strength
            return torch.add(base(x), conv2d(hidden, self.up), alpha=self.scale)
        return _lora_outputs(x, [self])[0]


class FrozenLoraLayer(nn.Module):
    """A layer, adapted or not, plus LoRAs that are not trained. They keep no activations.

    `down` and `up` have a row for each rank. Steps use one slice of the rows, and samples another.
    `empty` is the layer without its weights.
    """

    down: Tensor
    up: Tensor

    def __init__(
        self, base: Any, empty: Any, down: Tensor, up: Tensor, in_steps: slice, in_samples: slice
    ) -> None:
        super().__init__()
        self._in_steps, self._in_samples = in_steps, in_samples
        is_convolution = isinstance(empty, nn.Conv2d)
        self._window = (empty.stride, empty.padding, empty.dilation) if is_convolution else None
        self.register_buffer("down", down, persistent=False)
        self.register_buffer("up", up, persistent=False)
        # Last, or `__getattr__` would find an adapter's own `down` and `up`.
        self.base, self.is_drawing = base, False

    def forward(self, x: Tensor) -> Tensor:
        return self.add_to(self.base(x), x)

    def add_to(self, output: Tensor, x: Tensor) -> Tensor:
        """Add the LoRAs' change to the inner layer's `output` for `x`."""
        rows = self._in_samples if self.is_drawing else self._in_steps
        # A model may keep a few layers in fp32.
        down, up = self.down[rows].to(x.dtype), self.up[rows].to(x.dtype)
        if not len(down):
            return output
        if self._window:
            return output + conv2d(conv2d(x, down, None, *self._window), up.T[..., None, None])
        hidden = x.reshape(-1, x.shape[-1]) @ down.T
        return torch.addmm(output.reshape(len(hidden), -1), hidden, up).view(output.shape)

    def __getattr__(self, name: str) -> Any:
        """Fall back on the inner layer: diffusers reads the sizes of some layers."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("base"), name)


def project(x: Tensor, *layers: Any) -> list[Tensor]:
    """Apply linear layers to one input. LoRAs read it once, and sum its gradient in place."""
    if any(type(layer) is FrozenLoraLayer for layer in layers):
        inner = [layer.base if type(layer) is FrozenLoraLayer else layer for layer in layers]
        return [
            output if layer is own else layer.add_to(output, x)
            for layer, own, output in zip(layers, inner, project(x, *inner), strict=True)
        ]
    if all(type(layer) is LoraLayer and layer.is_on for layer in layers):
        return _lora_outputs(x, layers)
    return [layer(x) for layer in layers]


def _lora_outputs(x: Tensor, layers: Sequence[LoraLayer]) -> list[Tensor]:
    rows, bases, scale = x.flatten(0, -2), [layer.base for layer in layers], layers[0].signed_scale
    downs, ups = [layer.down for layer in layers], [layer.up for layer in layers]
    down = downs[0] if len(downs) == 1 else torch.cat(downs)
    weigh = functools.partial(_weighed, scale, [layer.dropout for layer in layers], x.shape[:-1])
    hidden = weigh(rows.detach() @ down.detach().T)
    saved = SavedTensors(rows, hidden) if torch.is_grad_enabled() else None
    outputs = _LoraProducts.apply(bases, weigh, hidden, saved, rows, down, *ups)  # type: ignore[no-untyped-call]
    return [output.view(*x.shape[:-1], -1) for output in outputs]


class _LoraProducts(torch.autograd.Function):
    """LoRA layers of one input, with their additions inside the matmuls."""

    @staticmethod
    def forward(
        context: Any,
        bases: Sequence[nn.Module],
        weigh: Callable[[Tensor], Tensor],
        hidden: Tensor,
        saved: SavedTensors | None,
        x: Tensor,
        down: Tensor,
        *ups: Tensor,
    ) -> tuple[Tensor, ...]:
        context.saved, context.weights = saved, (bases, weigh, down, ups)
        return tuple(products.outputs(x, bases, hidden.chunk(len(ups), dim=1), ups))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        # This comes first, since it reruns a checkpointed block, which swaps its weights in.
        x, hidden = context.saved.take()
        bases, weigh, down, ups = context.weights
        parts = [gradient @ up for gradient, up in zip(gradients, ups, strict=True)]
        of_hidden = weigh(parts[0] if len(parts) == 1 else torch.cat(parts, dim=1))
        *_, wants_x, _ = context.needs_input_grad[: -len(ups)]
        of_x = products.input_gradient(gradients, bases, of_hidden, down) if wants_x else None
        hiddens = hidden.chunk(len(ups), dim=1)
        of_ups = (gradient.T @ each for gradient, each in zip(gradients, hiddens, strict=True))
        return None, None, None, None, of_x, of_hidden.T @ x, *of_ups


def _weighed(
    scale: float | Tensor,
    dropouts: Sequence[LayerDropout | None],
    places: torch.Size,
    hidden: Tensor,
) -> Tensor:
    """Scale the hidden rows of layers that lie side by side, or their gradient, and drop some."""
    if drawn := [dropout for dropout in dropouts if dropout]:
        parts = zip(drawn, hidden.view(*places, -1).chunk(len(drawn), dim=-1), strict=True)
        hidden = torch.cat([each.on_hidden(part) for each, part in parts], dim=-1).flatten(0, -2)
    return hidden * scale if isinstance(scale, Tensor) or scale != 1 else hidden


class DoraLayer(LoraLayer):
    """DoRA (Liu et al., 2024): LoRA sets each column's direction, and `magnitude` its norm.

    It uses columns, as in the paper, and not rows, as in peft: ComfyUI's versions disagree on the
    norm for rows, and agree on it for columns.
    """

    # In fp32: in 16 bits, many steps would pass before it moved at all.
    magnitude: Tensor
    frozen_lengths: Tensor

    def __init__(self, base: Any, scale: float, factors: Mapping[str, nn.Parameter]) -> None:
        super().__init__(base, scale, factors)
        # The magnitudes start as the frozen weight's.
        self.register_buffer("frozen_lengths", self.magnitude.detach().clone())

    def adapted(self, x: Tensor) -> Tensor:
        # The paper detaches the norms from the gradient, in its section 4.3.
        with torch.no_grad():
            lengths = self._lengths()
        # The gain is applied as x + x * (gain - 1), since 16 bits are too coarse near 1.
        excess = (self.magnitude / lengths - 1).to(x.dtype)
        if self.dropout:
            excess = excess * self.dropout.gate
        return super().adapted(torch.addcmul(x, x, excess))

    def _lengths(self) -> Tensor:
        """Return the column norms of `weight + scale * up @ down`, without building it."""
        up, down = self.up.flatten(1), self.down.flatten(1).float()
        weight = frozen_weight(self.base, up.dtype).flatten(1)
        overlap = 2 * (up.T @ weight).float() + self.scale * (up.T.float() @ up.float()) @ down
        growth = _sum_columns((self.scale * down * overlap).view(self.down.shape))
        return (self.frozen_lengths.square() + growth).clamp(min=_LEAST_SQUARE).sqrt()


def column_lengths(layer: nn.Module) -> Tensor:
    """Return a frozen weight's column norms, in fp32. A swapped block must have been fetched."""
    weight = frozen_weight(layer, torch.float32)
    return _sum_columns(weight.square()).clamp(min=_LEAST_SQUARE).sqrt()


def _sum_columns(weight: Tensor) -> Tensor:
    return weight.sum([0, *range(2, weight.ndim)], keepdim=True)


class LohaLayer(AdaptedLayer):
    """LoHa (Hyeon-Woo et al., 2022): `scale * (up @ down) * (mask_up @ mask_down)`."""

    mask_down: Tensor
    mask_up: Tensor

    def adapted(self, x: Tensor) -> Tensor:
        return self.plus(self._change, x)

    def _change(self, x: Tensor) -> Tensor:
        mask = self.mask_up.flatten(1) @ self.mask_down.flatten(1)
        change = (self.up.flatten(1) @ self.down.flatten(1)) * mask
        return self.product(x, change.view(-1, *self.down.shape[1:]))


class LokrLayer(AdaptedLayer):
    """LoKr (Yeh et al., 2024): the change is `scale * kron(mix, up @ down)` or `kron(mix, whole)`.

    The product is never built: one small layer runs on each input group, and `mix` combines them.
    """

    mix: Tensor
    whole: Tensor

    def __init__(self, base: Any, scale: float, factors: Mapping[str, nn.Parameter]) -> None:
        super().__init__(base, scale, factors)
        self.is_whole = "whole" in factors

    def adapted(self, x: Tensor) -> Tensor:
        is_convolution = isinstance(self.base, nn.Conv2d)
        return self.plus(self._convolved if is_convolution else self._multiplied, x)

    def _multiplied(self, x: Tensor) -> Tensor:
        groups = x.unflatten(-1, (self.mix.shape[1], -1))
        hidden = linear(groups, self.whole if self.is_whole else self.down)
        mixed = linear(hidden.mT, self.mix).mT
        return (mixed if self.is_whole else linear(mixed, self.up)).flatten(-2)

    def _convolved(self, x: Tensor) -> Tensor:
        batch, first = len(x), self.whole if self.is_whole else self.down
        hidden = self.product(x.reshape(batch * self.mix.shape[1], -1, *x.shape[2:]), first)
        mixed = self.mix @ hidden.reshape(batch, self.mix.shape[1], -1)
        mixed = mixed.reshape(-1, *hidden.shape[1:])
        output = mixed if self.is_whole else conv2d(mixed, self.up)
        return output.reshape(batch, -1, *output.shape[2:])
