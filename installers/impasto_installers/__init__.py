"""Builds and repairs the environments that the engine runs in."""
