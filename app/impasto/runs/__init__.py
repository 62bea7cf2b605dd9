"""A run: its folder, events, state and checkpoints."""
