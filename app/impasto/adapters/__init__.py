"""Adapter files without torch: read, write, convert, shrink, combine, extract and merge."""
