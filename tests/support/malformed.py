"""Helpers for inputs that once gave a traceback, a hang or a wrong value."""

import pytest

DEEP, DIGITS = "[" * 3000 + "]" * 3000, "9" * 5000


def cases(names, *rows):
    """Numbered, since some inputs are far too long for a test's name."""
    return pytest.mark.parametrize(names, rows, ids=range(len(rows)))


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path
