"""The metadata that tells a slider's file from any other LoRA's."""

import re
from collections.abc import Mapping

SLIDER_ENTRIES = {
    "modelspec.tags": "slider",
    "modelspec.usage_hint": "A slider: a strength below 0 gives less, and one above 0 gives more.",
}


def is_slider(metadata: Mapping[str, str]) -> bool:
    return "slider" in re.findall(r"\w+", metadata.get("modelspec.tags", "").casefold())
