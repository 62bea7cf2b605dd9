"""A batch of random numbers in a family's shapes, for checks that have no data."""

import functools

import torch

from impasto.dataset.examples.buckets import Framing
from impasto.engine.families.base import Family
from impasto.engine.tensors import Tensors, stack


def random_batch(
    family: Family, side: int, dtype: torch.dtype, frames: int = 1, rows: int = 1
) -> Tensors:
    """Return the tensors that `Batch.unpack` takes."""
    draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
    step = family.model.spec.bucket_step
    size = (max(1, side // step) * step,) * 2
    shapes = family.text_shapes() | family.source_shapes(*size, frames)
    shapes |= {"noisy": family.latent_shape(*size, frames)}
    row = {name: draw(shape).to(dtype) for name, shape in shapes.items()}
    row |= family.picture_conditioning(Framing(size, size, (0, 0)))
    row |= {"target": draw(shapes["noisy"]), "timestep": torch.tensor(500.0)}
    return stack([row | {"weight": torch.tensor(1 / rows)}] * rows)
