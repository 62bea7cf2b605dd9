"""Edits a data set, with undo."""
