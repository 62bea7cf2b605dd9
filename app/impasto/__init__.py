"""Train LoRAs for diffusion models on the graphics card you already have."""

from impasto_system.privacy import turn_telemetry_off

__version__ = "0.1.0"

# Every process of ours comes through here first, however it was started.
turn_telemetry_off()
