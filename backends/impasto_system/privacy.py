"""Turns off the telemetry of third-party libraries."""

import os

_SWITCHES = (
    # diffusers, transformers and hf-xet follow it too.
    "HF_HUB_DISABLE_TELEMETRY",
    "ORT_DISABLE_TELEMETRY",
)


def turn_telemetry_off() -> None:
    """Set the switches, which each library reads as it is imported."""
    os.environ.update(dict.fromkeys(_SWITCHES, "1"))
