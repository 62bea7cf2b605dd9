"""Old names, until their last callers have moved."""

from typing import Any

from impasto.engine.loading.loader import _Loader, _tensors, meta_model
from impasto.engine.loading.loader import load_frozen as load_frozen
from impasto.engine.loading.placement import Placement
from impasto.engine.loading.weights import match_weights


def with_stored_types(placement: Placement, model: Any, component: str, *how: Any) -> Placement:
    empty = meta_model(model, component)
    stored = match_weights(model, component, empty, _tensors(model, component))
    return _Loader(model, component, *how).with_stored_dtypes(placement, empty, stored)
