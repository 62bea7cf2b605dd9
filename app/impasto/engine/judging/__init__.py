"""Judges checkpoints by the pictures that they draw."""
