"""The adapter that a run's settings ask for."""

import math
from collections.abc import Mapping, Sequence

from torch import nn

from impasto.adapters.shapes import Shape
from impasto.adapters.targets import chosen_layers
from impasto.engine.adapters.adapter import Adapter, Part, weight_shapes
from impasto.settings.resolved import (
    ResolvedSettings,
)


def build_adapter(
    module: nn.Module,
    targets: Sequence[str],
    settings: ResolvedSettings,
    others: Mapping[str, Part] | None = None,
) -> Adapter:
    """The presets and filters choose among `targets`. The layers of `others` are all adapted."""
    return Adapter(
        module,
        chosen_layers(targets, settings.adapter),
        settings.adapter.rank,
        settings.adapter.alpha,
        settings.train.seed,
        settings.train.method,
        settings.adapter.factor,
        others,
    )


def adapter_shapes(
    skeleton: nn.Module, targets: Sequence[str], settings: ResolvedSettings
) -> dict[str, Shape]:
    """Needs no memory, and refuses a filter that leaves nothing."""
    layers, rank = chosen_layers(targets, settings.adapter), settings.adapter.rank
    return weight_shapes(skeleton, layers, rank, settings.train.method, settings.adapter.factor)


def adapter_weight_count(
    skeleton: nn.Module, targets: Sequence[str], settings: ResolvedSettings
) -> int:
    return sum(map(math.prod, adapter_shapes(skeleton, targets, settings).values()))
