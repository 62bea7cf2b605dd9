"""How faithful each quantized mode's adapter gradients are, on real pretrained models.

    python benchmarks/quantisation.py

Random weights have no outliers, so they would flatter every mode. This compares an adapter's
gradient on real photos with the exact one: for the CIFAR-10 DDPM on its denoising loss, with its
convolutions run as linear layers so that all of it is quantized; and for ViT-B/16, which is a
transformer as the large denoisers are, on its own task with new labels.
"""

import copy
from collections.abc import Callable

import numpy as np
import skimage.data
import torch
from diffusers import DDPMScheduler, UNet2DModel
from PIL import Image
from torch import nn
from transformers import ViTForImageClassification

from impasto.engine.adapters.adapter import Adapter
from impasto.engine.loading import quantized
from impasto.engine.loading.quantized import QuantizedLinear
from impasto.planning.plan import WeightType

DDPM = "google/ddpm-cifar10-32"
Loss = Callable[[nn.Module], torch.Tensor]
MODES: list[tuple[WeightType, bool]] = [
    ("int8", False),
    ("fp8", False),
    ("int8", True),
    ("fp8", True),
    ("nf4", False),
]


def photos(side: int) -> torch.Tensor:
    arrays = [
        getattr(skimage.data, name)() for name in ("astronaut", "chelsea", "coffee", "rocket")
    ]
    squares = np.stack([np.array(Image.fromarray(array).resize((side, side))) for array in arrays])
    return torch.from_numpy(squares).permute(0, 3, 1, 2) / 127.5 - 1


class UnfoldedConvolution(nn.Module):
    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self._stride = convolution.stride[0]
        assert not isinstance(convolution.padding, str)
        self.unfold = nn.Unfold(convolution.kernel_size, 1, convolution.padding, self._stride)
        self.linear = nn.Linear(convolution.weight[0].numel(), convolution.out_channels)
        self.linear.weight = nn.Parameter(convolution.weight.flatten(1))
        assert convolution.bias is not None
        self.linear.bias = nn.Parameter(convolution.bias)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        side = pixels.shape[-1] // self._stride
        rows: torch.Tensor = self.linear(self.unfold(pixels).mT.contiguous())
        return rows.mT.reshape(len(rows), -1, side, side)


def denoiser() -> tuple[nn.Module, Loss]:
    model: nn.Module = UNet2DModel.from_pretrained(DDPM)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Conv2d) and "block" in name:
            model.set_submodule(name, UnfoldedConvolution(layer))
    clean, timesteps = photos(32).repeat(2, 1, 1, 1), torch.arange(8) * 125 + 62
    noise = torch.randn(clean.shape, generator=torch.Generator().manual_seed(0))
    noisy = DDPMScheduler.from_pretrained(DDPM).add_noise(clean, noise, timesteps)
    return model, lambda model: (model(noisy, timesteps).sample - noise).square().mean()


def classifier() -> tuple[nn.Module, Loss]:
    model = ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    return model, lambda model: model(photos(224), labels=100 * torch.arange(4)).loss


def gradient(model: nn.Module, loss: Loss, weights: WeightType, products: bool) -> torch.Tensor:
    model = copy.deepcopy(model).eval().requires_grad_(False)
    layers = {name: m for name, m in model.named_modules() if isinstance(m, nn.Linear)}
    # As in a run, only the blocks are quantized.
    layers = {n: m for n, m in layers.items() if not n.startswith(("classifier", "time_embedding"))}
    for name, layer in layers.items() if weights != "full" else ():
        model.set_submodule(name, QuantizedLinear(layer.weight, layer.bias, weights, products))
    adapter = Adapter(model, list(layers), 16, 16, seed=0, method="lora", factor=None, others={})
    generator = torch.Generator().manual_seed(0)
    # As some way into a run: at the start, half of the adapter has no gradient.
    adapter.master.add_(1e-3 * torch.randn(len(adapter.master), generator=generator))
    adapter.add_gradient_of(loss(model))
    return adapter.gradient.double()


def multiply_codes(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Compute what a GPU's 8-bit product gives. The CPU's own takes many minutes."""
    product = left.float() @ right.float().T
    return product if right.dtype == torch.int8 else product.bfloat16()


def main() -> None:
    quantized.multiply_codes = multiply_codes
    for model, loss in (denoiser(), classifier()):
        exact = gradient(model, loss, "full", False)
        print(type(model).__name__)
        for weights, products in MODES:
            ours = gradient(model, loss, weights, products)
            cosine = torch.cosine_similarity(ours, exact, dim=0)
            print(f"  {weights:5} {'products' if products else '':9} {cosine:.4f}", flush=True)


if __name__ == "__main__":
    main()
