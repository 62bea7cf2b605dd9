"""How faithful each quantised mode's adapter gradients are, on a real pretrained transformer.

    python benchmarks/quantisation.py

Random weights have no outliers, so they would flatter every mode. This adapts ViT-B/16 and compares
its gradient on real photos with the exact one, for two losses: the model's own task with new
labels, and random targets for every feature, which is as harsh as a loss can be.
"""

import copy

import numpy as np
import skimage.data
import torch
from PIL import Image
from torch import nn
from transformers import ViTForImageClassification

from impasto.catalog.plan import WeightType
from impasto.engine.adapters.adapter import Adapter
from impasto.engine.memory import quantised
from impasto.engine.memory.quantised import QuantisedLinear

MODES: list[tuple[WeightType, bool]] = [
    ("int8", False),
    ("fp8", False),
    ("int8", True),
    ("fp8", True),
    ("nf4", False),
]


def photos() -> torch.Tensor:
    arrays = [
        getattr(skimage.data, name)() for name in ("astronaut", "chelsea", "coffee", "rocket")
    ]
    squares = np.stack([np.array(Image.fromarray(array).resize((224, 224))) for array in arrays])
    return torch.from_numpy(squares).permute(0, 3, 1, 2) / 127.5 - 1


def gradient(model: nn.Module, weights: WeightType, products: bool) -> list[torch.Tensor]:
    model = copy.deepcopy(model)
    layers = {name: m for name, m in model.named_modules() if isinstance(m, nn.Linear)}
    del layers["classifier"]
    for name, layer in layers.items() if weights != "full" else ():
        model.set_submodule(name, QuantisedLinear(layer.weight, layer.bias, weights, products))
    adapter = Adapter(model, list(layers), rank=16, alpha=16, seed=0)
    generator = torch.Generator().manual_seed(0)
    # As some way into a run: at the start, half of the adapter has no gradient.
    adapter.master.add_(1e-3 * torch.randn(len(adapter.master), generator=generator))
    gradients = []
    for is_own_task in (True, False):
        output = model(photos(), labels=100 * torch.arange(4), output_hidden_states=True)
        features = model.get_submodule("vit.layernorm")(output.hidden_states[-1])
        target = torch.randn(features.shape, generator=generator)
        adapter.gradient.zero_()
        adapter.add_gradient_of(output.loss if is_own_task else (features - target).square().mean())
        gradients.append(adapter.gradient.double())
    return gradients


def multiply_codes(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """What a GPU's 8-bit product gives. The CPU's own takes many minutes."""
    product = left.float() @ right.float().T
    return product if right.dtype == torch.int8 else product.bfloat16()


def main() -> None:
    quantised.multiply_codes = multiply_codes
    model = ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    exact = gradient(model.eval().requires_grad_(False), "full", False)
    print("weights         own task  random targets")
    for weights, products in MODES:
        pairs = zip(gradient(model, weights, products), exact, strict=True)
        own, harsh = (torch.cosine_similarity(ours, right, dim=0) for ours, right in pairs)
        print(
            f"{weights:5} {'products' if products else '':9} {own:.4f}    {harsh:.4f}", flush=True
        )


if __name__ == "__main__":
    main()
