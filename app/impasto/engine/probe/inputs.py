"""Settings and a random batch for a check, which builds a model but has no run and no data."""

import functools

import torch

from impasto.dataset.examples.buckets import Framing
from impasto.engine.families.base import Family
from impasto.engine.tensors import Tensors, stack
from impasto.settings.overrides import Overrides, build_settings, require_filled
from impasto.settings.resolved import ResolvedSettings

_NOMINAL: Overrides = {
    "model": {"source": "none"},
    "data": {"resolution": 64, "fps": 24},
    "adapter": {"rank": 16, "alpha": 16},
    "train": {"steps": 1, "warmup_steps": 0, "batch_size": 1, "learning_rate": 1e-3},
    "sample": {"every": 0, "count": 1, "steps": 1, "width": 64, "height": 64},
    "save": {"every": 0},
    "validation": {"every": 0},
}


def nominal_settings(*changes: Overrides) -> ResolvedSettings:
    return require_filled(ResolvedSettings, build_settings(_NOMINAL, *changes))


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
