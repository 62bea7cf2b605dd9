"""Edits a dataset, with undo."""
