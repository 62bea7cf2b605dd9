"""Train LoRAs for diffusion models on the graphics card you already have."""

__version__ = "0.1.0"
