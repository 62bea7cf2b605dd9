"""Toyland: a small text-to-image model whose pictures can be marked exactly."""
