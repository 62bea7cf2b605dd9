"""Settings for a check, which builds a model but has no run."""

from impasto.settings.overrides import Overrides, build_settings, require_filled
from impasto.settings.resolved import ResolvedSettings

_NOMINAL: Overrides = {
    "model": {"source": "none"},
    "data": {"resolution": 64},
    "adapter": {"rank": 16, "alpha": 16},
    "train": {"steps": 1, "warmup_steps": 0, "batch_size": 1, "learning_rate": 1e-3},
    "sample": {"every": 0, "count": 1, "steps": 1, "width": 64, "height": 64},
    "save": {"every": 0},
    "validation": {"every": 0},
}


def nominal_settings(*changes: Overrides) -> ResolvedSettings:
    return require_filled(ResolvedSettings, build_settings(_NOMINAL, *changes))
