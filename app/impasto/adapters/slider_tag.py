"""The metadata that tells a slider's file from any other LoRA's."""

import re
from collections.abc import Mapping

_HINT = "modelspec.usage_hint"
SLIDER_ENTRIES = {
    "modelspec.tags": "slider",
    _HINT: "A slider: a strength below 0 gives less, and one above 0 gives more.",
}


def is_slider(metadata: Mapping[str, str]) -> bool:
    return "slider" in re.findall(r"\w+", metadata.get("modelspec.tags", "").casefold())


def without_direction(metadata: Mapping[str, str]) -> dict[str, str]:
    """Drop the hint on which way gives more, for a slider that has been turned round."""
    return {key: value for key, value in metadata.items() if key != _HINT}
