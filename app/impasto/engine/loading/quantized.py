"""Frozen linear layers whose weights take 8 or 4 bits."""

from typing import Any

import torch
from torch import nn
from torch.nn.functional import embedding, linear

from impasto.planning.plan import WeightType

_EIGHT_BITS = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
_GROUP = 64
# fp8 e4m3's maximum is 448, which upcasting to 16 bits may have rounded up a little.
_ROUNDS_TO_LARGEST_FP8 = 460
# 8-bit matmuls need more rows than this, and gain nothing on so few.
_FEWEST_ROWS = 16
# Apple's GPUs have no fp8 dtype, even to convert from.
_WITHOUT_FP8 = ("mps",)


def can_quantize(layer: nn.Linear) -> bool:
    return layer.in_features % 16 == 0 and layer.out_features % 16 == 0


def can_store_fp8(device: torch.device) -> bool:
    return device.type not in _WITHOUT_FP8


class QuantizedLinear(nn.Module):
    """A linear layer in int8, fp8 or nf4.

    With `products`, the activations are quantized too, and the matmul runs in 8 bits.
    `stored_scale` is the scale of a weight that its file stores in fp8. The file's fp8 values are
    then kept, and only the scale is rounded to the weight's dtype.
    """

    codes: torch.Tensor
    scales: torch.Tensor
    levels: torch.Tensor | None

    def __init__(
        self,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        kind: WeightType,
        products: bool,
        stored_scale: float | None = None,
    ) -> None:
        super().__init__()
        self.shape, self.bias, self.products = weight.shape, bias, products
        if kind == "nf4":
            levels = _normal_levels().to(weight.device)
            codes, scales = _to_four_bits(weight, levels)
            # Both levels of every possible byte, so that one look-up unpacks it.
            pairs = torch.cartesian_prod(levels, levels).to(weight.dtype)
        elif products:
            (codes, scales), pairs = _to_eight_bits(weight, _EIGHT_BITS[kind]), None
        else:
            # A scale per group is more exact. 8-bit matmuls cannot use it: they need one per row.
            groups = weight.reshape(-1, _GROUP)
            if kind == "fp8" and stored_scale:
                codes, scales = _back_to_fp8(groups, stored_scale)
            else:
                codes, scales = _to_eight_bits(groups, _EIGHT_BITS[kind])
            codes, scales, pairs = codes.view(weight.shape), scales.to(weight.dtype), None
        # Store `data`, since a view would keep its base in VRAM after a move to RAM.
        self.register_buffer("codes", codes.data)
        self.register_buffer("scales", scales.data)
        self.register_buffer("levels", pairs)

    @property
    def weight(self) -> torch.Tensor:
        """The dequantized weight, for models that look at it: T5 casts inputs to its dtype."""
        return dequantize(self.codes, self.scales, self.levels, self.scales.dtype)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.flatten(0, -2)
        products = self.products and len(rows) > _FEWEST_ROWS
        rows = _FrozenProduct.apply(  # type: ignore[no-untyped-call]
            rows, self.codes, self.scales, self.levels, products
        )
        output: torch.Tensor = rows if self.bias is None else rows + self.bias
        return output.view(*x.shape[:-1], -1)


class _FrozenProduct(torch.autograd.Function):
    """A matmul that dequantizes again in the backward pass, where autograd would keep a copy."""

    @staticmethod
    def forward(
        context: Any,
        x: torch.Tensor,
        codes: torch.Tensor,
        scales: torch.Tensor,
        levels: torch.Tensor | None,
        products: bool,
    ) -> torch.Tensor:
        context.save_for_backward(codes, scales, levels)
        context.products = products
        if products:
            return (_eight_bit_product(x, codes) * scales.T).to(x.dtype)
        return linear(x, dequantize(codes, scales, levels, x.dtype))

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        codes, scales, levels = context.saved_tensors
        if context.products:
            of_x = _eight_bit_product(gradient * scales.T, codes.T.contiguous()).to(gradient.dtype)
        else:
            of_x = gradient @ dequantize(codes, scales, levels, gradient.dtype)
        return of_x, None, None, None, None


def dequantize(
    codes: torch.Tensor, scales: torch.Tensor, levels: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    values = codes.to(dtype) if levels is None else embedding(codes.int(), levels)
    return (values.view(len(scales), -1) * scales.to(dtype)).view(len(codes), -1)


def _to_eight_bits(matrix: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantize a matrix, with one fp32 scale for each row."""
    largest = 127 if dtype == torch.int8 else torch.finfo(dtype).max
    scales = matrix.abs().amax(dim=1, keepdim=True).float().clamp(min=1e-30) / largest
    scaled = matrix / scales
    return (scaled.round() if dtype == torch.int8 else scaled).to(dtype), scales


def _back_to_fp8(matrix: torch.Tensor, scale: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Recover the stored fp8 values. A power of two scales e5m2 into e4m3's range losslessly."""
    stored = matrix.float() / scale
    shift = (stored.abs().amax().clamp(min=1) / _ROUNDS_TO_LARGEST_FP8).log2().ceil().exp2()
    return stored.div_(shift).to(torch.float8_e4m3fn), (shift * scale).repeat(len(matrix), 1)


def _eight_bit_product(x: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
    """Return `x @ codes.T`, in fp32."""
    x, scales = _to_eight_bits(x, codes.dtype)
    return multiply_codes(x.contiguous(), codes) * scales


def multiply_codes(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Return `left @ right.T` of two 8-bit matrices."""
    if right.dtype == torch.int8:
        return torch._int_mm(left, right.T)
    # Scaling afterwards fuses with what follows, and works on every card that has fp8.
    one = torch.ones((), device=left.device)
    return torch._scaled_mm(left, right.T, one, one, out_dtype=torch.bfloat16)


def _normal_levels() -> torch.Tensor:
    """Return NF4's levels (Dettmers et al., 2023): normal quantiles, with an exact zero."""
    edge = 1 - (1 / 30 + 1 / 32) / 2
    shares = torch.cat([torch.linspace(1 - edge, 0.5, 8), torch.linspace(0.5, edge, 9)[1:]])
    levels: torch.Tensor = torch.special.ndtri(shares)
    return levels / levels[-1]


def _to_four_bits(weight: torch.Tensor, levels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    groups = weight.reshape(-1, _GROUP)
    scales = groups.abs().amax(dim=1, keepdim=True)
    middles = (levels[1:] + levels[:-1]) / 2
    nearest = torch.bucketize(groups / scales.float().clamp(min=1e-30), middles, out_int32=True)
    return (16 * nearest[:, ::2] + nearest[:, 1::2]).byte().view(len(weight), -1), scales
