"""Resolves and validates a run's settings, and plans its memory and time."""
