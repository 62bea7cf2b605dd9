"""Adapter files without torch: read, write, convert and merge."""
